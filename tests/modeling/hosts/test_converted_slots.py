"""Slots, blocks, shifts, and what users do to a converted decoder's cache."""

import copy
import functools
import json
import random

import pytest
import torch
from tiny import PAD, tiny_converted, tiny_host, tokens
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, DataCollatorWithFlattening, DynamicCache

from splat_hf import SplatConfig, convert
from splat_hf.conversion.report_display import layer_summary
from splat_hf.modeling.attached.diagnosis import diagnose
from splat_hf.modeling.cache import cache_bytes, carried_cache
from splat_hf.modeling.hosts import feed_forward, mask

close = functools.partial(assert_close, atol=1e-4, rtol=1e-4)
GREEDY = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 256}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def slots_of(model):
    return [slots for layer in model.model.layers if layer.self_attn.splat for slots in layer.self_attn.splat.slots]


def size_after(model, length):
    return cache_bytes(*carried_cache(model(tokens(1, length), use_cache=True)).values())


@pytest.mark.parametrize(("length", "window", "slots"), [(8192, 64, 512), (1024, 64, 128), (8192, 0, 0)])
def test_a_decoders_defaults(length, window, slots):
    config = convert(tiny_host(max_position_embeddings=length), window=window).config
    assert (config.slots, config.num_anchors, config.softmax_layers) == (slots, 16, [])
    assert SplatConfig(config.backbone_config, window=window, sinks=0).slots == slots


@pytest.mark.parametrize("slots", [0, 1, 10, 47])
def test_one_checkpoint_serves_any_budget(tmp_path, slots):
    tiny_converted(softmax_layers=[]).save_pretrained(tmp_path)
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, slots=slots, output_loading_info=True)
    assert not any(report.values())
    assert sum(slots_of(model)) == 6 * slots and (len(set(slots_of(model))) > 1 or not slots)
    close(model(tokens(1, 70)).logits, tiny_converted(softmax_layers=[], slots=slots)(tokens(1, 70)).logits)


def test_slots_that_cover_the_input_give_the_teacher_and_take_only_the_room_that_it_needs():
    model, ids = convert(tiny_host(), window=4, slots=10**6), tokens(2, 200)
    close(model(ids).logits, tiny_host()(ids).logits)
    assert size_after(model, 32) < size_after(model, 200) < 1.5 * size_after(tiny_host(), 200) + 10_000


def test_with_nothing_but_sinks_beyond_the_window_a_repeated_text_gives_the_same_logits_after_every_shift():
    """Positions shift at 64, and then after every 32 tokens."""
    model = convert(tiny_host(max_position_embeddings=64), window=4, slots=0, block_size=4).double()
    logits = model(tokens(1, 8).repeat(1, 40)).logits
    assert_close(logits[:, 96:128], logits[:, 288:], atol=1e-5, rtol=0)
    assert not torch.allclose(logits[:, 16:24], logits[:, 304:312], atol=1e-3)  # there the sinks are nearer


@pytest.mark.parametrize(("slots", "block"), [(0, 16), (128, 16), (512, 64), (700, 64), (800, 128), (2**16, 1024)])
def test_the_block_and_the_exact_tokens_follow_the_slots(slots, block, tmp_path):
    convert(tiny_host(max_position_embeddings=2**17), slots=1).save_pretrained(tmp_path)
    budget = AutoModelForCausalLM.from_pretrained(tmp_path, slots=slots).model.layers[0].self_attn.splat.budget
    assert (budget.block, budget.exact) == (block, 4 + slots + 32)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2"])
def test_within_the_exact_tokens_a_model_is_its_teacher_and_its_cache_is_no_larger(family, padded, tmp_path):
    """Heads have 0 to 6 slots here. A padded batch also keeps counts, and room for its next few tokens."""
    tiny_converted(family, softmax_layers=[]).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, exact_tokens=40, block_size=8, teacher_length=1024)
    inputs = {"input_ids": tokens(2, 35), "attention_mask": torch.arange(35) >= torch.tensor([[0], [9 * padded]])}
    inputs |= GREEDY | {"output_logits": True, "return_dict_in_generate": True}
    got, want = model.generate(**inputs), tiny_host(family).generate(**inputs)
    close(got.logits, want.logits)
    assert padded or cache_bytes(*carried_cache(got).values()) == cache_bytes(*carried_cache(want).values())
    errors = (model(tokens(1, 42)).logits - tiny_host(family)(tokens(1, 42)).logits).abs().amax(dim=-1)[0]
    assert errors[:40].max() < 1e-4 < errors[40:].min()


