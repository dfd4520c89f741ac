"""Converted models under `torch.compile`."""

import copy
import pickle

import pytest
import torch
from tiny import tiny_converted, tiny_host, tokens
from torch.testing import assert_close
from transformers import AutoModel, CompileConfig, GenerationConfig, StaticCache

from splat_hf.modeling.cache import carried_cache, state_layer


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_padded_forward_and_backward_compile_to_one_graph(family):
    model, ids = tiny_converted(family, AutoModel, softmax_layers=[1, 2]), tokens(2, 20)
    results = []
    for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        states = run(ids, attention_mask=ids > 40, use_cache=False).last_hidden_state
        results.append([states, *torch.autograd.grad(states[..., 0].sum(), model.get_input_embeddings().weight)])
    assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kept", [[], [1]])
def test_static_generation_compiles_its_step_once(kept):
    model, graphs = tiny_converted(softmax_layers=kept), []
    inputs = {"input_ids": tokens(2, 9), "attention_mask": torch.tensor([[0] * 5 + [1] * 4, [1] * 9])}
    inputs |= {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}
    config = CompileConfig(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph.forward, mode=None)
    config._compile_all_devices = True
    compiled = model.generate(**inputs, cache_implementation="static", compile_config=config)
    assert torch.equal(compiled, model.generate(**inputs))
    assert len(graphs) == 1


def greedy(model, ids, count, **options):
    options = {"attention_mask": torch.ones_like(ids), "min_new_tokens": count, "max_new_tokens": count} | options
    return model.generate(ids, do_sample=False, output_logits=True, return_dict_in_generate=True, **options)


def counting(graphs):
    return {"backend": lambda graph, _: graphs.append(graph) or graph.forward, "mode": None}


def test_inductor_compiles_one_step_for_every_token_and_prompt():
    """The prompts are shorter and longer than the slots and than the teacher's length, and one is padded."""
    model = tiny_converted(host=tiny_host(num_hidden_layers=1), softmax_layers=[])
    prompts = [(tokens(2, length, seed=length), {}) for length in (2, 9, 45)]
    prompts.append((tokens(2, 9), {"attention_mask": torch.tensor([[0] * 5 + [1] * 4, [1] * 9])}))
    expected = [greedy(model, ids, 25, **options).logits for ids, options in prompts]
    counters = torch._dynamo.utils.counters
    counters.clear()
    model.compile_decoding(fullgraph=True)
    assert_close([greedy(model, ids, 25, **options).logits for ids, options in prompts], expected, atol=1e-4, rtol=1e-4)
    assert counters["stats"]["unique_graphs"] == 1
    assert counters["inductor"]["fxgraph_cache_miss"] + counters["inductor"]["fxgraph_cache_hit"] == 1


@pytest.mark.parametrize("family", ["gpt2", "opt", "gemma3_text"])
def test_compiled_decoding_gives_the_eager_result_and_a_cache_that_goes_on(family):
    """Gemma 3 has sliding layers, which take a static cache."""
    config = {"num_hidden_layers": 1} if family != "gemma3_text" else {}
    model, ids, graphs = tiny_converted(host=tiny_host(family, **config), softmax_layers=[]), tokens(1, 12), []
    expected = greedy(model, ids, 9)
    model.compile_decoding(**counting(graphs))
    found = greedy(model, ids, 5, **({} if config else {"max_cache_len": 30}))
    assert graphs
    assert_close(found.logits, expected.logits[:5], atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        rest = model(expected.sequences[:, 16:-1], **carried_cache(found)).logits[:, -1]
    assert_close(rest.argmax(-1), expected.sequences[:, -1])


def test_decoding_that_compiles_on_a_static_cache_leaves_turns_copies_and_saving_as_they_were(tmp_path):
    """With no window this model takes a static cache, as a hybrid does."""
    model, graphs = tiny_converted(host=tiny_host(num_hidden_layers=1), softmax_layers=[], window=0, sinks=0), []
    expected = greedy(model, tokens(1, 5), 6)
    model.compile_decoding(**counting(graphs))
    first = greedy(model, tokens(1, 5), 3, max_cache_len=12)
    second = greedy(model, first.sequences, 3, **carried_cache(first))
    assert len(graphs) == 1
    assert_close(first.logits + second.logits, expected.logits, atol=1e-4, rtol=1e-4)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.lm_head.weight.data.zero_()
        assert not greedy(twin, tokens(1, 5), 3).logits[-1].any()
    model.save_pretrained(tmp_path)
    assert GenerationConfig.from_pretrained(tmp_path).cache_implementation is None


def test_a_step_with_no_fused_kernel_compiles_once_as_its_segments_grow():
    """A soft cap takes the plain read here, as fp32 does on CUDA."""
    host = tiny_host("gemma2", num_hidden_layers=1, layer_types=["full_attention"])
    model, graphs = tiny_converted(host=host, softmax_layers=[], slots=80), []
    expected = [greedy(model, tokens(1, length), 8).logits for length in (60, 150)]
    model.compile_decoding(fullgraph=True, **counting(graphs))
    assert_close([greedy(model, tokens(1, length), 8).logits for length in (60, 150)], expected, atol=1e-4, rtol=1e-4)
    assert len(graphs) == 1


def test_a_compiled_step_names_the_position_limit():
    model = tiny_converted(host=tiny_host("gpt2", num_hidden_layers=1, max_position_embeddings=16), softmax_layers=[])
    model.compile_decoding(**counting([]))
    with pytest.raises(ValueError, match="positions for 16"):
        greedy(model, tokens(1, 15), 4)


def test_a_static_cache_is_allocated_outside_any_compiled_call():
    """A prompt that is read in pieces would otherwise allocate it in a CUDA graph's own memory."""
    model, compiled = tiny_converted(host=tiny_host(num_hidden_layers=1), softmax_layers=[]), []
    config = CompileConfig(**counting(compiled))
    call, cache = model.get_compiled_call(config), StaticCache(model.config, max_cache_len=20)
    state_layer(cache, 0)
    name = next(iter(carried_cache(model(tokens(1, 2)))))
    with torch.no_grad():
        call(input_ids=tokens(1, 1), **{name: cache})
        assert not compiled
        call(input_ids=tokens(1, 1), **{name: cache})
    assert compiled


@pytest.mark.parametrize("options", [{}, {"window": 0, "sinks": 0}])
@torch.no_grad()
def test_a_compiled_step_that_is_taken_back_leaves_the_state_where_the_graph_expects_it(options):
    """On CUDA, `generate` learns a step late that it should have stopped. It records, and crops that step."""
    model, graphs = tiny_converted(host=tiny_host(num_hidden_layers=1), softmax_layers=[], **options), []
    call, ids = model.get_compiled_call(CompileConfig(**counting(graphs))), tokens(1, 16)
    held = StaticCache(model.config, max_cache_len=16)
    cache = dict.fromkeys(carried_cache(model(ids[:, :1])), held)
    model(ids[:, :10], **cache)
    layer = held.layers[0]
    fixed = [layer.seen, *(layer.state.values() if options else ())]
    held.activate_past_recording()
    for place in range(10, 16):
        position = torch.tensor([[place]])
        call(input_ids=position * 0, position_ids=position, **cache)
        held.crop(-1)
        logits = call(input_ids=ids[:, place : place + 1].clone(), position_ids=position, **cache).logits
        held.crop(0)
    assert_close(logits, model(ids).logits[:, -1:], atol=1e-4, rtol=1e-4)
    assert graphs and layer.seen is fixed[0] and (not options or layer.state["memory"] is fixed[1])
