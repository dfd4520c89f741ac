"""The read of heads of unequal length, and the choice of survivors, against their oracles."""

import random

import pytest
import torch
from torch.testing import assert_close

from splat_hf.ops import segments
from splat_hf.ops.attend import Softmax
from splat_hf.ops.survivors import boundaries_survived
from splat_hf.ops.survivors_oracle import naive_boundaries_survived

CPU = torch.device("cpu")


def one_query_at_a_time(query, keys, values, sizes, lengths, scale):
    output, log_total = torch.zeros_like(query), torch.zeros_like(query[..., :1])
    groups, count = query.shape[1] // len(sizes), query.shape[2]
    for row, head, token in torch.cartesian_prod(*map(torch.arange, query.shape[:3])).tolist():
        first = sum(sizes[: head // groups])
        seen = slice(first, first + lengths[row, head // groups] - count + token + 1)
        scores = keys[row, seen] @ query[row, head, token] * scale
        output[row, head, token] = scores.softmax(dim=0) @ values[row, seen]
        log_total[row, head, token] = scores.logsumexp(dim=0)
    return output, log_total


@pytest.mark.parametrize("seed", range(30))
def test_the_fused_and_the_plain_read_match_the_definition_with_gradients(seed, monkeypatch):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    monkeypatch.setattr(segments, "FULL_TILE", choose([4, 192]))
    monkeypatch.setattr(segments, "MOST_SCORES", choose([100, 2**27]))
    rows, heads, groups, count = choose([1, 3]), choose([1, 3]), choose([1, 2]), choose([1, 1, 5])
    spare = choose([[0], [7], [0, 3, 20]])
    sizes = [count + choose(spare) for _ in range(heads)]
    lengths = torch.tensor([[choose([size, size, (size + count) // 2]) for size in sizes] for _ in range(rows)]).int()
    shapes = (rows, heads * groups, count, 4), (rows, sum(sizes), 4), (rows, sum(sizes), 4)
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    want = one_query_at_a_time(*leaves, sizes, lengths, 0.4)
    directions = [torch.randn_like(x) for x in want]
    want_grads = torch.autograd.grad(want, leaves, directions)
    parts, rest = segments.partition(sizes, rows, CPU, CPU), (lengths, Softmax(0.4))
    forms = [segments.read_segments(*leaves, parts, *rest), segments.plain_read(*leaves, sizes, *rest)]
    for got in forms + ([segments.read_whole_rows(*leaves, parts.edges, *rest)] if count == 1 else []):
        assert_close(got, want)
        assert_close(torch.autograd.grad(got, leaves, directions), want_grads)


def test_a_step_on_whole_rows_takes_a_soft_cap_and_a_position_bias():
    torch.manual_seed(0)
    vectors, sizes = (torch.randn(2, 4, 1, 8), torch.randn(2, 14, 8), torch.randn(2, 14, 8)), (5, 9)
    bias = segments.DistanceBias(torch.randn(4, 7), torch.randint(9, (2, 14)), torch.tensor([[8]]))
    rest = torch.tensor([[5, 2], [1, 9]]).int(), Softmax(0.4, softcap=1.5), bias
    got = segments.read_whole_rows(*vectors, segments.partition(sizes, 2, CPU, CPU).edges, *rest)
    assert_close(got, segments.plain_read(*vectors, sizes, *rest))


@pytest.mark.parametrize("seed", range(20))
def test_one_sort_finds_the_survivors_of_every_boundary(seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    candidates, sinks = choose([1, 9, 40]), choose([0, 2])
    levels = torch.randint(-choose([1, 3, 2**29]), 3, (2, 3, candidates), dtype=torch.int32)  # with many ties
    left = torch.randint(candidates + 1, (2, 3, choose([1, 6]))).sort(dim=2).values
    arguments = levels, left, sinks + torch.tensor([0, 4, 50]), sinks
    assert torch.equal(boundaries_survived(*arguments), naive_boundaries_survived(*arguments))
