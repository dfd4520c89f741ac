"""The delta write: a causal splat memory that erases what a key already holds before it writes.

    u_t = beta_t · (value_t - α_t S_{t-1}ᵀ key_t),   S_t = α_t S_{t-1} + key_t ⊗ u_t,   out_t = S_tᵀ query_t

α_t is exp(log_decay_t), or 0 where a document starts. Keys and queries are expected to have unit length.
Shapes: B batch, H heads, T tokens, F code width, V value width, N chunks of C tokens.
"""

import torch
from torch import Tensor

from .precision import cast, matmul_dtype, no_autocast
from .scan import chunk_decay, first_state, merge_starts, span_sizes
from .step import may_overwrite, step_decay, step_read


def _delta_chunks(
    query: Tensor, key: Tensor, value: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Inputs are [B, H, N, C, ·]. A chunk's writes solve (I + β·L) U = β·(V - decayed reads of the entering state),
    where L holds the decayed agreements of each key with the keys before it."""
    dtype = key.dtype
    decay = chunk_decay(log_decay)
    overlaps = (key @ key.mT) * decay.pairs * beta.unsqueeze(-1)
    solver = torch.linalg.solve_triangular(overlaps, torch.diag_embed(beta), upper=False, unitriangular=True)
    scores = (query @ key.mT) * decay.pairs
    per_chunk = (query, key, value, solver.to(dtype), scores.to(dtype), *decay[1:])
    outputs = []
    for queries, keys, values, solve, near, since_start, until_end, whole in zip(
        *(x.unbind(2) for x in per_chunk), strict=True
    ):
        memory = cast(state, dtype)
        writes = solve @ cast(values - since_start * (keys @ memory), dtype)
        outputs.append(since_start * (queries @ memory) + near @ writes)
        state = torch.addcmul(keys.mT @ cast(writes * until_end, dtype), state, whole)
    return torch.cat(outputs, dim=2), state


def delta_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    beta: Tensor,
    *,
    log_decay: Tensor | None = None,
    starts: Tensor | None = None,
    state: Tensor | None = None,
    chunk_size: int = 64,
) -> tuple[Tensor, Tensor]:
    """Read, at every token, the state that includes it.

    Args:
        query, key: [B, H, T, F]. A padded token has a zero key and a zero log-decay.
        value: [B, H, T, V].
        beta: [B, H, T], the strength of each write, from 0 to 1.
        log_decay: [B, H, T], at most 0.
        starts: bool [B, T], true where a document begins.
        state: [B, H, F, V] from an earlier call. It is not modified.
        chunk_size: tokens solved together.

    Returns:
        The reads [B, H, T, V] and the final state, in fp32 (fp64 for fp64 input).
    """
    state = first_state(key, value, state, mass=False)
    dtype, beta = matmul_dtype(value), beta.to(state.dtype)
    merged = merge_starts(log_decay, starts, key)
    inputs = (query.to(dtype), key.to(dtype), value, beta, torch.zeros_like(beta) if merged is None else merged)
    sizes = span_sizes(key.shape[2], max(key.shape[2], 1), chunk_size)
    outputs = []
    with no_autocast(key):
        for size, *span in zip(sizes, *(x.split(sizes, dim=2) for x in inputs), strict=True):
            queries, keys, values, betas, decays = (x.unflatten(2, (-1, min(size, chunk_size))) for x in span)
            output, state = _delta_chunks(queries, keys, values, betas, decays, state)
            outputs.append(output)
    return torch.cat(outputs, dim=2), state


def delta_step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    beta: Tensor,
    *,
    log_decay: Tensor | None = None,
    starts: Tensor | None = None,
    state: Tensor | None = None,
    chunk_size: int = 64,
) -> tuple[Tensor, Tensor]:
    """`delta_scan` for T = 1. With gradients off it updates `state` in place. One token has no chunks to size."""
    state = first_state(key, value, state, mass=False)
    in_place = may_overwrite(state)
    state = step_decay(state, log_decay, starts, in_place)
    key = cast(key, state.dtype)
    with no_autocast(state):
        write = (value - step_read(key, state)) * beta.unsqueeze(-1)
        state = state.addcmul_(key.mT, write) if in_place else state.addcmul(key.mT, write)
        return step_read(cast(query, state.dtype), state), state
