"""Exact softmax attention that also gives the log of its normaliser, so that reads can be gated and merged.

Shapes: B batch, G query heads that share keys, C queries, M keys, D head width.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import dropout

from .layout import is_free_to_read
from .precision import no_autocast, state_dtype

UNSEEN = -1e30  # finite, so that a query that sees nothing gets a negligible normaliser and no NaN

Read = tuple[Tensor, Tensor]  # the output [B, G, C, D] and the logsumexp of the scores [B, G, C, 1]


class Softmax(NamedTuple):
    """How the host turns dot products into attention weights."""

    scaling: float
    softcap: float | None = None
    dropout: float = 0.0


def scores_of(query: Tensor, key: Tensor, softmax: Softmax) -> Tensor:
    """In fp32 or better: some hosts' products exceed fp16, and lose all their meaning in bf16."""
    with no_autocast(query):
        scores = (query.to(state_dtype(query)) * softmax.scaling) @ key.to(state_dtype(query)).mT
    return scores if softmax.softcap is None else torch.tanh(scores / softmax.softcap) * softmax.softcap


def plain_attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, softmax: Softmax) -> Read:
    """`attend` written out: its oracle, and its form wherever there is no fused kernel."""
    scores = scores_of(query.flatten(1, 2), key, softmax).unflatten(1, query.shape[1:3])
    scores = torch.where(visible.unsqueeze(1), scores, UNSEEN)
    weights = dropout(scores.softmax(dim=-1), softmax.dropout).to(value.dtype)
    return (weights.flatten(1, 2) @ value).view_as(query), scores.logsumexp(dim=-1, keepdim=True)


class _Fused(torch.autograd.Function):
    """The kernel behind SDPA on a CPU, which computes the logsumexp but takes no gradient for it."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scale: float) -> Read:
        output, log_total = _fused(query, key, value, visible, scale)
        ctx.save_for_backward(query, key, value, visible, output, log_total)
        ctx.scale = scale
        return output, log_total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_total: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, visible, output, log_total = ctx.saved_tensors
        # The kernel reads the output only to subtract grad · output from each weight's gradient, which is just where
        # the logsumexp's gradient must be added. So the output is shifted along `grad`, kept away from zero.
        size = grad.to(log_total.dtype).abs().amax(dim=-1, keepdim=True)
        wide = grad + (size == 0) * grad_total * 1e-10
        size = wide.abs().amax(dim=-1, keepdim=True).clamp_min(1e-37)
        shifted = output - grad_total / size * (wide / size) / (wide / size).square().sum(-1, True).clamp_min(1)
        tensors = (x.to(log_total.dtype) for x in (wide, query, key, value, shifted, log_total[..., 0]))
        grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *tensors, 0.0, False, attn_mask=_bias(visible, query), scale=ctx.scale
        )
        return *grads, None, None


def _bias(visible: Tensor, query: Tensor) -> Tensor:
    return (~visible).view(torch.uint8).to(state_dtype(query)).mul_(UNSEEN).unsqueeze(1)


def _fused(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scale: float) -> Read:
    output, log_total = torch._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, attn_mask=_bias(visible, query), scale=scale
    )
    return output, log_total.unsqueeze(-1)


def attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, softmax: Softmax) -> Read:
    """Queries [B, G, C, D] on keys and values [B, M, D], of which each sees those in `visible` [B, C, M]."""
    if not is_free_to_read(query) or softmax.softcap is not None or softmax.dropout:
        return plain_attend(query, key, value, visible, softmax)
    key, value = (x.unsqueeze(1).expand(-1, query.shape[1], -1, -1) for x in (key, value))
    return (_Fused.apply if torch.is_grad_enabled() else _fused)(query, key, value, visible, softmax.scaling)


def merge(first: Read, second: Read) -> Read:
    """One softmax over the keys of two reads."""
    share = (second[1] - first[1]).sigmoid().to(first[0].dtype)
    return torch.lerp(first[0], second[0], share), torch.logaddexp(first[1], second[1])
