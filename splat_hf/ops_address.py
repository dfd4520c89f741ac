"""The splat address (AbstractPhil): u_k = cos(x, anchor_k) / temperature, coded by a softmax over [u, -u].

Shapes: B batch, H codebooks, T tokens, D address width, K anchors.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from .ops_precision import NEGLIGIBLE, matmul_dtype, no_autocast, state_dtype

_SHORTEST = 1e-12


def inverse_norm(x: Tensor) -> Tensor:
    """1 / |x| over the last axis, in fp32 or better. It is 0 for a zero vector, which has no direction to train."""
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=state_dtype(x))
    return (norm > _SHORTEST) / norm.clamp_min(_SHORTEST)


def scaled_anchors(anchors: Tensor, temperature: float | Tensor) -> Tensor:
    """Unit anchors [H, K, D] over their temperature (a number or [H]), in fp32 or better."""
    unit = normalize(anchors.to(state_dtype(anchors)), dim=-1)
    return unit / (temperature.reshape(-1, 1, 1) if isinstance(temperature, Tensor) else temperature)


def _oriented(x: Tensor, anchors: Tensor, sharp: bool) -> tuple[Tensor, Tensor, Tensor]:
    scale = inverse_norm(x)
    unit = (x * scale).to(anchors.dtype)
    logits = unit @ anchors.mT
    code = torch.cat([logits, -logits], dim=-1).softmax(dim=-1)
    if sharp and code.dtype != torch.float64:
        code.clamp_min_(NEGLIGIBLE)
    return code, unit, scale


class _OrientedCode(torch.autograd.Function):
    """Keeps the unit vectors and the code for backward, and nothing between them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchors: Tensor, sharp: bool) -> Tensor:
        code, unit, scale = _oriented(x, anchors, sharp)
        ctx.save_for_backward(code, unit, scale, anchors)
        return code

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_code: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        code, unit, scale, anchors = ctx.saved_tensors
        grad_x = grad_anchors = None
        with no_autocast(code):
            positive, negative = torch._softmax_backward_data(grad_code, code, -1, code.dtype).chunk(2, dim=-1)
            grad_logits = positive - negative
            if ctx.needs_input_grad[0]:
                grad_unit = grad_logits @ anchors
                radial = (grad_unit * unit).sum(dim=-1, keepdim=True)
                grad_x = grad_unit.addcmul_(unit, -radial).mul_(scale)
            if ctx.needs_input_grad[1]:
                grad_anchors = (grad_logits.mT @ unit).sum_to_size(anchors.shape)
        return grad_x, grad_anchors, None


def oriented_code(x: Tensor, anchors: Tensor, temperature: float | Tensor) -> Tensor:
    """softmax([u, -u]) of x [B, H, T, D] against anchors [H, K, D], as [B, H, T, 2K] in x's dtype.

    Both arguments are normalised here. `temperature` is a number or one value per codebook, [H].
    Pass fp16 vectors as fp32 when the code feeds a division: a code's tail and its gradient exceed fp16's range.
    """
    scaled = scaled_anchors(anchors, temperature).to(matmul_dtype(x))
    # Logits differ by at most 2 / temperature, so only a low temperature can reach the denormals.
    sharp = isinstance(temperature, Tensor) or temperature < 0.06
    with no_autocast(x):
        if torch.is_grad_enabled() and (x.requires_grad or scaled.requires_grad):
            return _OrientedCode.apply(x, scaled, sharp).to(x.dtype)
        return _oriented(x, scaled, sharp)[0].to(x.dtype)
