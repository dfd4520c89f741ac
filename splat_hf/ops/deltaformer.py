"""DeltaFormer attention: causal softmax attention whose values U solve (I + diag(β) P) U = V.

Row i of P is the softmax over the tokens before i.
The two stages share their scores. With R = P U, which the solve yields anyway, and s_i the share that token i gives
itself in the second softmax, the output is (1 - s_i) R_i + s_i U_i.

Shapes: B batch, H heads, T new tokens, S keys (the cached ones, then the new ones), D head width, C tokens a chunk.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .position import document_starts, live_tokens
from .precision import cast, matmul_dtype, no_autocast, state_dtype

LARGEST_CHUNK = 4096  # memory is the chunk size times the length
_NOTHING = -1e30  # the log-sum-exp of a row with no key before it


def _scores(query: Tensor, key: Tensor, documents: Tensor | None, start: int, end: int) -> Tensor:
    """[B, H, C, end]: the tokens in slots start..end against the keys that come strictly before them."""
    scores = cast(query @ key[:, :, :end].mT, state_dtype(query))
    scores[..., start:].add_(scores.new_full((end - start, end - start), -math.inf).triu())
    if documents is not None:
        scores.masked_fill_(documents[:, None, start:end, None] != documents[:, None, None, :end], -math.inf)
    return scores


def _exp_(x: Tensor) -> Tensor:
    """exp in place, through exp2, which is twice as fast on a CPU."""
    return x.mul_(1 / math.log(2)).exp2_()


def _substitute(system: Tensor, target: Tensor, upper: bool) -> Tensor:
    """Solve (I + system) X = target for a strictly triangular system, transposed because LAPACK is column-major."""
    return torch.linalg.solve_triangular(system.mT, target.mT, upper=not upper, left=False, unitriangular=True).mT


class _Solve(torch.autograd.Function):
    """Forward substitution by chunks. Backward makes each chunk's probabilities again from the log-sum-exp."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, beta: Tensor, documents: Tensor | None, size: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        cached, dtype = key.shape[2] - query.shape[2], query.dtype
        solved = value.clone(memory_format=torch.contiguous_format)
        reads, normalisers = [], []
        for start in range(cached, key.shape[2], size):
            end = min(start + size, key.shape[2])
            rows = slice(start - cached, end - cached)
            scores = _scores(query[:, :, rows], key, documents, start, end)
            top = scores.amax(dim=-1, keepdim=True).clamp_min(_NOTHING)
            total = _exp_(scores.sub_(top)).sum(dim=-1, keepdim=True).clamp_min(1)
            near = scores[..., start:] / total
            far = (cast(scores[..., :start], dtype) @ solved[:, :, :start]) / total
            chunk = value[:, :, start:end] - beta[:, :, rows] * far
            if end - start > 1:
                chunk = _substitute(beta[:, :, rows] * near, chunk, upper=False)
            solved[:, :, start:end] = chunk
            reads.append(far + near @ chunk)
            normalisers.append(top + total.log())
        read, normaliser = torch.cat(reads, dim=2), torch.cat(normalisers, dim=2)
        ctx.save_for_backward(query, key, solved, beta, documents, read, normaliser)
        ctx.size = size
        return solved, read, normaliser

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(
        ctx: Any, grad_solved: Tensor, grad_read: Tensor, grad_normaliser: Tensor
    ) -> tuple[Tensor | None, ...]:
        query, key, solved, beta, documents, read, normaliser = ctx.saved_tensors
        cached, dtype = key.shape[2] - query.shape[2], query.dtype
        grad_value = grad_solved.to(read.dtype, copy=True, memory_format=torch.contiguous_format)
        grad_read = grad_read.contiguous()
        grad_key = torch.zeros_like(key, dtype=read.dtype)
        grad_queries = []
        with no_autocast(query):
            for start in reversed(range(cached, key.shape[2], ctx.size)):
                end = min(start + ctx.size, key.shape[2])
                rows = slice(start - cached, end - cached)
                weights = _exp_(_scores(query[:, :, rows], key, documents, start, end).sub_(normaliser[:, :, rows]))
                near = weights[..., start:]
                # The adjoint λ solves (I + diag(β) P)ᵀ λ = dU + Pᵀ dR. It is the gradient of V.
                target = grad_value[:, :, start:end] + near.mT @ grad_read[:, :, rows]
                adjoint = _substitute((beta[:, :, rows] * near).mT, target, upper=True)
                grad_value[:, :, start:end] = adjoint
                total = grad_read[:, :, rows] - beta[:, :, rows] * adjoint
                grad_value[:, :, :start].add_(cast(weights[..., :start], dtype).mT @ cast(total, dtype))
                centre = (total * read[:, :, rows]).sum(dim=-1, keepdim=True) - grad_normaliser[:, :, rows]
                grad_weights = cast(cast(total, dtype) @ solved[:, :, :end].mT, weights.dtype)
                grad_scores = cast(weights.mul_(grad_weights.sub_(centre)), dtype)
                grad_queries.append(grad_scores @ key[:, :, :end])
                grad_key[:, :, :end].add_(grad_scores.mT @ query[:, :, rows])
        grad_beta = -(grad_value[:, :, cached:] * read).sum(dim=-1, keepdim=True)
        return torch.cat(grad_queries[::-1], dim=2), grad_key, grad_value, grad_beta, None, None


