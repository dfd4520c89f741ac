"""The scan, one token at a time, with autograd's own gradients."""

import torch
from torch import Tensor


def decayed(state: Tensor, log_decay: Tensor | None, starts: Tensor | None, token: int) -> Tensor:
    if log_decay is not None:
        state = state * log_decay[:, :, token, None, None].exp()
    if starts is not None:
        state = state * ~starts[:, token, None, None, None]
    return state


def naive_causal_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    log_decay: Tensor | None = None,
    starts: Tensor | None = None,
    state: Tensor | None = None,
    chunk_size: int = 64,
) -> tuple[Tensor, Tensor, Tensor]:
    """Oracle of `causal_scan`."""
    value = torch.cat([value, torch.ones_like(value[..., :1])], dim=-1)
    if state is None:
        state = value.new_zeros(*key.shape[:2], key.shape[-1], value.shape[-1])
    reads = []
    for token in range(key.shape[2]):
        state = decayed(state, log_decay, starts, token) + key[:, :, token, :, None] * value[:, :, token, None, :]
        shared = state.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
        reads.append(torch.einsum("bhf,bhfv->bhv", query[:, :, token], shared))
    read = torch.stack(reads, dim=2)
    return read[..., :-1], read[..., -1], state
