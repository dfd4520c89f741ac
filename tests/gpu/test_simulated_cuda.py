"""A converted decoder's CUDA path, on fake CUDA tensors that keep their values. These need no GPU."""

import copy

import pytest
import torch
from gpu_device import assert_near, needs_fake_cuda
from tiny import tiny_converted, tiny_host, tokens
from torch._subclasses import FakeTensorMode
from transformers import DynamicCache, LlamaConfig

from splat_hf.lab.simulation.counts import Conversation, cost_in_layers, hollow_decoder, prepare_steps_as_compiled
from splat_hf.lab.simulation.device import CPU, CUDA, SimulatedGpu
from splat_hf.modeling.cache import cache_bytes, carried_cache
from splat_hf.modeling.pieces import DEVICE_PIECE
from splat_hf.ops.attend import Softmax
from splat_hf.ops.segments import partition, plain_read, read_segments

FLASH, FLASH_BACKWARD = "_flash_attention_forward", "_flash_attention_backward"
SIZES = (9, 70, 24)


def wide_model(**options):
    """Its heads are 64 wide."""
    host = tiny_host(head_dim=64, num_hidden_layers=2, initializer_range=0.05)
    return tiny_converted(host=host, **{"softmax_layers": []} | options).bfloat16()


def llama_8b(key_heads=8):
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_hidden_layers": 2}
    return LlamaConfig(**shape, num_key_value_heads=key_heads, max_position_embeddings=131072)


@pytest.mark.parametrize(
    "wait", [lambda x: x.sum().item(), lambda x: x[x > 0], torch.Tensor.tolist, torch.Tensor.cpu, torch.nonzero]
)
def test_the_simulation_counts_a_wait_and_refuses_mixed_devices(wait):
    with SimulatedGpu() as gpu:
        x = torch.ones(4, device=CUDA) + torch.ones(4).to(CUDA, non_blocking=True)
        assert x.is_cuda and not gpu.waits and gpu.launches.total() == 3
        wait(x)
        assert gpu.waits
        with pytest.raises(RuntimeError, match="same device"):
            x + torch.ones(4)


@pytest.mark.parametrize(
    ("width", "groups", "count", "dtype"),
    [(64, 3, 1, torch.bfloat16), (128, 1, 1, torch.bfloat16), (128, 4, 8, torch.bfloat16), (256, 1, 5, torch.float16)],
)
def test_one_call_of_the_kernel_gives_the_plain_read_and_its_gradients(width, groups, count, dtype):
    torch.manual_seed(0)
    shapes = (2, 3 * groups, count, width), (2, sum(SIZES), width), (2, sum(SIZES), width)
    leaves = [torch.randn(shape).to(dtype).double().requires_grad_() for shape in shapes]
    lengths, softmax = torch.tensor([[9, 41, count], [8, 70, 20]], dtype=torch.int32), Softmax(width**-0.5)
    want = plain_read(*leaves, SIZES, lengths, softmax)
    directions = [torch.randn_like(x) for x in want]
    want_grads = torch.autograd.grad(want, leaves, directions)
    with SimulatedGpu() as gpu:
        ours = [x.detach().to(CUDA, dtype).requires_grad_() for x in leaves]
        got = read_segments(*ours, partition(SIZES, 2, CPU, CUDA), lengths.cuda(), softmax)
        grads = torch.autograd.grad(got, ours, [x.to(like) for x, like in zip(directions, got, strict=True)])
    assert (gpu.launches[FLASH], gpu.launches[FLASH_BACKWARD]) == (1, 1)
    for one, other in zip((*got, *grads), (*want, *want_grads), strict=True):
        assert_near(one, other, 2e-2)


@needs_fake_cuda
@pytest.mark.parametrize("count", [1, 8])
def test_torchs_own_fake_kernel_takes_the_call(count, monkeypatch):
    monkeypatch.setattr("splat_hf.ops.segments_cuda._has_flash", lambda device: True)
    with FakeTensorMode(), torch.device(CUDA), torch.no_grad():
        query, keys = (torch.empty(x, dtype=torch.bfloat16) for x in [(2, 12, count, 128), (2, sum(SIZES), 128)])
        lengths = torch.empty(2, 3, dtype=torch.int32)
        output, log_total = read_segments(query, keys, keys, partition(SIZES, 2, CUDA, CUDA), lengths, Softmax(0.1))
    assert (output.shape, output.dtype, output.is_cuda) == (query.shape, torch.bfloat16, True)
    assert (log_total.shape, log_total.dtype) == ((2, 12, count, 1), torch.float32)


