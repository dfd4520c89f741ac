"""The device of the GPU tests: CUDA, unless SPLAT_HF_TEST_DEVICE names another."""

import os

import pytest
import torch

DEVICE = torch.device(os.environ.get("SPLAT_HF_TEST_DEVICE", "cuda"))
needs_device = pytest.mark.skipif(DEVICE.type == "cuda" and not torch.cuda.is_available(), reason="needs CUDA")
needs_fake_cuda = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a build of torch for CUDA")
needs_kernels = pytest.mark.skipif(
    DEVICE.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1", reason="needs CUDA or TRITON_INTERPRET=1"
)


def assert_near(got, want, tolerance):
    """A relative L2 distance, between tensors on any two devices."""
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    assert got.shape == want.shape
    assert (got - want).norm() <= tolerance * want.norm()
