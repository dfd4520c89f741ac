"""The single token that continues a scan, in place where it can. Shapes are those of `scan`."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from .precision import no_autocast
from .scan import first_state
from .triton import fused_step, use_triton

# The fewest numbers that PyTorch gives a CPU thread in an elementwise operation.
THREAD_SHARE = 2**15


def may_overwrite(state: Tensor) -> bool:
    """Whether a step can update this state in place."""
    if torch.is_grad_enabled() or state.requires_grad:
        return False
    return torch.compiler.is_compiling() or torch.is_inference_mode_enabled() or not state.is_inference()


def step_decay(state: Tensor, log_decay: Tensor | None, starts: Tensor | None, in_place: bool) -> Tensor:
    """The state [B, H, F, ·] after one token's decay [B, H, 1] and document start [B, 1]."""
    factor = None if log_decay is None else log_decay.to(state.dtype).exp()
    if starts is not None:
        kept = ~starts.unsqueeze(1)
        factor = kept.to(state.dtype) if factor is None else factor * kept
    if factor is None:
        return state
    return state.mul_(factor.unsqueeze(-1)) if in_place else state * factor.unsqueeze(-1)


def step_read(code: Tensor, state: Tensor) -> Tensor:
    """code [B, H, G, F] @ state [B, H, F, V].

    CPU threads each write a run of a large state's rows. Here each reads its own run again: one product would pull all
    the rows into one core's cache, which takes several times as long.
    """
    if torch.compiler.is_compiling() or not state.is_cpu or not state.numel():
        return code @ state
    batch, heads, width, columns = state.shape
    runs = math.gcd(width, max(min(torch.get_num_threads() // (batch * heads), width * columns // THREAD_SHARE), 1))
    if runs == 1:
        return code @ state
    rows = code.reshape(batch * heads, -1, runs, width // runs).transpose(1, 2).flatten(0, 1)
    return torch.bmm(rows, state.reshape(len(rows), -1, columns)).view(batch, heads, runs, -1, columns).sum(dim=2)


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
    batch, heads, width, columns = state.shape
    in_place = may_overwrite(state)
    if in_place and use_triton(state):
        return fused_step(query, key, value, log_decay, starts, state)
    state = step_decay(state, log_decay, starts, in_place)
    write = key.to(state.dtype).mT, pad(value.to(state.dtype), (0, 1), value=1.0)
    state = state.addcmul_(*write) if in_place else state.addcmul(*write)
    with no_autocast(state):
        read = step_read(query.to(state.dtype).reshape(batch, heads, query.shape[1] // heads, width), state)
    read = read.view(*query.shape[:3], columns)
    return read[..., :-1], read[..., -1], state
