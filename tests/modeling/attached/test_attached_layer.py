"""The attached layer's blocked, scanned and stepped paths against its oracle."""

import copy
import random

import pytest
import torch
from attached_oracle import attached_oracle
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from splat_hf.configuration.attached import AttachedOptions
from splat_hf.modeling.attached import decoder as attention_attached_causal
from splat_hf.modeling.attached.decoder import CausalAttachedAttention
from splat_hf.modeling.attached.encoder import EncoderAttachedAttention
from splat_hf.modeling.attached.layer import HostCall
from splat_hf.modeling.cache import SplatCacheLayer
from splat_hf.ops.layout import Layout
from splat_hf.ops.window import Softmax

CPU = torch.device("cpu")
KINDS = [CausalAttachedAttention, EncoderAttachedAttention]


def make_layer(kind, window=4, sinks=2, dtype=torch.float64):
    torch.manual_seed(0)
    layer = kind(4, 2, 8, AttachedOptions(window, sinks, num_anchors=5))
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            parameter.add_(0.3 * torch.randn_like(parameter) + {"log_rate": 2, "gate_bias": 3}.get(name, 0))
    return layer.to(dtype)


def random_inputs(batch, length, dtype=torch.float64):
    return [torch.randn(batch, heads, length, 8, dtype=dtype, requires_grad=True) for heads in (4, 2, 2)]


def call_for(angles, live, starts, softmax, cache=None):
    doubled = torch.cat([angles, angles], dim=-1)
    return HostCall(Layout(*angles.shape[:2], CPU, live, starts), softmax, (doubled.cos(), doubled.sin()), cache)


def plain_call(length, cache=None):
    return HostCall(Layout(1, length, CPU), Softmax(0.3), None, cache)


def random_case(kind, seed):
    choose = random.Random(seed).choice
    window = [0, 1, 3, 8, 33, 40][seed % 6]
    layer = make_layer(kind, window, choose([0, 1, 3]) if window else 0)
    causal = kind is CausalAttachedAttention
    layer.reach = window + 9 if causal and seed % 4 == 3 else None
    torch.manual_seed(seed)
    length = choose([63, 64, 65, 97] if window > 8 else [1, 2, 31, 33, 66])
    live = torch.rand(2, length) < choose([0.7, 1.1])
    starts = torch.rand(2, length) < (choose([0, 0.04]) if causal else 0)
    angles = torch.randn(2, length, choose([2, 4]), dtype=torch.float64)
    return layer, random_inputs(2, length), (angles, live, starts, Softmax(0.4, choose([None, 1.5])))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", KINDS)
def test_output_and_gradients_match_the_oracle(kind, seed, monkeypatch):
    monkeypatch.setattr(attention_attached_causal, "CPU_SPAN", 50)
    layer, inputs, setting = random_case(kind, seed)
    got = layer(*inputs, call_for(*setting))
    want, _ = attached_oracle(layer, *inputs, *setting, causal=kind is CausalAttachedAttention)
    assert_close(got, want, atol=1e-6, rtol=1e-6)
    direction, leaves = torch.randn_like(got), [*inputs, *layer.parameters()]
    gradients = [torch.autograd.grad(x, leaves, direction, materialize_grads=True) for x in (got, want)]
    assert_close(*gradients, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_any_mix_of_pieces_and_steps_gives_the_oracles_output_and_memory(seed):
    layer, inputs, (*per_token, softmax) = random_case(CausalAttachedAttention, seed)
    want, memories = attached_oracle(layer, *inputs, *per_token, softmax, causal=True)
    cache, choose, first = SplatCacheLayer(), random.Random(seed).choice, 0
    while first < want.shape[2]:
        piece = slice(first, first + choose([1, 1, 1, 1, 2, 7, 35]))
        got = layer(*(x[:, :, piece] for x in inputs), call_for(*(x[:, piece] for x in per_token), softmax, cache))
        assert_close(got, want[:, :, piece], atol=1e-6, rtol=1e-6)
        first = piece.stop
    for row, memory in memories.items():
        assert_close(cache.state["memory"][row], memory, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("length", [1, 20])
def test_empty_rows_zero_vectors_and_nan_padding_stay_finite(kind, dtype, length):
    layer, inputs = make_layer(kind, dtype=dtype), random_inputs(3, length, dtype)
    live = torch.tensor([[True], [True], [False]]).expand(3, length)
    with torch.no_grad():
        layer.center.zero_()
        for x in inputs:
            x[1], x[2] = 0, torch.nan
    output = layer(*inputs, HostCall(Layout(3, length, CPU, live), Softmax(0.3)))
    output.sum().backward()
    assert all(x.isfinite().all() for x in [output, *(leaf.grad for leaf in [*inputs, *layer.parameters()])])


@pytest.mark.parametrize("log_rate", [-20.0, 4.605])
@pytest.mark.parametrize("kind", KINDS)
def test_a_large_repeated_fp16_token_stays_finite_when_sharp_or_forgetful(kind, log_rate):
    layer = make_layer(kind, dtype=torch.float16)
    with torch.no_grad():
        layer.log_temperature.fill_(-3.912)  # 0.02
        getattr(layer, "log_rate", torch.zeros(1)).fill_(log_rate)  # exp(4.605) is a log-decay of -100
    inputs = [
        (30 * x[:, :, :1]).detach().repeat(1, 1, 8192, 1).requires_grad_() for x in random_inputs(1, 1, torch.half)
    ]
    output = layer(*inputs, plain_call(8192))
    output.float().mean().backward()
    assert all(x.isfinite().all() for x in [output, *(leaf.grad for leaf in [*inputs, *layer.parameters()])])


@torch.no_grad()
def test_8192_bf16_steps_stay_within_two_percent_of_fp64():
    layer = make_layer(CausalAttachedAttention, dtype=torch.bfloat16)
    layer.log_rate.fill_(-12)
    inputs = [(x + 1).bfloat16() for x in random_inputs(1, 8192)]
    want = copy.deepcopy(layer).double()(*(x.double() for x in inputs), plain_call(8192))[:, :, -256:]
    cache = SplatCacheLayer()
    steps = [layer(*(x[:, :, t : t + 1] for x in inputs), plain_call(1, cache)) for t in range(8192)]
    assert cache.state["memory"].dtype == torch.float32
    assert (torch.cat(steps[-256:], dim=2) - want).norm() < 0.02 * want.norm()


class Tally(TorchFunctionMode):
    calls = largest = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.calls += 1
        self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_input_needs_neither_a_square_tensor_nor_a_loop_over_tokens(kind):
    layer, inputs = make_layer(kind), random_inputs(1, 8192)
    with Tally() as tally, torch.no_grad():
        layer(*inputs, plain_call(8192))
    assert tally.largest < 8192 * 8192 / 20
    assert tally.calls < 8192