def deltaformer_solve(
    query: Tensor, key: Tensor, value: Tensor, beta: Tensor, documents: Tensor | None = None, chunk_size: int = 64
) -> tuple[Tensor, Tensor]:
    """DeltaFormer attention that continues a cache.

    Args:
        query: [B, H, T, D].
        key: [B, H, S, D].
        value: [B, H, S, ·]: U for the cached tokens, then V for the new ones. Padded tokens must be finite.
        beta: [B, H, T].
        documents: integers [B, S]. A token sees only tokens with its own number.
        chunk_size: tokens solved together.

    Returns:
        The output and U of the new tokens, both [B, H, T, ·] in `value`'s dtype.
    """
    dtype, wide = matmul_dtype(value), state_dtype(value)
    cached = key.shape[2] - query.shape[2]
    with no_autocast(query):
        query, key = cast(query, dtype).contiguous() * query.shape[-1] ** -0.5, cast(key, dtype).contiguous()
        solved, read, normaliser = _Solve.apply(
            query, key, cast(value, dtype), cast(beta, wide).unsqueeze(-1), documents, chunk_size
        )
        solved = solved[:, :, cached:]
        own_score = (query * key[:, :, cached:]).sum(dim=-1, keepdim=True, dtype=wide)
        output = torch.lerp(read, cast(solved, wide), torch.sigmoid(own_score - normaliser))
    return cast(output, value.dtype), cast(solved, value.dtype)


def deltaformer_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    *,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    chunk_size: int = 64,
) -> Tensor:
    """Causal attention over values from which each token has erased what earlier tokens already predict.

    Args:
        q, k, v: [batch, length, heads, head_dim].
        beta: [batch, length, heads], how much each token erases. Defaults to ones.
        attention_mask: [batch, length], 1 for a live token. The output is zero at the others.
        position_ids: [batch, length]. A packed document starts wherever they do not follow on. Nothing is rotated.
        chunk_size: tokens solved together. It changes speed and memory, not the result.

    >>> deltaformer_attention(*torch.randn(3, 1, 10, 2, 8)).shape
    torch.Size([1, 10, 2, 8])
    """
    if q.ndim != 4 or k.shape != q.shape or v.shape[:-1] != q.shape[:-1] or q.shape[1] == 0:
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        raise ValueError(f"q, k and v must share a non-empty [batch, length, heads, head_dim], but are {shapes}.")
    beta = q.new_ones(q.shape[:3]) if beta is None else beta
    if beta.shape != q.shape[:3]:
        raise ValueError(f"beta must be [batch, length, heads] = {tuple(q.shape[:3])}, but is {tuple(beta.shape)}.")
    if not 1 <= chunk_size <= LARGEST_CHUNK:
        raise ValueError(f"chunk_size={chunk_size} is not allowed. Use a whole number from 1 to {LARGEST_CHUNK:,}.")
    live = live_tokens(attention_mask, q)
    starts = document_starts(position_ids, live, q)
    documents = None if starts is None else starts.cumsum(dim=1)
    if live is not None:
        q, k, v = (torch.where(live[:, :, None, None], x, 0) for x in (q, k, v))
        beta = torch.where(live[:, :, None], beta, 0)
        documents = torch.where(live, 0 if documents is None else documents, -1)
    q, k, v, beta = (x.transpose(1, 2) for x in (q, k, v, beta))
    return deltaformer_solve(q, k, v, beta, documents, chunk_size)[0].transpose(1, 2)
