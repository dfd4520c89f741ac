"""The PyTorch path on the device, against fp64 on the CPU."""

import copy

import pytest
import torch
from gpu_device import DEVICE, assert_near, needs_device
from tiny import tiny_converted, tiny_host, tokens
from transformers import DynamicCache

from splat_hf import CausalSplatAttention, DeltaFormerAttention, SplatAttention
from splat_hf.modeling.cache import carried_cache

pytestmark = needs_device
LAYERS = {
    "bidirectional": lambda: SplatAttention(32, num_codebooks=8),
    "causal": lambda: CausalSplatAttention(32, learned_decay=True, token_shift=True, chunk_size=16),
    "delta": lambda: CausalSplatAttention(32, write_rule="delta", chunk_size=16),
    "deltaformer": lambda: DeltaFormerAttention(32, 2),
}
PRECISIONS = [(None, 1e-4), (torch.bfloat16, 0.1), (torch.float16, 2e-2)]


@pytest.fixture(autouse=True)
def pytorch_path(monkeypatch):
    monkeypatch.delenv("SPLAT_HF_TRITON", raising=False)
    torch.manual_seed(0)


@pytest.mark.parametrize(("autocast", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_its_gradient_match_the_cpu(name, autocast, tolerance):
    layer, x, weights = LAYERS[name](), torch.randn(2, 41, 32), torch.randn(2, 41, 32)
    mask = torch.arange(41) < torch.tensor([[41], [30]])
    exact = x.double().requires_grad_()
    expected = copy.deepcopy(layer).double()(exact, attention_mask=mask)[mask]
    (expected * weights[mask]).sum().backward()

    layer, x, mask, weights = layer.to(DEVICE), x.to(DEVICE).requires_grad_(), mask.to(DEVICE), weights.to(DEVICE)
    with torch.autocast(DEVICE.type, autocast, enabled=autocast is not None):
        output = layer(x, attention_mask=mask)[mask]
    (output * weights[mask]).sum().backward()
    assert_near(output, expected, tolerance)
    assert_near(x.grad, exact.grad, tolerance)


@torch.no_grad()
def test_the_causal_block_decodes_in_bf16_from_an_fp32_state():
    layer, x, cache = LAYERS["causal"]().bfloat16(), torch.randn(2, 40, 32).bfloat16(), DynamicCache()
    expected = copy.deepcopy(layer).double()(x.double())
    layer, pieces = layer.to(DEVICE), x.to(DEVICE).split([32] + [1] * 8, dim=1)
    outputs = [layer(piece, cache=cache) for piece in pieces]
    assert_near(torch.cat(outputs, dim=1), expected, 5e-2)
    assert cache.layers[0].state["memory"].dtype == torch.float32


@torch.no_grad()
def test_a_converted_model_prefills_and_decodes_as_on_the_cpu():
    model, prompt = tiny_converted(), tokens(2, 80)
    expected = copy.deepcopy(model).double()(prompt).logits
    model, cache, logits = model.to(DEVICE), {}, []
    for piece in prompt.to(DEVICE).split([77, 1, 1, 1], dim=1):
        output = model(piece, use_cache=True, **cache)
        cache = carried_cache(output)
        logits.append(output.logits)
    assert_near(torch.cat(logits, dim=1), expected, 1e-3)


def test_a_converted_model_gets_the_gradients_of_the_cpu():
    model, prompt = tiny_converted(), tokens(2, 80)
    exact = copy.deepcopy(model).double()
    exact(prompt, labels=prompt).loss.backward()
    model.to(DEVICE)(prompt.to(DEVICE), labels=prompt.to(DEVICE)).loss.backward()
    for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad, 1e-2)


@pytest.mark.parametrize("width", [64, 128])
def test_wide_uneven_heads_in_bf16_give_the_logits_and_gradients_of_the_cpu(width):
    """On CUDA these take flash attention, in prompts and in steps."""
    host, prompt = tiny_host(head_dim=width, num_hidden_layers=2, initializer_range=0.05), tokens(2, 60)
    model = tiny_converted(host=host, softmax_layers=[]).bfloat16()
    exact = copy.deepcopy(model).double()
    (expected := exact(prompt, labels=prompt)).loss.backward()
    model.to(DEVICE)(prompt.to(DEVICE), labels=prompt.to(DEVICE)).loss.backward()
    assert_near(*(torch.cat([x.grad.flatten() for x in each.parameters()]) for each in (model, exact)), 0.1)
    with torch.no_grad():
        cache = carried_cache(model(prompt[:, :50].to(DEVICE), use_cache=True))
        steps = [model(token, **cache).logits for token in prompt[:, 50:].to(DEVICE).split(1, dim=1)]
    assert_near(torch.cat(steps, dim=1), expected.logits[:, 50:], 0.1)


def test_a_static_cache_generates_what_a_dynamic_one_does():
    """On CUDA, `generate` compiles the decode step for a static cache and replays it as a CUDA graph."""
    model, prompt = tiny_converted().to(DEVICE), tokens(2, 12).to(DEVICE)
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 6, "do_sample": False}
    static = model.generate(prompt, cache_implementation="static", **options)
    assert torch.equal(static, model.generate(prompt, **options))
