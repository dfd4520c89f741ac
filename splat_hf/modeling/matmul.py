"""Faster inference on AMD processors, where torch uses neither AVX-512 nor all threads, and may emulate bf16."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..ops.precision import matmul_dtype

NARROW = torch.backends.mkl.is_available() and torch.cpu.get_capabilities().get("cpu_name", "").startswith("AMD")
AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
LEAST_WEIGHTS, FEW_ROWS, WIDENED_ROWS = 2**16, 128, 16


class _WideLinear(nn.Linear):
    threads = 1

    def forward(self, x: Tensor) -> Tensor:
        weight, bias, parts = self.weight, self.bias, self.threads
        plain = type(x) is Tensor and type(weight) is nn.Parameter and x.dtype == weight.dtype
        if plain and x.is_cpu and x.numel() and weight.numel() >= LEAST_WEIGHTS and not torch.is_grad_enabled():
            (size, width), rows = weight.shape, x.numel() // x.shape[-1]
            if x.dtype != torch.float32:  # half precision sums in fp32 anyway, and enough rows repay the copies
                wide = matmul_dtype(x) if rows >= WIDENED_ROWS else x.dtype
                return nn.functional.linear(*(y.to(wide) for y in (x, weight, bias) if y is not None)).to(x.dtype)
            if rows <= FEW_ROWS and parts > 1 and size % parts == 0:  # each thread takes a slice of the weight
                slices, inputs = weight.reshape(parts, -1, width), x.reshape(rows, width).expand(parts, -1, -1)
                output = slices.bmm(inputs.mT) if rows == 1 else inputs.bmm(slices.mT).transpose(0, 1)
                output = output.reshape(*x.shape[:-1], size)
                return output if bias is None else output.add_(bias)
            if AVX512 and torch.backends.mkldnn.enabled and not torch.compiler.is_compiling():
                return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
        return nn.functional.linear(x, weight, bias)


@contextmanager
def wide_matmuls(model: nn.Module) -> Iterator[None]:
    """Give plain linear layers those paths, only meanwhile: quantisers and others know a layer by its exact class."""
    wanted = NARROW and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or torch.jit.is_tracing())
    if not wanted or "_has_wide_matmuls" in vars(model) or model.device.type != "cpu":  # type: ignore[union-attr]
        yield
        return
    modules = [model]
    for module in modules:  # several times faster than `model.modules()`
        modules += [child for child in module._modules.values() if child is not None]
    linears = [module for module in modules if type(module) is nn.Linear]
    _WideLinear.threads = torch.get_num_threads()
    try:
        vars(model)["_has_wide_matmuls"] = True  # `generate` asks once for all its steps
        for module in linears:
            object.__setattr__(module, "__class__", _WideLinear)
        yield
    finally:
        vars(model).pop("_has_wide_matmuls", None)
        for module in linears:
            object.__setattr__(module, "__class__", nn.Linear)
