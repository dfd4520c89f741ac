"""The ops of exact attention against their oracles."""

import random

import pytest
import torch
from torch.nn.attention import flex_attention
from torch.testing import assert_close

from splat_hf.ops import attend as module
from splat_hf.ops.attend import Softmax, attend, attend_between, flex_between, hiding, plain_attend
from splat_hf.ops.slots import evictions
from splat_hf.ops.slots_naive import naive_evictions


@pytest.mark.parametrize("seed", range(40))
def test_evictions_in_blocks_are_those_of_one_token_at_a_time(seed):
    draw = random.Random(seed).randint
    held, window, length, block = draw(0, 90), draw(1, 9), draw(1, 70), draw(1, 24)
    generator = torch.Generator().manual_seed(seed)
    standing = torch.rand(3, held + window + length, generator=generator).argsort(dim=1)
    arrival = (torch.arange(standing.shape[1]) - held)[torch.randperm(standing.shape[1], generator=generator)]
    arguments = standing, arrival.expand_as(standing), length
    assert torch.equal(evictions(*arguments, block), naive_evictions(*arguments))


@pytest.mark.parametrize("weights", [(1, 1), (0, 1), (1, 0), (1e-6, 1)])
def test_the_fused_read_has_the_gradients_of_output_and_normaliser(weights):
    torch.manual_seed(0)
    leaves = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 3, 5, 8), *[(2, 1, 9, 8)] * 2]
    ]
    visible = hiding((torch.rand(2, 1, 5, 9) < 0.5) | (torch.arange(9) == 3), leaves[0])
    got, want = (form(*leaves, visible, Softmax(0.4)) for form in (attend, plain_attend))
    directions = [weight * torch.randn_like(x) for weight, x in zip(weights, got, strict=True)]
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(read, leaves, directions) for read in (got, want)))


@pytest.mark.parametrize("form", [attend, plain_attend])
def test_fp16_products_beyond_its_range_give_the_fp64_result(form):
    torch.manual_seed(0)
    query, key, value = 400 + torch.randn(1, 2, 4, 16), 400 + 0.01 * torch.randn(1, 1, 6, 16), torch.randn(1, 1, 6, 16)
    inputs, visible = [x.half() for x in (query, key, value)], torch.zeros(1, 1, 4, 6)
    want = plain_attend(*(x.double() for x in inputs), visible, Softmax(0.01))[0]
    assert_close(form(*inputs, visible, Softmax(0.01))[0].double(), want, atol=0.02, rtol=0)


@pytest.mark.parametrize("softcap", [None, 1.5])
@pytest.mark.parametrize("flex", [False, True])
def test_a_read_between_two_queries_is_a_read_under_that_mask(flex, softcap, monkeypatch):
    """FlexAttention runs here unfused, as its own reference, which a CPU can differentiate."""
    monkeypatch.setattr(module, "_flex", lambda: flex_attention.flex_attention)
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(2, 3, 7, 16), *[(2, 1, 11, 16)] * 2]]
    since, until, now = torch.randint(-3, 9, (2, 11)), torch.randint(-3, 12, (2, 11)), torch.arange(7).unsqueeze(1)
    since[:, 0], until[:, 0], softmax = -(2**30), 2**30, Softmax(0.4, softcap)
    sight = torch.stack([since, until], dim=2)
    want = plain_attend(
        *leaves, hiding((since[:, None, None] <= now) & (now < until[:, None, None]), leaves[0]), softmax
    )
    got = flex_between(*leaves, since, until, softmax) if flex else attend_between(*leaves, sight, softmax, None)
    directions = [torch.randn_like(x) for x in got]
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(read, leaves, directions) for read in (got, want)), atol=1e-4, rtol=1e-4)
