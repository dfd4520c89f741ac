"""Plain oracles for the fast ops: the same signatures, one token at a time, with autograd's own gradients."""

import torch
from torch import Tensor
from torch.nn.functional import normalize


def naive_oriented_code(x: Tensor, anchors: Tensor, temperature: float | Tensor) -> Tensor:
    """Oracle of `ops_address.oriented_code`."""
    cosines = torch.einsum("bhtd,hkd->bhtk", normalize(x, dim=-1), normalize(anchors, dim=-1))
    logits = cosines / (temperature.reshape(-1, 1, 1) if isinstance(temperature, Tensor) else temperature)
    return torch.cat([logits, -logits], dim=-1).softmax(dim=-1)


def _decayed(state: Tensor, log_decay: Tensor | None, starts: Tensor | None, token: int) -> Tensor:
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
    """Oracle of `ops_scan.causal_scan`."""
    value = torch.cat([value, torch.ones_like(value[..., :1])], dim=-1)
    if state is None:
        state = value.new_zeros(*key.shape[:2], key.shape[-1], value.shape[-1])
    reads = []
    for token in range(key.shape[2]):
        state = _decayed(state, log_decay, starts, token) + key[:, :, token, :, None] * value[:, :, token, None, :]
        shared = state.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
        reads.append(torch.einsum("bhf,bhfv->bhv", query[:, :, token], shared))
    read = torch.stack(reads, dim=2)
    return read[..., :-1], read[..., -1], state


def naive_signed_code(logits: Tensor, temperature: float) -> Tensor:
    """Oracle of `ops_address.signed_code`."""
    return logits.sinh() / logits.cosh().sum(dim=-2, keepdim=True)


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
    """Oracle of `ops_delta.delta_scan`."""
    if state is None:
        state = value.new_zeros(*key.shape[:2], key.shape[-1], value.shape[-1])
    reads = []
    for token in range(key.shape[2]):
        state = _decayed(state, log_decay, starts, token)
        held = torch.einsum("bhf,bhfv->bhv", key[:, :, token], state)
        write = beta[:, :, token, None] * (value[:, :, token] - held)
        state = state + key[:, :, token, :, None] * write[:, :, None, :]
        reads.append(torch.einsum("bhf,bhfv->bhv", query[:, :, token], state))
    return torch.stack(reads, dim=2), state


def naive_deltaformer_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    *,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    chunk_size: int = 64,
) -> Tensor:
    """Oracle of `ops_deltaformer.deltaformer_attention`."""

    def attend(query: Tensor, memory: list[tuple[Tensor, Tensor]]) -> Tensor:
        keys, values = (torch.stack(column) for column in zip(*memory, strict=True))
        weights = ((keys * query).sum(dim=-1, keepdim=True) * query.shape[-1] ** -0.5).softmax(dim=0)
        return (weights * values).sum(dim=0)

    output = torch.zeros_like(v)
    for row in range(q.shape[0]):
        memory: list[tuple[Tensor, Tensor]] = []
        for token in range(q.shape[1]):
            if attention_mask is not None and not attention_mask[row, token]:
                continue
            if position_ids is not None and position_ids[row, token] == 0:
                memory = []
            strength = 1.0 if beta is None else beta[row, token, :, None]
            erased = strength * attend(q[row, token], memory) if memory else 0.0
            memory.append((k[row, token], v[row, token] - erased))
            output[row, token] = attend(q[row, token], memory)
    return output