@pytest.mark.parametrize(("family", "kept", "length"), [("llama", [], 2**20), ("llama", [1], 1024), ("gpt2", [], 1024)])
def test_only_a_model_with_no_limit_tells_servers_that_it_takes_any_length(family, kept, length):
    config = tiny_converted(family, softmax_layers=kept).config
    assert config.max_position_embeddings == config.get_text_config().max_position_embeddings == length
    assert config.backbone_config.max_position_embeddings == 1024


@pytest.mark.parametrize("rope", [{}, {"rope_parameters": YARN | {"factor": None}}])
def test_overriding_the_hosts_length_leaves_the_outputs_as_they_were(rope, tmp_path):
    """With no factor of its own, YaRN takes one from that length."""
    model, ids = convert(tiny_host(max_position_embeddings=512, **rope), window=4, slots=8), tokens(1, 600)
    model.save_pretrained(tmp_path)
    longer = AutoModelForCausalLM.from_pretrained(tmp_path, max_position_embeddings=100_000)
    close(longer(ids).logits, model(ids).logits)
    longer.save_pretrained(tmp_path)
    assert AutoModelForCausalLM.from_pretrained(tmp_path).config.max_position_embeddings == 100_000


def test_under_dynamic_rotary_scaling_steps_beyond_the_hosts_length_equal_a_prompt():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = tiny_converted(host=tiny_host(max_position_embeddings=24, rope_parameters=rope), softmax_layers=[])
    ids = tokens(1, 70)
    whole = model(ids).logits
    cache = carried_cache(model(ids[:, :20], use_cache=True))
    steps = [model(token, **cache).logits for token in ids[:, 20:].split(1, dim=1)]
    close(torch.cat(steps, dim=1), whole[:, 20:])


def test_untrained_layers_are_a_plain_window_say_so_and_learn(tmp_path):
    model, ids = convert(tiny_host("mistral"), window=4, sinks=0, slots=9, block_size=1), tokens(2, 60)
    close(model(ids).logits, tiny_host("mistral", sliding_window=13)(ids).logits)
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["untrained"] is True
    wanted, errors = tiny_host("mistral")(ids).logits, []
    optimizer = torch.optim.Adam([x for name, x in model.named_parameters() if ".splat." in name], lr=1e-2)
    for _ in range(30):
        with torch.enable_grad():
            errors.append((model(ids).logits - wanted).square().mean())
            errors[-1].backward()
        optimizer.step()
        model.zero_grad()
    assert errors[-1] < 0.9 * errors[0]
    model.save_pretrained(tmp_path)
    assert not AutoModelForCausalLM.from_pretrained(tmp_path).config.untrained


@pytest.mark.parametrize("name", ["window", "sinks", "slots", "num_anchors", "block_size", "exact_tokens"])
def test_a_size_beyond_its_limit_is_refused_also_in_a_saved_config(name):
    fields = tiny_converted().config.to_dict() | {name: 10**9}
    with pytest.raises(ValueError, match=f"`{name}` is 1000000000. Use a whole number from"):
        SplatConfig.from_dict(fields)


@pytest.mark.parametrize("name", ["slots", "block_size", "exact_tokens"])
def test_a_decoders_sizes_are_refused_where_they_do_nothing(name):
    with pytest.raises(ValueError, match=f"`{name}` has no effect with window=0"):
        convert(tiny_host(), window=0, **{name: 8})


@pytest.mark.parametrize("name", ["slots", "block_size"])
def test_the_sizes_of_a_cache_are_refused_for_an_encoder(name):
    with pytest.raises(ValueError, match=f"`{name}` has no effect on an encoder"):
        convert(tiny_host("bert", AutoModel), **{name: 8})


def test_a_block_must_fit_twice_into_the_teachers_length():
    with pytest.raises(ValueError, match="`block_size` is 513, but this model's teacher takes 1024"):
        convert(tiny_host(), block_size=513)


