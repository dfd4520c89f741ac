"""The forms for one token, against those for a span."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from transformers import DynamicCache

from splat_hf import CausalSplatAttention
from splat_hf.ops.codes import concatenated_code, step_codes
from splat_hf.ops.position import document_starts, next_positions
from splat_hf.ops.step import step_positions_, step_read


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("position_rows", [0, 1, 64])
def test_a_step_moves_positions_as_a_span_of_one_does(position_rows, masked):
    torch.manual_seed(0)
    bounds, x = torch.randint(4, (64, 1, 2)).cumsum(dim=-1), torch.empty(64, 1, 1)
    positions = torch.randint(1, 6, (position_rows, 1), dtype=torch.int32) if position_rows else None
    live = torch.rand(64, 1) < 0.6 if masked else None
    expected = next_positions(positions, live, x, bounds)
    assert_close(step_positions_(bounds, positions, live), document_starts(positions, live, x, expected))
    assert_close(bounds, expected[:, 1:])


@pytest.mark.parametrize("temperature", [0.02, 1.0])
def test_a_step_codes_as_a_span_does_whatever_the_lengths_of_the_vectors(temperature):
    torch.manual_seed(0)
    both = torch.randn(2, 4, 1, 15) * torch.tensor([0.0, 1e-6, 1.0, 1e6]).view(4, 1, 1)
    anchors = torch.randn(3, 4, 5) * torch.tensor([0.0, 1e-3, 1.0, 1e3]).view(4, 1)
    expected = torch.stack([concatenated_code(x, anchors, temperature) for x in both])
    assert_close(step_codes(*both, anchors, temperature)[:, :, 0], expected)


@pytest.mark.parametrize("groups", [1, 3])
def test_a_read_that_threads_share_equals_one_product(monkeypatch, groups):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr("splat_hf.ops.step.THREAD_SHARE", 1)
    code, state = torch.randn(2, 2 * groups, 1, 12), torch.randn(2, 2, 12, 5)
    assert_close(step_read(code, state), code @ state.repeat_interleave(groups, dim=1))


@torch.no_grad()
def test_the_causal_blocks_step_makes_few_tensors():
    """On a CPU, calls are half of its time."""
    layer, cache, token, made = CausalSplatAttention(32).eval(), DynamicCache(), torch.randn(1, 1, 32), []

    class Counter(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            made.append(func(*args, **kwargs or {}))
            return made[-1]

    layer(token, cache=cache)
    with Counter():
        layer(token, cache=cache)
    assert 10 < sum(isinstance(result, torch.Tensor) for result in made) <= 32
