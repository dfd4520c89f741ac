"""Exact softmax attention that also gives the log of its normaliser, so that reads can be gated and merged.

Shapes: B batch, G heads, C queries, M keys, D head width. Keys, values and a bias may have one head for all.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import dropout, scaled_dot_product_attention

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


def plain_attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, softmax: Softmax) -> Read:
    """`attend` written out: its oracle, and its form wherever there is no fused kernel."""
    scores = scores_of(query, key, softmax)
    if bias is not None:
        scores = scores + bias
    weights = dropout(scores.softmax(dim=-1), softmax.dropout, softmax.dropout > 0).to(value.dtype)
    return weights @ value, scores.logsumexp(dim=-1, keepdim=True)


def fold_total_gradient(output: Tensor, grad: Tensor, grad_total: Tensor) -> tuple[Tensor, Tensor]:
    """The output and its gradient that make a fused backward kernel account for the logsumexp's gradient too.

    Such a kernel reads the output only to subtract grad · output from each weight's gradient, which is just where the
    logsumexp's gradient must be added. So the output is moved along `grad`, which is kept away from zero.
    """
    is_zero = grad.abs().amax(dim=-1, keepdim=True) == 0
    grad = grad + is_zero * grad_total * 1e-10
    size = grad.abs().amax(dim=-1, keepdim=True).clamp_min(1e-37)
    direction = grad / size
    squared_length = direction.square().sum(dim=-1, keepdim=True).clamp_min(1)
    return output - grad_total / size * direction / squared_length, grad


class _Fused(torch.autograd.Function):
    """The kernel behind SDPA on a CPU, which computes the logsumexp but takes no gradient for it."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, causal: bool
    ) -> Read:
        output, log_total = _fused(query, key, value, bias, scale, causal)
        ctx.save_for_backward(query, key, value, bias, output, log_total)
        ctx.scale = scale
        ctx.causal = causal
        return output, log_total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_total: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, bias, output, log_total = ctx.saved_tensors
        output, grad = fold_total_gradient(output, grad, grad_total)
        tensors = (x.to(log_total.dtype) for x in (grad, query, key, value, output, log_total[..., 0]))
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        return *kernel(*tensors, 0.0, ctx.causal, attn_mask=bias, scale=ctx.scale), None, None, None


def _fused(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, causal: bool) -> Read:
    kernel = torch._scaled_dot_product_flash_attention_for_cpu
    output, log_total = kernel(query, key, value, 0.0, causal, attn_mask=bias, scale=scale)
    return output, log_total.unsqueeze(-1)


def fuses_on_cpu(query: Tensor, softmax: Softmax) -> bool:
    """Whether `fused_attend` can serve these queries."""
    if softmax.softcap is not None or softmax.dropout:
        return False
    if torch.compiler.is_compiling():
        return query.is_cpu and not torch.is_grad_enabled() and not torch.compiler.is_exporting()
    return is_free_to_read(query)


def fused_attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, softmax: Softmax, causal: bool = False
) -> Read:
    """`attend` in the CPU's kernel. If `causal`, query i sees only the keys up to i."""
    if key.shape[1] != query.shape[1]:
        key = key.expand(-1, query.shape[1], -1, -1)
        value = value.expand(-1, query.shape[1], -1, -1)
    run = _Fused.apply if torch.is_grad_enabled() else _fused
    return run(query, key, value, bias, softmax.scaling, causal)


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, softmax: Softmax) -> Read:
    """Queries [B, G, C, D] on keys and values [B, G, M, D], with a bias [B, G, C, M] in `state_dtype` on the scores."""
    if fuses_on_cpu(query, softmax) and not bias.requires_grad:
        return fused_attend(query, key, value, bias, softmax)
    return plain_attend(query, key, value, bias, softmax)


def attend_one(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Each head's one query on all the keys [B, H, M, D]. A group is one run of queries, so its keys are read once."""
    grouped = query.reshape(key.shape[0], key.shape[1], -1, key.shape[3])
    return scaled_dot_product_attention(grouped, key, value, scale=scale).reshape(query.shape)


def by_distance(table: Tensor, distance: Tensor) -> Tensor:
    """The bias [G, ...] of keys that far after their queries, from a table [G, 2·R + 1] of the distances −R to R."""
    radius = table.shape[1] // 2
    return table[:, distance.clamp(-radius, radius) + radius]


def merge(first: Read, second: Read) -> Read:
    """One softmax over the keys of two reads."""
    share = (second[1] - first[1]).sigmoid().to(first[0].dtype)
    return torch.lerp(first[0], second[0], share), torch.logaddexp(first[1], second[1])
