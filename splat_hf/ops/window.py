"""Exact softmax attention over a window and sinks, block by block, with the log of its normaliser.

Shapes: B batch, Hq query heads, H key/value heads, G = Hq / H, T tokens, D head width, N blocks of C queries,
each of which may see M keys.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import dropout, pad

from .layout import BLOCK, as_bias, take
from .precision import state_dtype


class Softmax(NamedTuple):
    """How the host turns dot products into attention weights."""

    scaling: float
    softcap: float | None = None
    dropout: float = 0.0


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, softmax: Softmax) -> tuple[Tensor, Tensor]:
    """Queries [..., G·C, D] on keys [..., M, D] under a bias [..., C, M]: the output and logsumexp [..., G·C, 1]."""
    scores = query @ key.mT
    scores = scores.to(state_dtype(scores)).unflatten(-2, (-1, bias.shape[-2]))
    scaling = softmax.scaling
    if softmax.softcap is not None:
        scores, scaling = torch.tanh(scores * (scaling / softmax.softcap)), softmax.softcap
    scores = torch.add(bias.unsqueeze(-3), scores, alpha=scaling).flatten(-3, -2)
    weights = scores.softmax(dim=-1)
    # The largest weight is exp(largest score − logsumexp), which spares a second pass of exponentials.
    log_total = scores.amax(dim=-1, keepdim=True) - weights.amax(dim=-1, keepdim=True).log()
    if softmax.dropout:
        weights = dropout(weights, softmax.dropout)
    return weights.to(value.dtype) @ value, log_total


def window_attention(
    query: Tensor, key: Tensor, value: Tensor, block_keys: Tensor, block_bias: Tensor, softmax: Softmax
) -> tuple[Tensor, Tensor]:
    """Each block of queries [B, Hq, T, D] attends to its own few entries of key and value [B, H, L, D].

    Args:
        block_keys: [B, N, M], the entries.
        block_bias: [B, N, C, M], 0 or -inf. Every query must see at least one entry.

    Returns:
        The output [B, Hq, T, D] and the logsumexp of the scores [B, Hq, T, 1].
    """
    length, heads, size = query.shape[2], key.shape[1], block_bias.shape[2]
    if length % size:
        query = pad(query, (0, 0, 0, -length % size))
    blocks = query.unflatten(2, (-1, size)).unflatten(1, (heads, -1)).transpose(2, 3).flatten(3, 4)
    results = attend(blocks, take(key, block_keys), take(value, block_keys), block_bias.unsqueeze(1), softmax)
    output, log_total = (x.unflatten(3, (-1, size)).transpose(2, 3).flatten(3, 4).flatten(1, 2) for x in results)
    return output[:, :, :length], log_total[:, :, :length]


def two_sided_blocks(live: Tensor, window: int, sinks: int) -> tuple[Tensor, Tensor]:
    """`block_keys` and `block_bias` for an encoder, whose live tokens [B, T] are at the front of each row."""
    batch, length = live.shape
    size, window = min(BLOCK, length), min(window, length)
    blocks = -(-length // size)
    query = torch.arange(blocks * size, device=live.device).view(blocks, size, 1)
    sink = torch.arange(sinks, device=live.device).expand(blocks, 1, sinks)
    nearby = query[:, :1] + torch.arange(1 - window, window + size - 1, device=live.device)
    count = live.sum(dim=1).view(batch, 1, 1, 1)
    sees_sink = ((query - sink).abs() >= window) & (sink < count)
    sees_nearby = ((query - nearby).abs() < window) & (nearby >= 0) & ((nearby < count) | (nearby == query))
    block_keys = torch.cat([sink, nearby], dim=2).squeeze(1).clamp(0, length - 1).expand(batch, -1, -1)
    return block_keys, as_bias(torch.cat([sees_sink, sees_nearby], dim=3))
