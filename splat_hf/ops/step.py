"""The single token that continues a scan, in place where it can. Shapes are those of `scan`."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from .precision import cast, no_autocast
from .scan import first_state
from .triton import fused_step, use_triton

# The fewest numbers that PyTorch gives a CPU thread in an elementwise operation.
THREAD_SHARE = 2**15


def may_overwrite(state: Tensor) -> bool:
    """Whether a step can update this state in place."""
    if torch.is_grad_enabled() or state.requires_grad:
        return False
    return torch.compiler.is_compiling() or torch.is_inference_mode_enabled() or not state.is_inference()


def step_positions_(bounds: Tensor, position_ids: Tensor | None, live: Tensor | None) -> Tensor | None:
    """Move the `next_positions` [B, 1, 2] past one token, in place. Returns that token's `document_starts`."""
    starts = None
    if position_ids is not None:
        starts, given = position_ids.clamp(*bounds.unbind(-1)) != position_ids, position_ids.unsqueeze(-1)
        if live is not None:
            starts, given = starts & live, torch.where(live.unsqueeze(-1), given, bounds)
        bounds.copy_(given)
    bounds.add_(1 if live is None else pad(live.unsqueeze(-1), (0, 1), value=True))
    return starts


def step_decay(state: Tensor, log_decay: Tensor | None, starts: Tensor | None, in_place: bool) -> Tensor:
    """The state [B, H, F, ·] after one token's decay [B, H, 1] and document start [B, 1]."""
    factor = None if log_decay is None else cast(log_decay, state.dtype).exp()
    if starts is not None:
        kept = ~starts.unsqueeze(1)
        factor = kept.to(state.dtype) if factor is None else factor * kept
    if factor is None:
        return state
    return state.mul_(factor.unsqueeze(-1)) if in_place else state * factor.unsqueeze(-1)


def step_read(code: Tensor, state: Tensor) -> Tensor:
    """code [B, H·G, 1, F] @ state [B, H, F, V], as [B, H·G, 1, V].

    CPU threads each write a run of a large state's rows. Here each reads its own run again: one product would pull all
    the rows into one core's cache, which takes several times as long.
    """
    batch, heads, width, columns = state.shape
    if code.shape[1] != heads:
        return (code.reshape(batch, heads, code.shape[1] // heads, width) @ state).view(*code.shape[:3], columns)
    if torch.compiler.is_compiling() or not (state.is_cpu and batch):
        return code @ state
    runs = math.gcd(width, max(min(torch.get_num_threads() // (batch * heads), width * columns // THREAD_SHARE), 1))
    if runs == 1:
        return code @ state
    reads = torch.bmm(code.reshape(-1, 1, width // runs), state.reshape(-1, width // runs, columns))
    return reads.view(batch, heads, runs, columns).sum(dim=2, keepdim=True)


def scan_step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    log_decay: Tensor | None = None,
    starts: Tensor | None = None,
    state: Tensor | None = None,
    chunk_size: int = 64,
) -> tuple[Tensor, Tensor, Tensor]:
    """`causal_scan` for T = 1. With gradients off it updates `state` in place. One token has no chunks to size."""
    state = first_state(key, value, state, mass=True)
    in_place = may_overwrite(state)
    if in_place and use_triton(state):
        return fused_step(query, key, value, log_decay, starts, state)
    state = step_decay(state, log_decay, starts, in_place)
    write = cast(key, state.dtype).mT, torch.constant_pad_nd(cast(value, state.dtype), (0, 1), 1.0)
    state = state.addcmul_(*write) if in_place else state.addcmul(*write)
    with no_autocast(state):
        read = step_read(cast(query, state.dtype), state)
    return read[..., :-1], read[..., -1], state
