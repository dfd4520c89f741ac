"""Exact softmax attention that also gives the log of its normaliser, so that reads can be gated and merged.

Shapes: B batch, G heads, C queries, M keys, D head width. Keys, values and a bias may have one head for all.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, flex_attention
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


def capped(scores: Tensor, softmax: Softmax) -> Tensor:
    return scores if softmax.softcap is None else torch.tanh(scores / softmax.softcap) * softmax.softcap


def scores_of(query: Tensor, key: Tensor, softmax: Softmax) -> Tensor:
    """In fp32 or better: some hosts' products exceed fp16, and lose all their meaning in bf16."""
    with no_autocast(query):
        return capped(query.to(state_dtype(query)) * softmax.scaling @ key.to(state_dtype(query)).mT, softmax)


def hiding(visible: Tensor, query: Tensor) -> Tensor:
    """The bias that hides the keys outside a bool mask."""
    return (~visible).to(state_dtype(query)).mul_(UNSEEN)


def plain_attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, softmax: Softmax) -> Read:
    """`attend` written out: its oracle, and its form wherever there is no fused kernel."""
    scores = scores_of(query, key, softmax) + bias
    weights = dropout(scores.softmax(dim=-1), softmax.dropout, softmax.dropout > 0).to(value.dtype)
    return weights @ value, scores.logsumexp(dim=-1, keepdim=True)


class _Fused(torch.autograd.Function):
    """The kernel behind SDPA on a CPU, which computes the logsumexp but takes no gradient for it."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Read:
        output, log_total = _fused(query, key, value, bias, scale)
        ctx.save_for_backward(query, key, value, bias, output, log_total)
        ctx.scale = scale
        return output, log_total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_total: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, bias, output, log_total = ctx.saved_tensors
        # The kernel reads the output only to subtract grad · output from each weight's gradient, which is just where
        # the logsumexp's gradient must be added. So the output is shifted along `grad`, kept away from zero.
        size = grad.to(log_total.dtype).abs().amax(dim=-1, keepdim=True)
        wide = grad + (size == 0) * grad_total * 1e-10
        size = wide.abs().amax(dim=-1, keepdim=True).clamp_min(1e-37)
        shifted = output - grad_total / size * (wide / size) / (wide / size).square().sum(-1, True).clamp_min(1)
        tensors = (x.to(log_total.dtype) for x in (wide, query, key, value, shifted, log_total[..., 0]))
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        return *kernel(*tensors, 0.0, False, attn_mask=bias, scale=ctx.scale), None, None


def _fused(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Read:
    read = torch._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=bias, scale=scale)
    return read[0], read[1].unsqueeze(-1)


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, softmax: Softmax) -> Read:
    """Queries [B, G, C, D] on keys and values [B, G, M, D], with a bias [B, G, C, M] in `state_dtype` on the scores."""
    inferring = query.is_cpu and not torch.is_grad_enabled() and not torch.compiler.is_exporting()
    fused = inferring if torch.compiler.is_compiling() else is_free_to_read(query)
    if not fused or softmax.softcap is not None or softmax.dropout or bias.requires_grad:
        return plain_attend(query, key, value, bias, softmax)
    key, value = (x if x.shape[1] == query.shape[1] else x.expand(-1, query.shape[1], -1, -1) for x in (key, value))
    return (_Fused.apply if torch.is_grad_enabled() else _fused)(query, key, value, bias, softmax.scaling)


def attend_between(
    query: Tensor, key: Tensor, value: Tensor, sight: Tensor, softmax: Softmax, table: Tensor | None
) -> Read:
    """`attend`, where query t sees a key while since ≤ t < until, in `sight` [B, M, 2]. See `by_distance`."""
    since, until = sight.unbind(2)
    if _flex_serves(query, softmax) and table is None:
        return flex_between(query, key, value, since.contiguous(), until.contiguous(), softmax)
    now = torch.arange(query.shape[2], device=query.device).unsqueeze(1)
    first, end = (x.clamp(0, query.shape[2]).to(state_dtype(query))[:, None, None] for x in (since, until))
    # In place and in floats, which a CPU compares several times faster than it makes a bool.
    bias = (now.to(first) - (first + end - 1) / 2).abs_().ge_((end - first) / 2).mul_(UNSEEN)
    if table is not None:  # only: irregular
        bias = bias + by_distance(table, since.unsqueeze(1) - now).transpose(0, 1)
    return attend(query, key, value, bias, softmax)


def by_distance(table: Tensor, distance: Tensor) -> Tensor:
    """The bias [G, ...] of keys that far after their queries, from a table [G, 2·R + 1] of the distances −R to R."""
    radius = table.shape[1] // 2
    return table[:, distance.clamp(-radius, radius) + radius]


def _flex_serves(query: Tensor, softmax: Softmax) -> bool:
    usual = query.shape[3] in (16, 32, 64, 128, 256) and query.dtype != torch.float64 and not softmax.dropout
    return query.is_cuda and usual and type(query) is Tensor and not torch.compiler.is_exporting()


@functools.cache
def _flex() -> Any:
    return torch.compile(flex_attention, dynamic=True)


def flex_between(query: Tensor, key: Tensor, value: Tensor, since: Tensor, until: Tensor, softmax: Softmax) -> Read:
    """`attend_between` as one CUDA kernel, which builds neither scores nor a mask."""

    def modify(score: Tensor, row: Tensor, head: Tensor, now: Tensor, entry: Tensor) -> Tensor:
        return torch.where((since[row, entry] <= now) & (now < until[row, entry]), capped(score, softmax), UNSEEN)

    run = flex_attention if torch.compiler.is_compiling() else _flex()
    key, value = (x.expand(-1, query.shape[1], -1, -1) for x in (key, value))
    read: Any = run(query, key, value, modify, scale=softmax.scaling, return_aux=AuxRequest(lse=True))
    return read[0], read[1].lse.unsqueeze(-1)


def merge(first: Read, second: Read) -> Read:
    """One softmax over the keys of two reads."""
    share = (second[1] - first[1]).sigmoid().to(first[0].dtype)
    return torch.lerp(first[0], second[0], share), torch.logaddexp(first[1], second[1])
