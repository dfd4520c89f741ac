"""No layer reads a value back from the device. These need no GPU, and use one if there is one.

A model does so before its first layer and after its last, to learn which tokens are padding or start a document.
"""

import contextlib

import pytest
import torch
from gpu_device import DEVICE, needs_fake_cuda
from tiny import tiny_converted, tiny_host
from torch._subclasses import FakeTensorMode
from transformers import DynamicCache

from splat_hf import CausalSplatAttention, DeltaFormerAttention, SplatAttention, SplatConfig, SplatForCausalLM
from splat_hf.lab.simulation.counts import cost_in_layers
from splat_hf.lab.simulation.device import SimulatedGpu
from splat_hf.modeling.cache import carried_cache

BLOCKS = {
    "add": lambda: CausalSplatAttention(16, learned_decay=True, token_shift=True),
    "delta": lambda: CausalSplatAttention(16, write_rule="delta"),
    "deltaformer": lambda: DeltaFormerAttention(16, 2),
    "rotary": lambda: SplatAttention(16, num_codebooks=2),
    "windows": lambda: SplatAttention(16, num_codebooks=2, rotary=False),
}
REAL = DEVICE.type == "cuda" and torch.cuda.is_available()


@contextlib.contextmanager
def on_device():
    """Tensors are born on CUDA. With no GPU they are fake: they hold no value to read, and mix with no CPU tensor."""
    with contextlib.nullcontext() if REAL else FakeTensorMode(), torch.device("cuda"), torch.no_grad():
        yield


@contextlib.contextmanager
def no_waiting():
    if REAL:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if REAL:
            torch.cuda.set_sync_debug_mode("default")


@pytest.fixture(autouse=True)
def pytorch_path(monkeypatch):
    monkeypatch.delenv("SPLAT_HF_TRITON", raising=False)


@needs_fake_cuda
@pytest.mark.parametrize("wait", [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: bool(x.any()), torch.nonzero])
def test_the_guard_catches_a_wait(wait):
    with on_device():
        x = torch.randn(4)
        with no_waiting(), pytest.raises(RuntimeError):
            wait(x)


def moved(model):
    if REAL:
        return model.cuda()
    for module in model.modules():  # `Module.to` cannot move fake tensors
        for store in (module._parameters, module._buffers):
            store |= {name: torch.empty(x.shape, dtype=x.dtype) for name, x in store.items() if x is not None}
    return model


def calls(marked):
    """The columns of a prompt and of two steps, each with its mask and positions if `marked`."""
    mask, positions = torch.ones(2, 22, dtype=torch.long), torch.arange(22).expand(2, -1)
    for start, end in ((0, 20), (20, 21), (21, 22)):
        marks = {"attention_mask": mask[:, :end], "position_ids": positions[:, start:end]}
        yield slice(start, end), marks if marked else {}


@needs_fake_cuda
@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize("name", BLOCKS)
def test_no_block_waits(name, marked):
    with on_device():
        block, x = BLOCKS[name](), torch.randn(2, 22, 16)
        cache = {} if isinstance(block, SplatAttention) else {"cache": DynamicCache()}
        with no_waiting():
            for columns, marks in list(calls(marked))[: 3 if cache else 1]:
                assert block(x[:, columns], **marks, **cache).is_cuda


@needs_fake_cuda
@pytest.mark.parametrize("marked", [False, True])
def test_no_native_model_waits(marked):
    config = SplatConfig(vocab_size=40, hidden_size=16, layer_types=["linear_attention", "full_attention"])
    model, cache = SplatForCausalLM(config).eval(), {}
    with on_device():
        model, tokens = moved(model), torch.ones(2, 22, dtype=torch.long)
        with no_waiting_in_layers(model) if REAL else no_waiting():
            for columns, marks in calls(marked):
                output = model(tokens[:, columns], use_cache=True, **marks, **cache)
                cache = carried_cache(output)
    assert output.logits.is_cuda and next(iter(cache.values())).get_seq_length() == 22


@contextlib.contextmanager
def no_waiting_in_layers(model):
    """On a GPU a wait is an error. With none, a simulated one counts the waits."""
    if not REAL:
        with SimulatedGpu() as gpu, cost_in_layers(gpu, model) as cost:
            yield
        assert cost.launches and not cost.waits
        return
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
        layer.register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"), always_call=True)
    yield


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("padding", [0, 3])
def test_no_layer_of_a_converted_model_waits_as_it_generates(padding, dtype):
    """It begins as its teacher, and crosses boundaries and a shift. One layer keeps softmax."""
    model = tiny_converted(host=tiny_host(head_dim=64)).to(dtype)
    with no_waiting_in_layers(model):
        live = (torch.arange(7) >= torch.tensor([[0], [padding]])).cuda()
        text = model.cuda().generate(live + 5, attention_mask=live, min_new_tokens=24, max_new_tokens=24)
    assert text.shape == (2, 31)


@pytest.mark.parametrize("padded", [False, True])
def test_only_padded_decoding_hands_sdpa_a_mask(monkeypatch, padded):
    model, masks, sdpa = (
        tiny_converted().to("cuda" if REAL else "cpu"),
        [],
        torch.nn.functional.scaled_dot_product_attention,
    )

    def spy(*args, attn_mask=None, **kwargs):
        masks.append(attn_mask)
        return sdpa(*args, attn_mask=attn_mask, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    mask = torch.ones(2, 12, dtype=torch.long, device=model.device)
    mask[0, 0] = not padded
    model.generate(mask + 5, attention_mask=mask, min_new_tokens=3, max_new_tokens=3)
    assert len(masks) >= 3 and all((x is not None) == padded for x in masks)
