"""The attached layer's blocked, scanned and stepped paths against its oracle."""

import copy
import random

import pytest
import torch
from attached_oracle import attached_oracle, evicted_by_query, turn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from splat_hf.configuration.attached import AttachedOptions
from splat_hf.modeling.attached import budget, compact, decoder, pure, schedule
from splat_hf.modeling.attached.budget import Budget
from splat_hf.modeling.attached.decoder import CausalAttachedAttention
from splat_hf.modeling.attached.diagnosis import diagnose
from splat_hf.modeling.attached.encoder import EncoderAttachedAttention
from splat_hf.modeling.attached.layer import HostCall
from splat_hf.modeling.attached.pure import PureSplatAttention
from splat_hf.modeling.cache import SplatCacheLayer, tensors_of
from splat_hf.ops import layout
from splat_hf.ops.attend import Softmax
from splat_hf.ops.layout import Layout
from splat_hf.ops.rotary import Rotary

KINDS = [CausalAttachedAttention, EncoderAttachedAttention]


@pytest.fixture
def small_pieces(monkeypatch):
    for module, name, size in ((decoder, "MOST_BLOCKS", 5), (pure, "SPAN", 50), (budget, "GROWTH", 4)):
        monkeypatch.setattr(module, name, size)


def make_layer(kind, window=4, sinks=2, dtype=torch.float64, slots=(3, 9), sight=None, reach=None, **options):
    torch.manual_seed(0)
    options = AttachedOptions(window, sinks, num_anchors=5, **{"calibrated": True, "slot_shares": [[1, 1]]} | options)
    if kind is EncoderAttachedAttention:
        layer = kind(4, 2, 8, options)
    elif window:
        layer = kind(4, 2, 8, options, Budget(window, sinks, slots, **{"block": 4, "exact": 0} | (sight or {})), reach)
    else:
        layer = PureSplatAttention(4, 2, 8, options, reach)
    with torch.no_grad():
        for name, tensor in layer.state_dict().items():
            spread = 0.02 if name.endswith(("slope", "spread")) else 0.3
            tensor.add_(spread * torch.randn_like(tensor) + {"log_rate": 2, "gate_bias": 3}.get(name, 0))
    return layer.to(dtype)


def random_inputs(batch, length, dtype=torch.float64):
    return [torch.randn(batch, heads, length, 8, dtype=dtype, requires_grad=True) for heads in (4, 2, 2)]


def run_layer(layer, inputs, live, positions, rotary, softmax, cache=None, **terms):
    """As a host calls it: a decoder's has rotated the queries and keys, and an encoder's gives the angles."""
    (query, key, value), (frequencies, scale) = inputs, rotary
    rotary = Rotary(torch.cat([-frequencies, frequencies]), scale)
    call = HostCall(Layout(live.shape[1], live, positions), softmax, rotary, cache, **terms)
    if isinstance(layer, EncoderAttachedAttention):
        return layer(*inputs, call._replace(angles=tuple(x * scale for x in rotary.angles(positions))))
    query, key = (turn(x, positions[:, None, :, None] * frequencies, scale) for x in (query, key))
    return layer(query, key, value, call)


def plain_call(length, cache=None):
    return HostCall(Layout(length), Softmax(0.3), None, cache)


def random_case(kind, seed, ends_live=False):
    choose, causal = random.Random(seed).choice, kind is CausalAttachedAttention
    window = [0, 1, 3, 8, 20, 33][seed % 6]
    sight = {"block": choose([1, 3, 4, 8]), "exact": choose([0, 0, 11, 40]), "length": choose([None, 16, 27, 48])}
    options = {
        "reach": window + 9 if seed % 5 == 3 else None,
        "calibrated": seed % 7 != 5,
        "turned_keys": choose([False, False, True]),
        "address_gain": choose([1.0, 1.3]),
    }
    options |= {"slot_shares": None} if seed % 8 == 2 else {}
    slots = choose([(0, 0), (0, 7), (5, 5), (21, 2), (3, 200)])
    layer = make_layer(kind, window, choose([0, 1, 3]) if window else 0, slots=slots, sight=sight, **options)
    torch.manual_seed(seed)
    length = choose([63, 64, 65, 97] if window > 8 or seed % 2 else [1, 2, 31, 33, 66])
    live = torch.rand(2, length) < choose([0.7, 1.1])
    live[:, -1] |= ends_live
    starts = (torch.rand(2, length) < (choose([0, 0.04]) if causal else 0)) & live
    steps = (live * torch.randint(1, choose([2, 4]), (2, length))).cumsum(dim=1)  # some positions skip ahead
    positions = steps - (steps * starts).cummax(dim=1).values
    rotary = torch.rand(choose([2, 4]), dtype=torch.float64), choose([1.0, 1.2])
    return layer, random_inputs(2, length), (live, positions, rotary, Softmax(0.4, choose([None, None, 1.5])))


