"""A long input is read in pieces by every route, with the result of one pass."""

import copy
import functools

import pytest
import torch
from peft import PromptTuningConfig, get_peft_model
from tiny import IMAGE, tiny_converted, tiny_host, tokens
from torch.testing import assert_close
from transformers import AutoModelForImageTextToText, DynamicCache, StaticCache

from splat_hf import SplatConfig, SplatForCausalLM
from splat_hf.lab.bench.measure import Meter
from splat_hf.modeling import pieces
from splat_hf.modeling.cache import carried_cache

close = functools.partial(assert_close, atol=2e-4, rtol=2e-4)
GREEDY = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
LOGITS = GREEDY | {"output_logits": True, "return_dict_in_generate": True}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
MODELS = {
    "splat": lambda: tiny_converted(softmax_layers=[]),
    "hybrid": lambda: tiny_converted(softmax_layers=[0]),
    "sliding": lambda: tiny_converted("gemma3_text", softmax_layers=[]),
    "learned positions": lambda: tiny_converted("opt", softmax_layers=[]),
    "native": lambda: SplatForCausalLM(SplatConfig(vocab_size=259, hidden_size=32, num_hidden_layers=2)).eval(),
}


def second_turn(model, ids):
    cache = carried_cache(model(ids[:, :7], use_cache=True))
    return model.generate(ids, **cache, **LOGITS)


def padded(model, ids):
    mask = torch.arange(ids.shape[1]) >= torch.tensor([[0], [23]])
    return model.generate(ids.repeat(2, 1), attention_mask=mask.long(), **LOGITS)


ROUTES = {
    "first turn": lambda model, ids: model.generate(ids, **LOGITS),
    "second turn": second_turn,
    "static cache": lambda model, ids: model.generate(ids, cache_implementation="static", **LOGITS),
    "prompt lookup": lambda model, ids: model.generate(ids, prompt_lookup_num_tokens=3, **LOGITS),
    "padded": padded,
    "beams": lambda model, ids: model.generate(ids, num_beams=2, **LOGITS),
    "embeddings": lambda model, ids: model.generate(inputs_embeds=model.get_input_embeddings()(ids), **LOGITS),
}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def in_pieces(monkeypatch, model, run):
    """The lengths of the calls that `run` makes with pieces of 16. Its logits must be those without."""
    want, lengths = run().logits, []
    monkeypatch.setattr(pieces, "CPU_PIECE", 16)
    block = next(x for x in model.get_decoder().modules() if isinstance(x, torch.nn.ModuleList))[0]
    block.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    close(run().logits, want)
    return lengths


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", MODELS)
def test_no_call_is_much_longer_than_a_piece(kind, route, monkeypatch):
    model = MODELS[kind]()
    lengths = in_pieces(monkeypatch, model, lambda: ROUTES[route](model, tokens(1, 10).repeat(1, 6)))
    assert 16 <= max(lengths) < 20


def test_memory_stays_within_twice_a_first_turns(monkeypatch):
    model, peaks = tiny_converted(host=tiny_host(num_hidden_layers=1), softmax_layers=[], block_size=12), []
    model.config.teacher_length = 1024
    model.build_layers()
    monkeypatch.setattr(pieces, "CPU_PIECE", 240)
    for route in ("first turn", "second turn", "static cache", "prompt lookup"):
        with Meter() as meter:
            ROUTES[route](model, tokens(1, 10).repeat(1, 200))
        peaks.append(meter.peak_bytes)
    assert max(peaks) < 2 * peaks[0]


def test_prompt_tuning_reads_all_of_a_long_prompt(monkeypatch):
    sizes = {"num_virtual_tokens": 4, "token_dim": 32, "num_layers": 3, "num_attention_heads": 4}
    model = get_peft_model(MODELS["splat"](), PromptTuningConfig(task_type="CAUSAL_LM", **sizes))
    inputs = {"input_ids": tokens(1, 50), "attention_mask": torch.ones(1, 50)}
    assert in_pieces(monkeypatch, model, lambda: model.generate(**inputs, **LOGITS))[:4] == [16, 16, 16, 6]


def test_under_longrope_the_first_piece_reaches_beyond_the_original_length(monkeypatch):
    rope = copy.deepcopy(LONGROPE) | {"original_max_position_embeddings": 20}
    model = tiny_converted(host=tiny_host(rope_parameters=rope))
    assert in_pieces(monkeypatch, model, lambda: model.generate(tokens(1, 60), **LOGITS))[:2] == [21, 16]


@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen2_5_vl"])
def test_the_first_piece_holds_the_images(family, monkeypatch):
    model, ids = tiny_converted(family, AutoModelForImageTextToText), tokens(1, 70) % (IMAGE - 1)
    ids[:, 6], ids[:, 7:23] = IMAGE - 1, IMAGE
    inputs = {"pixel_values": torch.randn(1, 3, 24, 24), "suppress_tokens": [IMAGE]}
    if family == "gemma3":
        inputs["token_type_ids"] = (ids == IMAGE).long()
    if family == "qwen2_5_vl":
        inputs |= {"pixel_values": torch.randn(64, 24), "image_grid_thw": torch.tensor([[1, 8, 8]])}
        inputs["mm_token_type_ids"] = (ids == IMAGE).long()
    assert in_pieces(monkeypatch, model, lambda: model.generate(ids, **inputs, **LOGITS))[:3] == [23, 16, 16]


@pytest.mark.parametrize("limit", ["positions for 40", "Static cache is full"])
def test_an_input_that_is_too_long_is_refused_before_any_piece_is_read(limit, monkeypatch):
    monkeypatch.setattr(pieces, "CPU_PIECE", 16)
    is_static = "Static" in limit
    model = tiny_converted(host=tiny_host("gpt2", max_position_embeddings=99 if is_static else 40))
    name = next(iter(carried_cache(model(tokens(1, 2), use_cache=True))))
    cache = StaticCache(model.config, max_cache_len=40) if is_static else DynamicCache()
    model(tokens(1, 5), **{name: cache})
    with pytest.raises((ValueError, RuntimeError), match=limit):
        model(tokens(1, 50), logits_to_keep=1, **{name: cache})
    assert int(cache.get_seq_length()) == 5


def test_an_unknown_id_in_a_later_piece_is_refused_before_any_piece_is_read(monkeypatch):
    monkeypatch.setattr(pieces, "CPU_PIECE", 16)
    model, ids = MODELS["splat"](), tokens(1, 50)
    cache = carried_cache(model(ids[:, :5], use_cache=True))
    ids[0, 40] = 999
    with pytest.raises(IndexError):
        model(ids, logits_to_keep=1, **cache)
    assert next(iter(cache.values())).get_seq_length() == 5


def test_a_host_that_makes_its_positions_from_the_whole_mask_takes_a_long_forward_pass(monkeypatch):
    model, ids = tiny_converted("qwen2_5_vl", AutoModelForImageTextToText), tokens(1, 70) % (IMAGE - 1)
    ids[:, 6], ids[:, 7:23] = IMAGE - 1, IMAGE
    inputs = {"pixel_values": torch.randn(64, 24), "image_grid_thw": torch.tensor([[1, 8, 8]])}
    inputs |= {"mm_token_type_ids": (ids == IMAGE).long(), "attention_mask": torch.ones_like(ids)}
    in_pieces(monkeypatch, model, lambda: model(ids, use_cache=True, logits_to_keep=1, **inputs))
