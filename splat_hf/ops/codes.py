"""The forms that the address takes in the stand-alone blocks: side by side, for one token, and signed.

Shapes are those of `address`.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .address import SHORTEST, along_sphere_, inverse_norm, is_sharp, oriented_code, scaled_anchors
from .precision import NEGLIGIBLE, cast, matmul_dtype, no_autocast, state_dtype
from .triton import fused_code, use_triton_address


def concatenated_code(x: Tensor, anchors: Tensor, temperature: float | Tensor) -> Tensor:
    """The oriented codes of x [B, T, H·D], side by side as [B, T, H·2K], in the dtype of matmuls over codes."""
    x = cast(x, matmul_dtype(x)).unflatten(-1, (anchors.shape[0], -1))
    if use_triton_address(x, anchors):
        return fused_code(x, scaled_anchors(anchors, temperature)).flatten(2)
    return oriented_code(x, anchors, temperature, token_major=True).flatten(2)


def step_codes(query: Tensor, key: Tensor, anchors: Tensor, temperature: float) -> Tensor:
    """The `concatenated_code` of one token's query and key [B, 1, H·D], as [2, B, 1, 1, H·2K], with no gradient.

    Calls are most of its time, so the two share theirs. The logits are scaled, as they are fewer than the anchors.
    """
    anchors = cast(anchors, state_dtype(anchors)).mT
    heads, width, count = anchors.shape
    x = cast(torch.cat([query, key]), anchors.dtype).view(-1, heads, width).transpose(0, 1)
    norms = (vector_norm(x, dim=2, keepdim=True) * vector_norm(anchors, dim=1, keepdim=True)).clamp_min_(SHORTEST**2)
    with no_autocast(x):
        logits = torch.baddbmm(norms, x, anchors, beta=0, alpha=1 / temperature).div_(norms).transpose(0, 1)
    return torch.cat([logits, logits.neg()], dim=-1).softmax(dim=-1).view(2, query.shape[0], 1, 1, 2 * heads * count)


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
        return along_sphere_(grad_unit.clone(), *ctx.saved_tensors)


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
    return _SignedCode.apply(logits, is_sharp(temperature))
