"""Native decoders through caches and stock `generate()`."""

import copy

import pytest
import torch
from native_models import DECODERS, DELTAFORMER, SOFTMAX, SPLAT, ids, native
from torch._dynamo.testing import CompileCounter
from torch.testing import assert_close
from transformers import DynamicCache, StaticCache

from splat_hf.modeling.cache import cache_bytes
from splat_hf.modeling.native.trunk import CACHE_NAME


@pytest.fixture(params=DECODERS, scope="module")
def model(request):
    return native(request.param).double()


def padded_prompts():
    mask = (torch.arange(11) >= torch.tensor([[0], [8]])).long()
    return {"input_ids": ids(2, 11) * mask, "attention_mask": mask}


def generate(model, **kwargs):
    torch.manual_seed(0)
    return model.generate(max_new_tokens=8, return_dict_in_generate=True, output_logits=True, **kwargs)


def assert_same_generation(got, want):
    assert torch.equal(got.sequences, want.sequences)
    assert_close(got.logits, want.logits)


@pytest.mark.parametrize(
    "make",
    [lambda _: DynamicCache(), lambda config: DynamicCache(config=config), lambda config: StaticCache(config, 16)],
)
@torch.no_grad()
def test_turns_with_pads_in_the_middle_equal_one_pass_without_them(model, make):
    tokens, cache = ids(1, 13), make(model.config)
    mask = torch.tensor([[1] * 7 + [0, 0, 1, 1, 1, 1]])
    turns = [
        model(tokens[:, start:end], attention_mask=mask[:, :end], **{CACHE_NAME: cache}).logits
        for start, end in ((0, 7), (7, 12), (12, 13))
    ]
    assert_close(torch.cat(turns, dim=1)[mask == 1], model(tokens[mask == 1][None]).logits[0])


@pytest.mark.parametrize(
    "search",
    [{}, {"num_beams": 3, "num_return_sequences": 2}, {"do_sample": True, "num_return_sequences": 3}],
    ids=["greedy", "beams", "samples"],
)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_cached_generation_equals_uncached(model, search, cache):
    cached = generate(model, **padded_prompts(), **search, cache_implementation=cache)
    assert_same_generation(cached, generate(model, **padded_prompts(), **search, use_cache=False))


def test_a_left_padded_row_generates_what_it_does_alone(model):
    both, alone = generate(model, **padded_prompts()), generate(model, input_ids=ids(2, 11)[1:, 8:])
    assert_close([step[1:] for step in both.logits], list(alone.logits))


def test_a_copied_prompt_cache_serves_two_continuations(model):
    prompt = ids(1, 9)
    with torch.inference_mode():
        cache = model(prompt)[CACHE_NAME]
    for seed in (1, 2):
        whole = torch.cat([prompt, ids(1, seed, seed=seed)], dim=1)
        reused = generate(model, input_ids=whole, **{CACHE_NAME: copy.deepcopy(cache)})
        assert_same_generation(reused, generate(model, input_ids=whole, use_cache=False))


def test_assisted_and_prompt_lookup_decoding_equal_greedy(model):
    prompt = torch.cat([torch.arange(1, 40), ids(1, 6)[0]])[None]  # whatever comes next, lookup finds a guess
    greedy, assistant = generate(model, input_ids=prompt), copy.deepcopy(model)
    with torch.no_grad():
        assistant.model.norm.weight.add_(0.5 * torch.randn(16))
    assistant.generation_config.assistant_confidence_threshold = 0.0
    assert_same_generation(generate(model, input_ids=prompt, prompt_lookup_num_tokens=3), greedy)
    assert_same_generation(generate(model, input_ids=prompt, assistant_model=assistant), greedy)


@torch.no_grad()
def test_an_all_splat_decoder_has_a_constant_cache_and_no_length_limit():
    model = native("splat", chunk_size=128)
    short, long = model(ids(1, 2)), model(ids(1, 20_000))
    assert long.logits.isfinite().all()
    assert cache_bytes(long[CACHE_NAME]) == cache_bytes(short[CACHE_NAME]) > 0


@pytest.mark.parametrize("layer_types", [[SPLAT], [DELTAFORMER, SPLAT, SOFTMAX]], ids=["splat", "mixed"])
def test_a_static_decode_step_compiles_once_as_one_graph(layer_types):
    torch.compiler.reset()
    model, counter = native("splat", layer_types=layer_types), CompileCounter()
    expected, eager = generate(model, **padded_prompts()), model.model.forward
    compiled = torch.compile(eager, fullgraph=True, backend=counter)
    model.model.forward = lambda tokens, *args, **kwargs: (compiled if tokens.shape[1] == 1 else eager)(
        tokens, *args, **kwargs
    )
    assert_same_generation(generate(model, **padded_prompts(), cache_implementation="static"), expected)
    assert counter.frame_count == 1
