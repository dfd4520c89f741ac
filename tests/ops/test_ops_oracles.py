"""Each fast op against its oracle, in fp64: outputs, states and gradients."""

import random

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from splat_hf.ops.address import oriented_code
from splat_hf.ops.address_oracle import naive_oriented_code
from splat_hf.ops.codes import concatenated_code, signed_code, unit_vectors
from splat_hf.ops.codes_oracle import naive_signed_code
from splat_hf.ops.delta import delta_scan, delta_step
from splat_hf.ops.delta_oracle import naive_delta_scan
from splat_hf.ops.deltaformer import deltaformer_attention
from splat_hf.ops.deltaformer_oracle import naive_deltaformer_attention
from splat_hf.ops.mass import divide_by_mass
from splat_hf.ops.scan import causal_scan
from splat_hf.ops.scan_oracle import naive_causal_scan
from splat_hf.ops.step import scan_step


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaf(*shape, make=torch.randn):
    return make(*shape, dtype=torch.float64).requires_grad_()


def assert_agree(fast, oracle, *args, **kwargs):
    leaves = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor) and x.requires_grad]
    got, want = (out if isinstance(out, tuple) else (out,) for out in (fast(*args, **kwargs), oracle(*args, **kwargs)))
    assert_close(got, want)
    weights = [torch.randn_like(x) for x in want]
    assert_close(*(torch.autograd.grad(out, leaves, weights, materialize_grads=True) for out in (got, want)))


def scan_case(seed, delta, length=None):
    """Random shapes around the chunk's edges, with any mix of decay, documents, padding and an entering state."""
    choose = random.Random(seed).choice
    batch, heads, chunk_size = choose([1, 3]), choose([1, 2]), choose([1, 4, 5])
    length = length or choose([1, 3, 4, 5, 8, 23, 41])
    live = torch.rand(batch, 1, length, 1) > choose([0, 0.3])
    query = leaf(batch, heads * (1 if delta else choose([1, 3])), length, 6)
    key = (normalize(leaf(batch, heads, length, 6), dim=-1) * live).detach().requires_grad_()
    args = [query, key, leaf(batch, heads, length, 3)] + [leaf(batch, heads, length, make=torch.rand)] * delta
    log_decay = (-choose([0.01, 1, 100]) * torch.rand(batch, heads, length).double()).requires_grad_()
    return args, {
        "log_decay": choose([None, log_decay, log_decay]),
        "starts": choose([None, torch.rand(batch, length) < 0.15]),
        "state": choose([None, leaf(batch, heads, 6, 3 if delta else 4)]),
        "chunk_size": chunk_size,
    }


RULES = {"add": (causal_scan, scan_step, naive_causal_scan)}
RULES["delta"] = (delta_scan, delta_step, naive_delta_scan)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("seed", range(30))
def test_scan_equals_the_recurrence(seed, rule, monkeypatch):
    monkeypatch.setattr("splat_hf.ops.scan.span_length", lambda tensor, elements, multiple: multiple)
    args, kwargs = scan_case(seed, rule == "delta")
    assert_agree(RULES[rule][0], RULES[rule][2], *args, **kwargs)


@pytest.mark.parametrize("seed", range(30))
def test_the_scan_of_a_large_state_equals_the_recurrence_and_leaves_the_given_state_alone(seed, monkeypatch):
    monkeypatch.setattr("splat_hf.ops.scan.LARGE_STATE", 1)
    args, kwargs = scan_case(seed, delta=False)
    assert_agree(causal_scan, naive_causal_scan, *args, **kwargs)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("seed", range(8))
def test_step_equals_the_recurrence_and_reuses_its_state_without_gradients(seed, rule):
    _, step, oracle = RULES[rule]
    args, kwargs = scan_case(seed, rule == "delta", length=1)
    assert_agree(step, oracle, *args, **kwargs)
    with torch.no_grad():
        kwargs["state"] = oracle(*args, **kwargs)[-1]
        want, got = oracle(*args, **kwargs), step(*args, **kwargs)
    assert_close(got, want)
    assert got[-1] is kwargs["state"]


