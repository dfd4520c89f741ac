"""An encoder's exact attention: the tokens less than W apart, and the first S.

Shapes: B batch, Hq query heads, H key/value heads, T tokens, D head width, N blocks of C queries that may see M keys.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .attend import Read, Softmax, attend
from .layout import take

BLOCK = 32


def two_sided_blocks(live: Tensor, window: int, sinks: int) -> tuple[Tensor, Tensor]:
    """Each block's keys [B, N, M] and which of them a query sees [B, N, C, M], for live tokens [B, T] at the front."""
    batch, length = live.shape
    size, window, sinks = min(BLOCK, length), min(window, length), min(sinks, length)
    blocks = -(-length // size)
    query = torch.arange(blocks * size, device=live.device).view(blocks, size, 1)
    sink = torch.arange(sinks, device=live.device).expand(blocks, 1, sinks)
    nearby = query[:, :1] + torch.arange(1 - window, window + size - 1, device=live.device)
    count = live.sum(dim=1).view(batch, 1, 1, 1)
    sees_sink = ((query - sink).abs() >= window) & (sink < count)
    sees_nearby = ((query - nearby).abs() < window) & (nearby >= 0) & ((nearby < count) | (nearby == query))
    keys = torch.cat([sink, nearby], dim=2).squeeze(1).clamp(0, length - 1).expand(batch, -1, -1)
    return keys, torch.cat([sees_sink, sees_nearby], dim=3)


def window_attention(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, visible: Tensor, softmax: Softmax
) -> Read:
    """Query [B, Hq, T, D] on key and value [B, H, T, D], under `two_sided_blocks`."""
    (batch, heads, length, _), size = key.shape, visible.shape[2]
    blocks = pad(query, (0, 0, 0, -length % size)).unflatten(2, (-1, size)).unflatten(1, (heads, -1)).transpose(2, 3)
    visible = visible.unsqueeze(1).expand(-1, heads, -1, -1, -1)
    read = attend(*(x.flatten(0, 2) for x in (blocks, take(key, keys), take(value, keys), visible)), softmax)  # type: ignore[call-arg,arg-type]
    output, log_total = (x.unflatten(0, (batch, heads, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2) for x in read)
    return output[:, :, :length], log_total[:, :, :length]
