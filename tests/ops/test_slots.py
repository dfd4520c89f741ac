"""The ops of exact attention against their oracles."""

import random

import pytest
import torch
from torch.testing import assert_close

from splat_hf.ops.attend import Softmax, attend, plain_attend
from splat_hf.ops.slots import evictions
from splat_hf.ops.slots_naive import naive_evictions


@pytest.mark.parametrize("seed", range(40))
def test_evictions_in_blocks_are_those_of_one_token_at_a_time(seed):
    draw = random.Random(seed).randint
    places, length, block = draw(0, 20), draw(1, 70), draw(1, 24)
    first = draw(0, places)
    order = torch.rand(3, first + length + 2, generator=torch.Generator().manual_seed(seed)).argsort(dim=1)
    want = naive_evictions(order, first, length, places)
    gone, holders = evictions(order, first, length, places, block)
    assert torch.equal(gone, want)
    for index, held in enumerate(holders):
        start = index * block
        assert held.sort().values.tolist() == [(row[: first + start] >= start).nonzero()[:, 0].tolist() for row in want]


@pytest.mark.parametrize("weights", [(1, 1), (0, 1), (1, 0), (1e-6, 1)])
def test_the_fused_read_has_the_gradients_of_output_and_normaliser(weights):
    torch.manual_seed(0)
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 3, 5, 8), *[(2, 9, 8)] * 2]]
    visible = (torch.rand(2, 5, 9) < 0.5) | (torch.arange(9) == 3)
    got, want = (form(*leaves, visible, Softmax(0.4)) for form in (attend, plain_attend))
    directions = [weight * torch.randn_like(x) for weight, x in zip(weights, got, strict=True)]
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(read, leaves, directions) for read in (got, want)))


@pytest.mark.parametrize("form", [attend, plain_attend])
def test_fp16_products_beyond_its_range_give_the_fp64_result(form):
    torch.manual_seed(0)
    query, key, value = 400 + torch.randn(1, 2, 4, 16), 400 + 0.01 * torch.randn(1, 6, 16), torch.randn(1, 6, 16)
    inputs, visible = [x.half() for x in (query, key, value)], torch.ones(1, 4, 6, dtype=torch.bool)
    want = plain_attend(*(x.double() for x in inputs), visible, Softmax(0.01))[0]
    assert_close(form(*inputs, visible, Softmax(0.01))[0].double(), want, atol=0.02, rtol=0)
