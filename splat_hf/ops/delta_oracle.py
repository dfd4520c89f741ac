"""The delta write, one token at a time, with autograd's own gradients."""

import torch
from torch import Tensor

from .scan_oracle import decayed


def naive_delta_scan(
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
    """Oracle of `delta_scan`."""
    if state is None:
        state = value.new_zeros(*key.shape[:2], key.shape[-1], value.shape[-1])
    reads = []
    for token in range(key.shape[2]):
        state = decayed(state, log_decay, starts, token)
        held = torch.einsum("bhf,bhfv->bhv", key[:, :, token], state)
        write = beta[:, :, token, None] * (value[:, :, token] - held)
        state = state + key[:, :, token, :, None] * write[:, :, None, :]
        reads.append(torch.einsum("bhf,bhfv->bhv", query[:, :, token], state))
    return torch.stack(reads, dim=2), state
