"""The one division that turns a read of the memory into an average."""

from typing import Any

import torch
from torch import Tensor


class _Average(torch.autograd.Function):
    """Keeps the quotient for backward, which the next projection keeps anyway, rather than the numerator."""

    @staticmethod
    def forward(ctx: Any, numerator: Tensor, mass: Tensor, floor: float) -> Tensor:
        average = numerator / mass.clamp_min(floor).unsqueeze(-1)
        ctx.save_for_backward(average, mass)
        ctx.floor = floor
        return average

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_average: Tensor) -> tuple[Tensor, Tensor, None]:
        average, mass = ctx.saved_tensors
        grad_numerator = grad_average / mass.clamp_min(ctx.floor).unsqueeze(-1)
        return grad_numerator, -(grad_numerator * average).sum(dim=-1) * (mass >= ctx.floor), None


def divide_by_mass(numerator: Tensor, mass: Tensor, floor: float) -> Tensor:
    """numerator [..., V] over max(mass [...], floor)."""
    if not torch.is_grad_enabled():
        return numerator / mass.clamp_min(floor).unsqueeze(-1)
    return _Average.apply(numerator, mass, floor)