@pytest.mark.parametrize("seed", range(8))
def test_whatever_is_done_to_a_cache_steps_equal_the_same_tokens_fed_at_once(seed):
    """Two caches get the same history, one in single steps and one in pieces. A third run has no cache."""
    choose = random.Random(seed).choice
    model = tiny_converted(choose(["llama", "gpt_neox", "gpt2"]), softmax_layers=[]).double()
    caches, text, positions, same_weights = [{}, {}], tokens(2, 0), torch.zeros(0, dtype=torch.long), True
    for turn in range(12):
        ids, action = (
            tokens(2, choose([2, 3, 9]), seed=turn),
            choose(["go", "go", "start", "swap", "copy", "cast", "edit"]),
        )
        first = 0 if action == "start" or not turn else int(positions[-1]) + 1
        own = torch.arange(first, first + ids.shape[1])
        text, positions, results = torch.cat([text, ids], dim=1), torch.cat([positions, own]), []
        for index, size in enumerate([1, 99]):
            logits = []
            for piece, places in zip(ids.split(size, dim=1), own.split(size), strict=True):
                output = model(piece, position_ids=places[None], use_cache=True, **caches[index])
                caches[index] = carried_cache(output)
                logits.append(output.logits)
            results.append(torch.cat(logits, dim=1))
        close(*results)
        if same_weights:
            close(results[0], model(text, position_ids=positions[None]).logits[:, -ids.shape[1] :])
        if action == "swap":
            text = text.flip(0)
            for cache in caches:
                next(iter(cache.values())).reorder_cache(torch.tensor([1, 0]))
        elif action == "copy":
            caches = copy.deepcopy(caches)
        elif action == "cast":
            model.to(torch.float32 if model.dtype == torch.float64 else torch.float64)
        elif action == "edit":
            same_weights = False
            for parameter in model.parameters():
                parameter.mul_(1.05)


@pytest.mark.parametrize("kept", [[], [1]])
@pytest.mark.parametrize("use_cache", [False, True])
def test_documents_whose_positions_restart_above_zero_do_not_read_each_other(kept, use_cache):
    model, first, second = tiny_converted(softmax_layers=kept), tokens(30), tokens(25, seed=1)
    batch = DataCollatorWithFlattening(position_ids_start=2)([{"input_ids": x.tolist()} for x in (first, second)])
    logits = model(batch["input_ids"], position_ids=batch["position_ids"], use_cache=use_cache).logits
    close(logits[:, 30:], model(second[None], position_ids=torch.arange(2, 27)[None]).logits)


def test_a_skip_in_positions_starts_a_document_exactly_where_the_host_sees_one():
    ids, positions = tokens(1, 12), torch.tensor([[*range(5), *range(9, 16)]])
    for inputs in ({"use_cache": False}, {"use_cache": True}, {"attention_mask": torch.ones(1, 12)}):
        got, want = (m(ids, position_ids=positions, **inputs).logits for m in (tiny_converted(window=12), tiny_host()))
        close(got, want)


def test_a_cache_cannot_be_rebuilt_from_its_keys_and_values():
    (cache,) = carried_cache(tiny_converted()(tokens(1, 20), use_cache=True)).values()
    with pytest.raises(AttributeError, match="deepcopy"):
        DynamicCache(list(cache))


def test_the_cache_of_prompt_lookup_keeps_no_history_afterwards():
    model, ids = tiny_converted(softmax_layers=[]), torch.arange(PAD).flip(0)[None]
    cache = carried_cache(model.generate(ids, prompt_lookup_num_tokens=4, return_dict_in_generate=True, **GREEDY))
    for token in tokens(3, 1, 1):
        model(token, use_cache=True, **cache)
    assert not any(layer.history for layer in next(iter(cache.values())).layers)


def test_yarn_switched_on_later_leaves_the_addresses_as_they_were():
    codes = []
    for settings in ({}, {"rope_parameters": YARN}):
        model = tiny_converted(host=tiny_host(**settings))
        layer = model.model.layers[0].self_attn.splat
        layer.register_forward_pre_hook(lambda layer, args: codes.append(diagnose(layer, *args)["codes"]))
        model(tokens(1, 50))
    assert len(codes[0])
    assert_close(*codes)


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
def test_fp16_products_beyond_its_range_give_the_teachers_result(kernel):
    host, ids = tiny_host("gpt_neox"), tokens(1, 12)
    for layer in host.gpt_neox.layers:
        layer.attention.query_key_value.bias.view(4, 3, 8)[:, :2, -1] = 400  # the same for every key, so it cancels
        layer.attention.query_key_value.weight.view(4, 3, 8, -1)[:, :2, -1] = 0
    model = convert(host, window=12, softmax_layers=[1]).half()
    model.set_attn_implementation(kernel)
    prompt = model(ids[:, :-1], use_cache=True)
    logits = torch.cat([prompt.logits, model(ids[:, -1:], **carried_cache(prompt)).logits], dim=1)
    assert_close(logits.float(), host(ids).logits, atol=0.1, rtol=0)


