"""The Triton kernels against the fp64 oracles, reached through the public ops."""

import pytest
import torch
from gpu_device import DEVICE, assert_near, needs_device, needs_kernels
from transformers import DynamicCache

from splat_hf import CausalSplatAttention
from splat_hf.ops.address_oracle import naive_oriented_code
from splat_hf.ops.codes import concatenated_code
from splat_hf.ops.precision import matmul_dtype
from splat_hf.ops.scan_oracle import naive_causal_scan
from splat_hf.ops.step import scan_step

pytestmark = [needs_device, needs_kernels]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Switches the kernels on, and lists each launch: a silent fallback would pass every comparison."""
    from splat_hf.ops import triton_kernels

    names = []

    class Counted:
        def __init__(self, name):
            self.name, self.kernel = name, getattr(triton_kernels, name)

        def __getitem__(self, grid):
            names.append(self.name)
            return self.kernel[grid]

    for name in ("address_forward", "address_backward", "decode_step"):
        monkeypatch.setattr(triton_kernels, name, Counted(name))
    monkeypatch.setenv("SPLAT_HF_TRITON", "1")
    torch.manual_seed(0)
    return names


def by_codebook(x, anchors, temperature):
    code = concatenated_code(x.transpose(1, 2).flatten(2), anchors, temperature)
    return code.unflatten(-1, (len(anchors), -1)).transpose(1, 2)


def compare_address(x, anchors, temperature, tolerance):
    """The code, and the gradients of all three arguments."""
    ours = [tensor.to(DEVICE).requires_grad_() for tensor in (x.clone(), anchors.clone(), temperature.clone())]
    exact = [tensor.double().requires_grad_() for tensor in (x, anchors, temperature)]
    code, expected = by_codebook(*ours), naive_oriented_code(*exact)
    weights = torch.randn(expected.shape).to(code.dtype)
    assert_near(code, expected, tolerance)
    gradients = torch.autograd.grad(code, ours, weights.to(DEVICE))
    for got, want in zip(gradients, torch.autograd.grad(expected, exact, weights.double()), strict=True):
        assert_near(got, want, 5 * tolerance)
    return code


@pytest.mark.parametrize(
    ("batch", "heads", "length", "width", "count", "dtype"),
    [
        (1, 1, 1, 2, 1, torch.float32),
        (2, 3, 33, 7, 5, torch.float32),
        (2, 2, 259, 17, 19, torch.float32),
        (1, 2, 32, 128, 64, torch.float32),
        (2, 2, 37, 64, 64, torch.bfloat16),
        (1, 2, 31, 24, 9, torch.float16),
    ],
)
def test_the_address_and_its_gradients_match_the_oracle(launches, batch, heads, length, width, count, dtype):
    x = torch.randn(batch, length, heads, width).to(dtype).transpose(1, 2)
    anchors, temperature = torch.randn(heads, count, width), 0.3 + 0.1 * torch.rand(heads)
    assert compare_address(x, anchors, temperature, TOLERANCE[dtype]).dtype == matmul_dtype(x)
    assert launches == ["address_forward", "address_backward"]


def test_a_temperature_that_would_overflow_exp_stays_exact():
    compare_address(torch.randn(1, 2, 40, 3), torch.randn(2, 5, 3), torch.full((2,), 0.005), 2e-4)


def test_a_zero_vector_gets_a_flat_code_and_no_gradient():
    x = torch.zeros(1, 1, 2, 6, device=DEVICE, requires_grad=True)
    code = by_codebook(x, torch.randn(1, 4, 6, device=DEVICE), 0.1)
    code[..., 0].sum().backward()
    assert_near(code, torch.full((1, 1, 2, 8), 1 / 8), 1e-6)
    assert not x.grad.any()


def test_a_codebook_too_large_for_one_program_takes_the_pytorch_path(launches):
    compare_address(torch.randn(1, 1, 3, 300), torch.randn(1, 4, 300), torch.ones(1), 2e-5)
    assert launches == []


@pytest.mark.parametrize(
    ("batch", "heads", "group", "features", "values", "decays", "restarts", "dtype"),
    [
        (1, 1, 1, 1, 1, False, False, torch.float32),
        (3, 2, 3, 70, 32, True, True, torch.float32),
        (2, 1, 17, 10, 45, False, True, torch.float32),
        (2, 3, 3, 128, 64, True, False, torch.bfloat16),
    ],
)
def test_the_step_matches_the_oracle_in_place(launches, batch, heads, group, features, values, decays, restarts, dtype):
    query = torch.rand(batch, heads * group, 2, features).to(dtype)
    key, value = torch.rand(batch, heads, 2, features).to(dtype), torch.randn(batch, heads, 2, values).to(dtype)
    log_decay = -torch.rand(1, heads, 2) if decays else None
    starts = (torch.arange(2 * batch) % 3 == 0).view(batch, 2) if restarts else None
    first = torch.rand(batch, heads, features, values + 1)
    exact = [x.double() for x in (query, key, value)]
    numerator, mass, final = naive_causal_scan(*exact, log_decay=log_decay, starts=starts, state=first.double())

    state = first.to(DEVICE, copy=True)
    for index in range(2):
        inputs = [x.to(DEVICE)[:, :, index : index + 1] for x in (query, key, value)]
        decay, start = (None if x is None else x.to(DEVICE)[..., index : index + 1] for x in (log_decay, starts))
        with torch.no_grad():
            step = scan_step(*inputs, log_decay=decay, starts=start, state=state)
        assert_near(step[0], numerator[:, :, index : index + 1], 1e-5)
        assert_near(step[1], mass[:, :, index : index + 1], 1e-5)
    assert_near(state, final, 1e-5)
    assert launches == ["decode_step"] * 2


def test_a_step_that_needs_gradients_takes_the_pytorch_path(launches):
    key = torch.rand(1, 1, 1, 4, device=DEVICE, requires_grad=True)
    assert scan_step(key, key, key)[0].requires_grad
    assert launches == []


def test_nothing_launches_without_the_switch(launches, monkeypatch):
    monkeypatch.delenv("SPLAT_HF_TRITON")
    with torch.no_grad():
        CausalSplatAttention(16).to(DEVICE)(torch.randn(1, 1, 16, device=DEVICE), cache=DynamicCache())
    assert launches == []


@torch.no_grad()
def test_the_causal_block_decodes_as_its_pytorch_path_reads(launches, monkeypatch):
    layer, x = CausalSplatAttention(24, num_codebooks=2, learned_decay=True).to(DEVICE), torch.randn(2, 8, 24)
    cache = DynamicCache()
    steps = [layer(piece.to(DEVICE), cache=cache) for piece in x.split([6, 1, 1], dim=1)]
    assert launches.count("decode_step") == 2
    monkeypatch.delenv("SPLAT_HF_TRITON")
    assert_near(torch.cat(steps, dim=1), layer(x.to(DEVICE)), 1e-4)
