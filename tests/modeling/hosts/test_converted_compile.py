"""Converted models under `torch.compile`."""

import pytest
import torch
from tiny import tiny_converted, tokens
from torch.testing import assert_close
from transformers import AutoModel, CompileConfig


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
