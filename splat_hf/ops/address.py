"""The splat address (AbstractPhil): u_k = cos(x, anchor_k) / temperature, coded by a softmax over [u, -u].

Shapes: B batch, H codebooks, T tokens, D address width, K anchors.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .precision import NEGLIGIBLE, cast, matmul_dtype, no_autocast, state_dtype
from .triton import fused_code, use_triton_address

_SHORTEST = 1e-12


def inverse_norm(x: Tensor) -> Tensor:
    """1 / |x| over the last axis, in fp32 or better. It is 0 for a zero vector, which has no direction to train."""
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=state_dtype(x))
    return (norm > _SHORTEST) / norm.clamp_min(_SHORTEST)


def scaled_anchors(anchors: Tensor, temperature: float | Tensor) -> Tensor:
    """Unit anchors [H, K, D] over their temperature (a number or [H]), in fp32 or better."""
    anchors = cast(anchors, state_dtype(anchors))
    norm = torch.linalg.vector_norm(anchors, dim=-1, keepdim=True).clamp_min(_SHORTEST)
    return anchors / (norm * (temperature.reshape(-1, 1, 1) if isinstance(temperature, Tensor) else temperature))


def step_directions(anchors: Tensor, temperature: float | Tensor) -> Tensor:
    """[H, D, 2K]: both orientations of the scaled anchors, worked out once for many calls of `step_code`."""
    scaled = scaled_anchors(anchors, temperature)
    return torch.cat([scaled, -scaled], dim=1).mT.contiguous()


def step_code(x: Tensor, directions: Tensor) -> Tensor:
    """The oriented code [H, T, 2K] of x [H, T, D], in the fewest calls and with no gradient."""
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min_(_SHORTEST)
    return torch.bmm(x, directions).div_(norm).softmax(dim=-1)


def _along_sphere_(grad_unit: Tensor, unit: Tensor, scale: Tensor) -> Tensor:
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
                grad_x = _by_codebook(_along_sphere_(grad_logits @ anchors, unit, scale), ctx.token_major)
            if ctx.needs_input_grad[1]:
                grad_anchors = (grad_logits.mT @ unit).sum_to_size(anchors.shape)
        return grad_x, grad_anchors, None, None


def _is_sharp(temperature: float | Tensor) -> bool:
    """Logits differ by at most 2 / temperature, so only a low temperature can reach the denormals."""
    return isinstance(temperature, Tensor) or temperature < 0.06


def _code(x: Tensor, anchors: Tensor, temperature: float | Tensor, token_major: bool) -> Tensor:
    if use_triton_address(x, anchors):
        return fused_code(x, scaled_anchors(anchors, temperature), token_major)
    scaled = cast(scaled_anchors(anchors, temperature), matmul_dtype(x))
    with no_autocast(x):
        if torch.is_grad_enabled() and (x.requires_grad or scaled.requires_grad):
            return _OrientedCode.apply(x, scaled, _is_sharp(temperature), token_major)
        return _oriented(x, scaled, _is_sharp(temperature), token_major)[0]


def oriented_code(x: Tensor, anchors: Tensor, temperature: float | Tensor) -> Tensor:
    """softmax([u, -u]) of x [B, H, T, D] against anchors [H, K, D], as [B, H, T, 2K] in x's dtype.

    Both arguments are normalised here. `temperature` is a number or one value per codebook, [H].
    Pass fp16 vectors as fp32 when the code feeds a division: a code's tail and its gradient exceed fp16's range.
    """
    return cast(_code(x, anchors, temperature, token_major=False), x.dtype)


def concatenated_code(x: Tensor, anchors: Tensor, temperature: float | Tensor) -> Tensor:
    """The oriented codes of x [B, T, H·D], side by side as [B, T, H·2K], in the dtype of matmuls over codes."""
    x = cast(x, matmul_dtype(x)).unflatten(-1, (anchors.shape[0], -1))
    return _code(x, anchors, temperature, token_major=True).flatten(2)


class _UnitVectors(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        scale = inverse_norm(x)
        unit = cast(x * scale, x.dtype)
        ctx.save_for_backward(unit, scale)
        return unit

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_unit: Tensor) -> Tensor:
        return _along_sphere_(grad_unit.clone(), *ctx.saved_tensors)


def unit_vectors(x: Tensor) -> Tensor:
    """x / |x| over the last axis. A zero vector stays zero and gets no gradient."""
    return _UnitVectors.apply(x)


class _SignedCode(torch.autograd.Function):
    """With c = cosh(u) / Σ cosh(u), dw_k/du_j = c_k δ_kj - w_k w_j, and c² = w² + 1 / (Σ cosh(u))² needs only w."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, sharp: bool) -> Tensor:
        wide = cast(logits, state_dtype(logits))
        if sharp:
            shift = wide.abs().amax(dim=-2, keepdim=True)
            lowest = math.log(NEGLIGIBLE)
            rising, falling = (wide - shift).clamp_min(lowest).exp(), (-wide - shift).clamp_min(lowest).exp()
        else:
            rising = wide.exp()
            falling = rising.reciprocal()
        scale = (rising.sum(dim=-2, keepdim=True) + falling.sum(dim=-2, keepdim=True)).reciprocal()
        code = cast((rising - falling) * scale, logits.dtype)
        ctx.save_for_backward(code, scale * (-shift).clamp_min(lowest).exp() if sharp else scale)
        return code

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_code: Tensor) -> tuple[Tensor, None]:
        code, scale = ctx.saved_tensors
        even = torch.addcmul(4 * scale.square(), code, code).sqrt_()
        return even.mul_(grad_code).addcmul_(code, -(grad_code * code).sum(dim=-2, keepdim=True)), None


def signed_code(logits: Tensor, temperature: float) -> Tensor:
    """sinh(u) / Σ cosh(u) of logits u [..., K, H], the oriented code's first half minus its second.

    Codebooks lie along the last axis, because sums over a last axis of 4 or 8 anchors do not vectorise.
    The logits are already divided by `temperature`, which only bounds them here.
    """
    return _SignedCode.apply(logits, _is_sharp(temperature))