def read_in_pieces(model, ids, live):
    positions, cache, logits, first = (live.cumsum(1) - 1).clamp_min(0), {}, [], 0
    for end in (3, 7, 40, 41, 42, 43, 44, 45, 47, 60):
        marks = {"attention_mask": live[:, :end], "position_ids": positions[:, first:end]}
        output = model(ids[:, first:end], use_cache=True, **marks, **cache)
        cache, first = carried_cache(output), end
        logits.append(output.logits)
    return torch.cat(logits, dim=1)


@pytest.mark.parametrize("padding", [0, 9])
@pytest.mark.parametrize("kept", [[], [1]])
@torch.no_grad()
def test_prompts_and_steps_give_the_cpus_logits_and_no_layer_waits(kept, padding):
    """They begin as the teacher, and cross boundaries and shifts."""
    model, ids = wide_model(softmax_layers=kept), tokens(2, 60)
    live = torch.arange(60) >= torch.tensor([[0], [padding]])
    want = read_in_pieces(model, ids, live)
    with SimulatedGpu() as gpu, cost_in_layers(gpu, model) as cost:
        got = read_in_pieces(model.cuda(), ids.cuda(), live.cuda())
    assert cost.launches[FLASH] and not cost.waits
    assert_near(got[live], want[live], 3e-2)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_packed_documents_get_the_cpus_gradients(checkpointing):
    model, ids = wide_model().train(), tokens(2, 60)
    batch = {"input_ids": ids, "labels": ids, "position_ids": torch.arange(60) % torch.tensor([[60], [37]])}
    exact = copy.deepcopy(model)
    exact(**batch, use_cache=False).loss.backward()
    if checkpointing:  # its check reads devices from where the simulation cannot answer
        model.gradient_checkpointing_enable({"use_reentrant": False, "determinism_check": "none"})
    with SimulatedGpu() as gpu:
        model.cuda()(**{name: x.cuda() for name, x in batch.items()}, use_cache=False).loss.backward()
    assert gpu.launches[FLASH_BACKWARD]
    assert_near(*(torch.cat([x.grad.flatten() for x in each.parameters()]) for each in (model, exact)), 5e-2)


def step_cost(gpu, config, converted):
    chat = Conversation(hollow_decoder(gpu, config, converted))
    for length in (12_000, 1):
        chat.feed(length)
    with cost_in_layers(gpu, chat.model) as cost:
        chat.feed(1)
    return cost


def test_a_steps_launches_do_not_depend_on_the_heads_and_stay_near_the_teachers():
    with SimulatedGpu() as gpu:
        teacher = step_cost(gpu, llama_8b(), converted=False)
        costs = [step_cost(gpu, llama_8b(heads), converted=True) for heads in (2, 8, 32)]
    assert all(cost.launches[FLASH] == 2 and not cost.waits for cost in costs)
    assert len({cost.launches.total() for cost in costs}) == 1
    assert costs[0].launches.total() - teacher.launches.total() <= 2 * 35


def test_a_prompt_of_32k_tokens_takes_few_launches():
    with SimulatedGpu() as gpu:
        chat = Conversation(hollow_decoder(gpu, llama_8b(), converted=True))
        with cost_in_layers(gpu, chat.model) as cost:
            for _ in range(32768 // DEVICE_PIECE):
                chat.feed(DEVICE_PIECE)
    assert cost.launches.total() <= 2 * 600 and not cost.waits


def test_short_compiled_chats_take_the_room_of_their_tokens_and_not_of_the_slots():
    with SimulatedGpu() as gpu:
        prepare_steps_as_compiled(model := hollow_decoder(gpu, llama_8b(), converted=True))
        weights, chats = gpu.live_bytes, Conversation(model, rows=32)
        for length in (32, 1):
            chats.feed(length)
        assert cache_bytes(*chats.cache.values()) <= gpu.live_bytes - weights < 1e9 * 2 / 32


@torch.no_grad()
def test_compiled_turns_beams_and_other_chats_write_to_the_same_addresses_and_leave_each_other_alone():
    """A CUDA graph is recorded anew for each address that it writes to."""
    model, addresses = wide_model(), set()

    def note_address(layer, arguments):
        if (step := arguments[3].cache.step) is not None:
            addresses.add(step.target.keys.data_ptr())

    def talk():
        options = {"max_new_tokens": 7, "min_new_tokens": 7, "do_sample": False}
        texts = [tokens(2, 30, seed=seed).cuda() for seed in (0, 1)]
        caches = [DynamicCache(), DynamicCache()]
        for chat in (0, 1, 0, 1):
            texts[chat] = model.generate(texts[chat], past_key_values=caches[chat], **options)
        return torch.cat([*texts, model.generate(texts[0][:1, :37], num_beams=2, **options)])

    model.model.layers[0].self_attn.splat.register_forward_pre_hook(note_address)
    with SimulatedGpu():
        model.cuda()
        want = talk()
        prepare_steps_as_compiled(model)
        got = talk()
    assert torch.equal(got, want) and len(addresses) == 1
