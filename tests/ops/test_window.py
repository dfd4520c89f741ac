"""An encoder's blocked reads against their oracles."""

import random

import pytest
import torch
from torch.testing import assert_close

from splat_hf.ops import window as ops
from splat_hf.ops.attend import Softmax
from splat_hf.ops.window_oracle import plain_sum_beyond, plain_window_attention

LENGTHS, WINDOWS = [1, 2, 31, 32, 33, 64, 97, 300], [1, 2, 31, 32, 33, 64, 70, 400]


def random_case(seed):
    torch.manual_seed(seed)
    choose, length, groups = random.Random(seed).choice, LENGTHS[seed % 8], 1 + seed % 3 // 2
    leaves = [torch.randn(2, heads, length, 4, dtype=torch.float64, requires_grad=True) for heads in (2 * groups, 2, 2)]
    return choose, leaves, [leaves[0], *(x.repeat_interleave(groups, dim=1) for x in leaves[1:])]


def assert_same_with_gradients(got, want, leaves):
    assert_close(got, want)
    directions = [torch.randn_like(x) for x in want]
    assert_close(*(torch.autograd.grad(x, leaves, directions, retain_graph=True) for x in (got, want)))


@pytest.mark.parametrize("seed", range(48))
def test_the_window_matches_its_oracle_with_padding_sinks_and_a_bias(seed, monkeypatch):
    monkeypatch.setattr(ops, "SPAN_KEYS", 1)
    choose, leaves, repeated = random_case(seed)
    _, heads, length, _ = leaves[0].shape
    window, sinks, softmax = choose(WINDOWS), choose([0, 1, 5]), Softmax(0.4, choose([None, None, 1.5]))
    counts = [length, choose(range(1, length + 1))]
    band = ops.two_sided_band(torch.arange(length) < torch.tensor(counts)[:, None], window, sinks, leaves[0])
    table = torch.randn(heads, 19, dtype=torch.float64, requires_grad=True)
    positions = torch.randint(1, 3, (2, length)).cumsum(dim=1)
    bias = choose([None, (table, positions)])
    got = ops.window_attention(*leaves, band, softmax, bias)
    with torch.no_grad():
        assert_close(ops.window_attention(*leaves, band, softmax, bias), got)
    for row, count in enumerate(counts):
        own, at = (slice(row, row + 1), slice(None), slice(count)), positions[row, :count]
        added = bias and table[:, (at - at[:, None]).clamp(-9, 9) + 9]
        want = plain_window_attention(*(x[own] for x in repeated), window, sinks, softmax, added)
        assert_same_with_gradients([x[own] for x in got], want, leaves + [table] * bool(bias))


@pytest.mark.parametrize("seed", range(40))
def test_the_sum_beyond_the_window_matches_its_oracle(seed, monkeypatch):
    monkeypatch.setattr(ops, "FEW_BLOCKS", 64 * (seed // 8 % 2))
    choose, leaves, repeated = random_case(seed)
    window = choose([0, *WINDOWS])
    assert_same_with_gradients([ops.sum_beyond(*leaves, window)], [plain_sum_beyond(*repeated, window)], leaves)


@pytest.mark.parametrize("few", [0, 64])
def test_a_faint_read_survives_beside_a_loud_window(few, monkeypatch):
    monkeypatch.setattr(ops, "FEW_BLOCKS", few)
    ones, key = torch.ones(1, 1, 300, 1), torch.full((1, 1, 300, 1), 1e-12)
    key[:, :, 140:160] = 1e4
    assert_close(ops.sum_beyond(ones, key, ones, 20)[0, 0, 150, 0].item(), 261e-12, rtol=1e-5, atol=0)