def test_converting_a_dispatched_model_and_casting_the_result_leaves_the_teacher_alone(tmp_path):
    tiny_host().save_pretrained(tmp_path / "host")
    device_map = dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head", "model.layers.0"], "cpu"
    )
    device_map |= dict.fromkeys(["model.layers.1", "model.layers.2"], "disk")
    teacher = AutoModelForCausalLM.from_pretrained(tmp_path / "host", device_map=device_map, offload_folder=tmp_path)
    model = convert(teacher, window=4, slots=2)
    close(model(tokens(1, 30)).logits, convert(tiny_host(), window=4, slots=2)(tokens(1, 30)).logits)
    assert model.to(torch.bfloat16) is model
    assert (model.dtype, teacher.dtype) == (torch.bfloat16, torch.float32)
    close(teacher(tokens(1, 30)).logits, tiny_host()(tokens(1, 30)).logits)


class Largest(TorchFunctionMode):
    size = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3_text", "modernbert"])
def test_a_long_padded_input_builds_nothing_of_length_by_length_and_blocks_change_nothing(family, monkeypatch):
    model, ids = tiny_converted(family, AutoModel, softmax_layers=[]), tokens(2, 1500)
    live = torch.arange(1500) >= torch.tensor([[0], [700]])
    model.set_attn_implementation("sdpa")
    monkeypatch.setattr(mask, "QUERY_BLOCK", 100)
    with Largest() as largest:
        states = model(ids, attention_mask=live).last_hidden_state
    assert largest.size < 1500 * 1500 / 2
    monkeypatch.setattr(mask, "QUERY_BLOCK", 1500)
    close(states[live], model(ids, attention_mask=live).last_hidden_state[live])


def test_the_feed_forward_takes_a_long_input_in_pieces_and_its_hooks_see_the_whole(monkeypatch):
    model, inner, outer = tiny_converted(), [], []
    whole, mlp = model(tokens(2, 50)).logits, model.model.layers[0].mlp
    monkeypatch.setattr(feed_forward, "PIECE_TOKENS", 16)
    for module, lengths in ((mlp.up_proj, inner), (mlp, outer)):
        module.register_forward_pre_hook(lambda _, args, lengths=lengths: lengths.append(args[0].shape[1]))
    close(model(tokens(2, 50)).logits, whole)
    assert (inner, outer) == ([16, 16, 16, 2], [50])


def test_prompt_lookup_works_on_an_offloaded_model(tmp_path):
    tiny_converted().save_pretrained(tmp_path)
    device_map = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    options = {"device_map": device_map | {"model.layers": "disk"}, "offload_folder": tmp_path / "offload"}
    model, ids = AutoModelForCausalLM.from_pretrained(tmp_path, **options), torch.arange(PAD).flip(0)[None]
    assert torch.equal(
        model.generate(ids, prompt_lookup_num_tokens=4, **GREEDY), tiny_converted().generate(ids, **GREEDY)
    )


def test_a_host_whose_layers_all_slide_far_uses_their_rotary():
    host = tiny_host("gemma3_text", sliding_window=1024, layer_types=["sliding_attention"] * 3)
    close(convert(host)(tokens(1, 40)).logits, host(tokens(1, 40)).logits)


def test_a_wide_window_takes_only_the_room_that_its_tokens_need():
    assert size_after(convert(tiny_host(), window=1024), 5) == size_after(convert(tiny_host(), window=64), 5)


@pytest.mark.parametrize("slots", [1, 9])
def test_a_cache_of_another_budget_is_refused(slots):
    cache = carried_cache(tiny_converted()(tokens(1, 60), use_cache=True))
    with pytest.raises(ValueError, match="other slots"):
        tiny_converted(slots=slots)(tokens(1, 1), **cache)


def test_a_count_of_softmax_layers_is_told_apart_from_an_index():
    with pytest.raises(ValueError, match=r"a count of 3 layers.*`3,`"):
        convert(tiny_host(), softmax_layers=3)
    assert "by index: [0]" in layer_summary({"softmax_layers": [0], "slots": {}, "shares": {}})
