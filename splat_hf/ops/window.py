"""An encoder's two reads: exact attention to the tokens less than W away and the first S, and a sum over the others.

Both go by blocks of queries. Indices cut the blocks, so that an exported graph holds no condition on the length.

Shapes: B batch, Hq query heads, H key/value heads, T tokens, D head width, N blocks of C queries that may see M keys.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .attend import Read, Softmax, attend, hiding
from .layout import is_free_to_read
from .precision import no_autocast, state_dtype

BLOCK = 32
SPAN_KEYS = 2**19  # numbers gathered at once on a CPU, where fresh memory costs more than the copy


class Band(NamedTuple):
    """Each block's queries and keys, as places among the batch's B·T tokens. Every head and layer shares it."""

    queries: Tensor  # [B·N, C]
    keys: Tensor  # [B·N, M]
    visible: Tensor  # bool [B·N, C, M]


def _blocks(length: int, device: torch.device) -> Tensor:
    """The tokens of each block, [N, C], which may run past the end."""
    # A tracer would assume for good that there is one block, or that there are several. A spare makes it several.
    count = (length + (2 if torch.compiler.is_compiling() else 1) * BLOCK - 1) // BLOCK
    return torch.arange(count, device=device).unsqueeze(1) * BLOCK + torch.arange(BLOCK, device=device)


def two_sided_band(live: Tensor, window: int, sinks: int) -> Band:
    """The band of live tokens [B, T] that are at the front of their rows."""
    (batch, length), device = live.shape, live.device
    query = _blocks(length, device).unsqueeze(2)
    sink = torch.arange(sinks, device=device).expand(query.shape[0], 1, sinks)
    nearby = query[:, :1] + torch.arange(1 - window, window + BLOCK - 1, device=device)
    keys = torch.cat([sink, nearby], dim=2)
    exact = torch.cat([(query - sink).abs() >= window, ((query - nearby).abs() < window) & (nearby >= 0)], dim=2)
    # Padding sees itself, so that no softmax is empty.
    visible = exact & ((keys < live.sum(dim=1).view(-1, 1, 1, 1)) | (keys == query))
    first = torch.arange(batch, device=device).view(-1, 1, 1) * length
    places = ((first + x.flatten(1).clamp(0, length - 1)).flatten(0, 1) for x in (query, keys))
    return Band(*places, visible.flatten(0, 1))  # type: ignore[call-arg,arg-type]


def window_attention(
    query: Tensor, key: Tensor, value: Tensor, band: Band, softmax: Softmax, bias: tuple[Tensor, Tensor] | None = None
) -> Read:
    """Query [B, Hq, T, D] on key and value [B, H, T, D].

    `bias` is a table [Hq, 2·R + 1] by key minus query position, clamped to ±R, and the positions [B, T].
    """
    batch, heads, length, width = query.shape
    if key.shape[1] < heads:
        key, value = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (key, value))
    # A host's projections lie token by token, so all the heads of a token are copied as one row.
    tokens = [x.transpose(1, 2).flatten(0, 1) for x in (query, key, value)]

    def read(queries: Tensor, keys: Tensor, visible: Tensor) -> list[Tensor]:
        places = zip(tokens, (queries, keys, keys), strict=True)
        q, k, v = (x.index_select(0, at.flatten()).unflatten(0, at.shape).transpose(1, 2) for x, at in places)
        added = hiding(visible.unsqueeze(1), q)
        if bias is not None:
            table, position, most = bias[0], bias[1].flatten(), bias[0].shape[1] // 2
            distance = (position[keys].unsqueeze(1) - position[queries].unsqueeze(2)).clamp(-most, most) + most
            added = added + table.index_select(1, distance.flatten()).unflatten(1, distance.shape).transpose(0, 1)
        return [x.transpose(1, 2) for x in attend(q, k, v, added, softmax)]

    if is_free_to_read(query) and not torch.is_grad_enabled():
        span = max(SPAN_KEYS // (band.keys.shape[1] * heads * width), 8)
        reads = [torch.cat(x) for x in zip(*map(read, *(x.split(span) for x in band)), strict=True)]
    else:
        reads = read(*band)
    token = torch.arange(length, device=query.device)
    output, log_total = (x.reshape(batch, -1, *x.shape[2:]).index_select(1, token).transpose(1, 2) for x in reads)
    return output, log_total


def sum_beyond(query: Tensor, key: Tensor, value: Tensor, window: int) -> Tensor:
    """For each query i, the sum of (query_i · key_j) value_j over |i − j| ≥ `window`, as [B, Hq, T, ·].

    On each side, the block of keys one window away is read through a triangle, and the blocks past it as a running
    sum. Subtracting the window from a sum over all tokens would lose a faint read in rounding.
    """
    length, groups = key.shape[2], query.shape[1] // key.shape[1]
    if groups > 1:
        key, value = (x.repeat_interleave(groups, dim=1) for x in (key, value))
    with no_autocast(query):
        if not window:
            return query @ (key.mT @ value)
        blocks = _blocks(length, key.device)

        def cut(x: Tensor, tokens: Tensor) -> Tensor:
            return x.index_select(2, tokens.clamp(0, length - 1).flatten()).unflatten(2, tokens.shape)

        def side(sign: int) -> tuple[Tensor, Tensor]:
            tokens = blocks + sign * window
            keys, values = cut(key, tokens).mul_(((tokens >= 0) & (tokens < length)).unsqueeze(2)), cut(value, tokens)
            edge = (queries @ keys.mT).mul_(sign * (blocks[:1] - blocks[:1].T) >= 0) @ values
            sums = keys.mT @ values
            sums = pad(sums if sign < 0 else sums.flip(2), (0, 0, 0, 0, 1, -1)).cumsum(2, dtype=state_dtype(key))
            return edge, sums if sign < 0 else sums.flip(2)

        queries = cut(query, blocks)
        (left, before), (right, after) = side(-1), side(1)
        total = (queries @ (before + after).to(key.dtype)).add_(left).add_(right)
    return total.flatten(2, 3).index_select(2, torch.arange(length, device=key.device))