@pytest.mark.parametrize(("kind", "seed"), [(KINDS[0], seed) for seed in range(24)] + [(KINDS[1], s) for s in range(8)])
def test_output_and_gradients_match_the_oracle(kind, seed, small_pieces):
    layer, inputs, setting = random_case(kind, seed)
    got = run_layer(layer, inputs, *setting)
    want, _ = attached_oracle(layer, *inputs, *setting)
    assert_close(got, want, atol=1e-6, rtol=1e-6)
    direction, leaves = torch.randn_like(got), [*inputs, *layer.parameters()]
    gradients = [torch.autograd.grad(x, leaves, direction, materialize_grads=True) for x in (got, want)]
    assert_close(*gradients, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("seed", range(48))
@torch.no_grad()
def test_any_mix_of_pieces_steps_crops_copies_and_reorders_gives_the_oracles_output_and_memory(seed, small_pieces):
    """A row may be tidied a token early in a call that pads it, which changes no output. So the last comes alone."""
    layer, inputs, (live, positions, *rest) = random_case(CausalAttachedAttention, seed, ends_live=True)
    want, memories = attached_oracle(layer, *inputs, live, positions, *rest)
    cache, choose, first, rows = SplatCacheLayer(100 if seed % 4 == 1 else None), random.Random(seed).choice, 0, [0, 1]
    while first < want.shape[2]:
        size = min(choose([1] * (5 if seed % 3 else 40) + [2, 7, 35]), max(want.shape[2] - 1 - first, 1))
        piece, action = slice(first, first + size), choose(range(8))
        cache.record_past = action == 0
        got = run_layer(
            layer, [x[rows, :, piece] for x in inputs], live[rows, piece], positions[rows, piece], *rest, cache
        )
        assert_close(got, want[rows, :, piece], atol=1e-6, rtol=1e-6)
        first += got.shape[2]
        if action == 0:
            rejected = choose(range(got.shape[2] + 1))
            cache.crop(-rejected)
            first -= rejected
        elif action == 1:
            cache = copy.deepcopy(cache)
        elif action == 2:
            cache.reorder_cache(torch.tensor([1, 0]))
            rows.reverse()
    for row, memory in memories.items():
        assert_close(tensors_of(cache.state)["memory"][rows.index(row)], memory, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("slots", [(3, 9), (5, 5)])
def test_a_position_bias_and_an_extra_read_join_the_softmax_of_prompts_and_steps(slots, small_pieces):
    layer, inputs = make_layer(CausalAttachedAttention, slots=slots), random_inputs(2, 60)
    bias, *extra = (
        torch.randn(x, dtype=torch.double, requires_grad=True) for x in [(4, 13), (2, 4, 60, 8), (2, 4, 60, 1)]
    )
    live = torch.arange(60) >= torch.tensor([[0], [7]])
    positions, rest = (live.cumsum(1) - 1).clamp_min(0), ((torch.zeros(4, dtype=torch.double), 1.0), Softmax(0.4))

    def run(part, cache=None):
        terms = {"bias": bias, "extra": tuple(x[:, :, part] for x in extra)}
        return run_layer(
            layer, [x[:, :, part] for x in inputs], live[:, part], positions[:, part], *rest, cache, **terms
        )

    got, want = run(slice(None)), attached_oracle(layer, *inputs, live, positions, *rest, bias, extra)[0]
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(x.square().sum(), [bias, *extra, *inputs]) for x in (got, want)))
    with torch.no_grad():
        cache, parts = SplatCacheLayer(), [slice(5), *(slice(t, t + 1) for t in range(5, 60))]
        assert_close(torch.cat([run(part, cache) for part in parts], dim=2), want)


@pytest.mark.parametrize("seed", range(1, 24, 2))
def test_a_trace_that_can_read_no_count_gives_the_oracles_output_and_gradients(seed, monkeypatch):
    for module in (layout, schedule, compact):
        monkeypatch.setattr(module, "is_readable", lambda tensor: False)
    layer, inputs, (live, _, *rest) = random_case(CausalAttachedAttention, seed)
    positions, cache = (live.cumsum(1) - 1).clamp_min(0), SplatCacheLayer()
    parts = [slice(1), slice(1, 6), slice(6, 7), slice(7, 50), slice(50, None)]
    pieces = ([x[:, :, part] for x in inputs] for part in parts)
    outputs = [
        run_layer(layer, x, live[:, p], positions[:, p], *rest, cache) for x, p in zip(pieces, parts, strict=True)
    ]
    got, (want, _) = torch.cat(outputs, dim=2), attached_oracle(layer, *inputs, live, positions, *rest)
    assert_close(got, want, atol=1e-6, rtol=1e-6)
    assert_close(*(torch.autograd.grad(x.square().sum(), inputs) for x in (got, want)), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("seed", range(1, 12, 2))
@torch.no_grad()
def test_no_head_outgrows_its_bound_once_it_evicts(seed):
    layer, inputs, _ = random_case(CausalAttachedAttention, seed)
    cache, limits = SplatCacheLayer(), layer.budget
    for token in range(inputs[0].shape[2]):
        layer(*(x[:, :, token : token + 1] for x in inputs), plain_call(1, cache))
        bounds = limits.bounds if token >= limits.first_eviction else [limits.first_eviction] * 2
        assert all(size <= bound for size, bound in zip(cache.state.parts.sizes, bounds, strict=True))


@torch.no_grad()
def test_the_kept_tokens_are_those_that_the_oracle_has_not_evicted():
    layer, inputs = make_layer(CausalAttachedAttention), random_inputs(1, 60)
    kept = diagnose(layer, *inputs, plain_call(60))["kept"][0]
    for head in range(2):
        *_, gone = evicted_by_query(layer, inputs[1][0], inputs[2][0], head)
        assert kept[head].nonzero()[:, 0].tolist() == sorted(set(range(2, 53)) - set(gone))  # as at 56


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
    output = layer(*inputs, HostCall(Layout(length, live), Softmax(0.3)))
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
    assert cache.state.memory.dtype == torch.float32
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
    assert tally.calls < 3 * 8192  # a single step takes dozens
