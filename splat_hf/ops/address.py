"""The splat address (AbstractPhil): u_k = cos(x, anchor_k) / temperature, coded by a softmax over [u, -u].

Shapes: B batch, H codebooks, T tokens, D address width, K anchors.
"""

from typing import Any

import torch
from torch import Tensor

from .precision import NEGLIGIBLE, cast, matmul_dtype, no_autocast, state_dtype

SHORTEST = 1e-12


def inverse_norm(x: Tensor) -> Tensor:
    """1 / |x| over the last axis, in fp32 or better. It is 0 for a zero vector, which has no direction to train."""
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=state_dtype(x))
    return (norm > SHORTEST) / norm.clamp_min(SHORTEST)


def scaled_anchors(anchors: Tensor, temperature: float | Tensor) -> Tensor:
    """Unit anchors [H, K, D] over their temperature (a number or [H]), in fp32 or better."""
    anchors = cast(anchors, state_dtype(anchors))
    norm = torch.linalg.vector_norm(anchors, dim=-1, keepdim=True).clamp_min(SHORTEST)
    return anchors / (norm * (temperature.reshape(-1, 1, 1) if isinstance(temperature, Tensor) else temperature))


def along_sphere_(grad_unit: Tensor, unit: Tensor, scale: Tensor) -> Tensor:
    """The gradient of x from that of unit = x · scale, in place: drop the radial part, then rescale."""
    radial = (grad_unit * unit).sum(dim=-1, keepdim=True)
    return grad_unit.addcmul_(unit, -radial).mul_(scale)


def _by_codebook(x: Tensor, token_major: bool) -> Tensor:
    return x.transpose(1, 2) if token_major else x


def _oriented(x: Tensor, anchors: Tensor, sharp: bool, token_major: bool) -> tuple[Tensor, Tensor, Tensor]:
    scale = inverse_norm(x)
    unit = cast(x * scale, anchors.dtype)
    # For narrow addresses, a matmul twice as wide is cheaper than negating and joining its result.
    doubled = x.shape[-1] <= 64
    directions = torch.cat([anchors, -anchors], dim=-2) if doubled else anchors
    logits = _by_codebook(_by_codebook(unit, token_major) @ directions.mT, token_major)
    code = (logits if doubled else torch.cat([logits, -logits], dim=-1)).softmax(dim=-1)
    if sharp and code.dtype != torch.float64:
        code = code.clamp_min(NEGLIGIBLE) if torch.compiler.is_compiling() else code.clamp_min_(NEGLIGIBLE)
    return code, unit, scale


class _OrientedCode(torch.autograd.Function):
    """Keeps the unit vectors and the code for backward, and nothing between them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchors: Tensor, sharp: bool, token_major: bool) -> Tensor:
        code, unit, scale = _oriented(x, anchors, sharp, token_major)
        ctx.save_for_backward(code, unit, scale, anchors)
        ctx.token_major = token_major
        return code

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_code: Tensor) -> tuple[Tensor | None, ...]:
        code, unit, scale, anchors = ctx.saved_tensors
        grad_x = grad_anchors = None
        with no_autocast(code):
            positive, negative = torch._softmax_backward_data(grad_code, code, -1, code.dtype).chunk(2, dim=-1)
            grad_logits, unit, scale = (_by_codebook(x, ctx.token_major) for x in (positive - negative, unit, scale))
            if ctx.needs_input_grad[0]:
                grad_x = _by_codebook(along_sphere_(grad_logits @ anchors, unit, scale), ctx.token_major)
            if ctx.needs_input_grad[1]:
                grad_anchors = (grad_logits.mT @ unit).sum_to_size(anchors.shape)
        return grad_x, grad_anchors, None, None


def is_sharp(temperature: float | Tensor) -> bool:
    """Logits differ by at most 2 / temperature, so only a low temperature can reach the denormals."""
    return isinstance(temperature, Tensor) or temperature < 0.06


def oriented_code(x: Tensor, anchors: Tensor, temperature: float | Tensor, token_major: bool = False) -> Tensor:
    """softmax([u, -u]) of x [B, H, T, D] against anchors [H, K, D], as [B, H, T, 2K] in x's dtype.

    Both arguments are normalised here. `temperature` is a number or one value per codebook, [H].
    Pass fp16 vectors as fp32 when the code feeds a division: a code's tail and its gradient exceed fp16's range.
    With `token_major`, x and its code are [B, T, H, ·].
    """
    scaled = cast(scaled_anchors(anchors, temperature), matmul_dtype(x))
    with no_autocast(x):
        if torch.is_grad_enabled() and (x.requires_grad or scaled.requires_grad):
            return cast(_OrientedCode.apply(x, scaled, is_sharp(temperature), token_major), x.dtype)
        return cast(_oriented(x, scaled, is_sharp(temperature), token_major)[0], x.dtype)