@pytest.mark.parametrize(("rule", "group"), [("add", 1), ("add", 3), ("delta", 1)])
@pytest.mark.parametrize(("batch", "heads", "threads"), [(1, 1, 2), (1, 1, 5), (1, 1, 64), (2, 3, 24), (2, 3, 2)])
def test_a_step_whose_threads_share_a_state_equals_the_recurrence(rule, group, batch, heads, threads, monkeypatch):
    monkeypatch.setattr("splat_hf.ops.step.THREAD_SHARE", 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    _, step, oracle = RULES[rule]
    torch.manual_seed(threads)
    shapes = [(heads * group, 1, 12), (heads, 1, 12), (heads, 1, 4)] + [(heads, 1)] * (rule == "delta")
    args = [torch.rand(batch, *shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    state = torch.rand(batch, heads, 12, 4 + (rule == "add"), dtype=torch.float64, requires_grad=True)
    assert_agree(step, oracle, *args, state=state)


@pytest.mark.parametrize("rule", RULES)
def test_gradcheck_of_the_scans(rule):
    args, _ = scan_case(3, rule == "delta", length=7)
    batch, heads = args[1].shape[:2]
    starts = (torch.arange(7) == 4).expand(batch, 7)

    def run(rate, state, *args):
        return RULES[rule][0](*args, log_decay=-rate.square(), starts=starts, state=state, chunk_size=3)

    state = leaf(batch, heads, 6, 3 if rule == "delta" else 4)
    assert torch.autograd.gradcheck(run, (leaf(batch, heads, 7), state, *args), fast_mode=True)


@pytest.mark.parametrize("temperature", [0.005, 0.1, "learned"])
def test_oriented_codes_equal_the_formula(temperature):
    temperature = torch.tensor([0.02, 0.1, 1.0]).double().requires_grad_() if temperature == "learned" else temperature
    assert_agree(oriented_code, naive_oriented_code, leaf(2, 3, 5, 4), leaf(3, 6, 4), temperature)

    def side_by_side(x, *rest):
        return naive_oriented_code(x.unflatten(-1, (3, 4)).transpose(1, 2), *rest).transpose(1, 2).flatten(2)

    assert_agree(concatenated_code, side_by_side, leaf(2, 5, 12), leaf(3, 6, 4), temperature)


@pytest.mark.parametrize("temperature", [0.005, 0.05, 0.1, 2.0])
def test_signed_code_equals_the_formula(temperature):
    logits = ((2 * torch.rand(2, 5, 4, 3).double() - 1) / temperature).requires_grad_()
    assert_agree(signed_code, naive_signed_code, logits, temperature)


def test_unit_vectors_and_the_division_equal_their_formulas():
    assert_agree(unit_vectors, lambda x: normalize(x, dim=-1), leaf(3, 5))
    mass = leaf(20, make=torch.rand)
    assert_agree(divide_by_mass, lambda x, mass, floor: x / mass.clamp_min(floor)[:, None], leaf(20, 3), mass, 0.3)


@pytest.mark.parametrize("seed", range(16))
def test_deltaformer_equals_the_recurrence(seed):
    choose = random.Random(seed).choice
    length = choose([2, 4, 5, 13])
    live = torch.rand(2, length) > 0.3
    live[0, :2] = True
    assert_agree(
        deltaformer_attention,
        naive_deltaformer_attention,
        *(leaf(2, length, 2, width) for width in (4, 4, 3)),
        choose([None, leaf(2, length, 2, make=torch.rand)]),
        attention_mask=choose([None, live]),
        position_ids=choose([None, torch.arange(length).expand(2, -1) % 6 + choose([0, 2])]),
        chunk_size=choose([1, 4, 64]),
    )


def test_deltaformer_keeps_nothing_quadratic_for_backward():
    sizes = []
    q, k, v = torch.randn(3, 1, 256, 1, 8, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        deltaformer_attention(q, k, v, attention_mask=torch.arange(256)[None] > 5)
    assert max(sizes) <= 256 * 8
    assert sum(sizes) < 256 * 256 // 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rate", [0.0, 100.0])
def test_sharp_codes_large_values_and_hard_decays_stay_finite(dtype, rate):
    x = torch.randn(1, 2, 300, 8).to(dtype)
    x[:, :, 7] = 0
    leaves = [x, torch.randn(2, 4, 8), torch.full((1, 2, 300, 3), 6e4, dtype=dtype), torch.full((1, 2, 300), -rate)]
    x, anchors, value, log_decay = (leaf.requires_grad_() for leaf in leaves)
    code = oriented_code(x.float(), anchors, 0.02)
    numerator, mass, state = causal_scan(code, code, value, log_decay=log_decay)
    average = numerator / mass.unsqueeze(-1)
    assert_close(average, torch.full_like(average, 6e4), rtol=0.03, atol=0)
    assert state.dtype == mass.dtype == torch.float32
    assert code.min() > torch.finfo(torch.float32).tiny ** 0.5
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(average.mean(), leaves))


def test_bad_shapes_are_refused():
    q = torch.randn(1, 3, 2, 4)
    with pytest.raises(ValueError, match="beta must be"):
        deltaformer_attention(q, q, q, torch.ones(1, 2, 3))
    with pytest.raises(ValueError, match="q, k and v must share"):
        deltaformer_attention(q, q[:, :2], q)
    with pytest.raises(ValueError, match="multiple of the key heads"):
        causal_scan(q, q[:, :2], q[:, :2])
