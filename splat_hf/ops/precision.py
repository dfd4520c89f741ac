"""Which dtype an op computes in, and how much it takes on at once."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

# Factors below this are flushed or floored, so that the product of two of them is still a normal fp32 number:
# many CPUs are a hundred times slower on denormals.
NEGLIGIBLE = 1e-18
EMULATED = torch.bfloat16 if torch.backends.cpu.get_cpu_capability() == "AVX2" else None  # at a ninth of fp32's speed


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, with no call at all when it has that dtype: calls are most of a decode step's time."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def state_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype of states, masses and other long sums: fp32, or fp64 for fp64 input."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype that autocast would give a matmul of this tensor."""
    device = tensor.device.type
    if tensor.dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def matmul_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype of matmuls over codes. fp16 holds neither a code's tail nor a long sum, and an emulated one is slow."""
    dtype = autocast_dtype(tensor)
    return torch.float32 if dtype == torch.float16 or (dtype == EMULATED and tensor.is_cpu) else dtype


def no_autocast(tensor: Tensor) -> AbstractContextManager:
    """A context in which matmuls on this tensor's device keep the dtype of their operands."""
    device = tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return nullcontext()


def span_length(tensor: Tensor, elements_per_token: int, multiple: int) -> int:
    """How many tokens to process at once: few enough for a CPU's cache, or enough to fill an accelerator."""
    budget = 2**21 if tensor.device.type == "cpu" else 2**27
    return max(budget // (max(elements_per_token, 1) * multiple), 1) * multiple
