"""An encoder's two reads: exact attention to the tokens less than W away and the first S, and a sum over the others.

Both go by blocks of queries. In a graph, indices cut the blocks, since a slice would put a condition on the length.

Shapes: B batch, Hq query heads, H key/value heads, T tokens, D head width, N blocks of C queries that may see M keys.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .attend import Read, Softmax, attend, by_distance, hiding
from .layout import is_free_to_read
from .precision import no_autocast, state_dtype

BLOCK, WIDEST_BLOCK = 32, 256
FEW_BLOCKS = 64  # up to here, one matmul sums the blocks faster than two running sums do
SPAN_KEYS = 2**19  # numbers gathered at once on a CPU, where fresh memory costs more than the copy


class Band(NamedTuple):
    """Each block's queries and keys, as places among the batch's B·T tokens. Every head and layer shares it."""

    queries: Tensor  # [B·N, C]
    keys: Tensor  # [B·N, M]
    hidden: Tensor  # [B·N, 1, C, M]: the bias that hides the keys which a query does not see


def _blocks(length: int, size: int, device: torch.device) -> Tensor:
    """The tokens of each block, [N, C], which may run past the end."""
    # A tracer would assume for good that there is one block, or that there are several. A spare makes it several.
    count = (length + (2 if torch.compiler.is_compiling() else 1) * size - 1) // size
    return torch.arange(count, device=device).unsqueeze(1) * size + torch.arange(size, device=device)


def two_sided_band(live: Tensor, window: int, sinks: int, like: Tensor) -> Band:
    """The band of live tokens [B, T] that are at the front of their rows, for queries `like` these."""
    (batch, length), device = live.shape, live.device
    size = min(max(window // 2, BLOCK), WIDEST_BLOCK)  # a larger block reads more keys in vain, and copies fewer
    width = 2 * window + size - 2
    width += -(sinks + width) % 8  # kernels are fastest on whole vectors of keys
    if not torch.compiler.is_compiling():
        width, sinks = min(width, length), min(sinks, length)
    query = _blocks(length, size, device).unsqueeze(2)
    sink = torch.arange(sinks, device=device).expand(query.shape[0], 1, sinks)
    nearby = (query[:, :1] + 1 - window).clamp_max(length - width).clamp_min(0) + torch.arange(width, device=device)
    keys = torch.cat([sink, nearby], dim=2)
    exact = torch.cat([(query - sink).abs() >= window, (query - nearby).abs() < window], dim=2)
    # Padding sees itself, so that no softmax is empty.
    visible = exact & ((keys < live.sum(dim=1).view(-1, 1, 1, 1)) | (keys == query))
    first = torch.arange(batch, device=device).view(-1, 1, 1) * length
    places = ((first + x.flatten(1).clamp(0, length - 1)).flatten(0, 1) for x in (query, keys))
    return Band(*places, hiding(visible.flatten(0, 1).unsqueeze(1), like))  # type: ignore[call-arg,arg-type]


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
    query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    if torch.compiler.is_compiling() or band.queries.numel() > batch * length:
        query = query.index_select(0, band.queries.flatten())
    blocks = query.contiguous().unflatten(0, band.queries.shape).transpose(1, 2), *band

    def read(q: Tensor, queries: Tensor, keys: Tensor, added: Tensor) -> list[Tensor]:
        k, v = (x.index_select(0, keys.flatten()).unflatten(0, keys.shape).transpose(1, 2) for x in (key, value))
        if bias is not None:
            table, position = bias[0], bias[1].flatten()
            added = added + by_distance(table, position[keys][:, None] - position[queries][:, :, None]).transpose(0, 1)
        return [x.transpose(1, 2) for x in attend(q, k, v, added, softmax)]

    span = max(SPAN_KEYS // (band.keys.shape[1] * heads * width), 2)
    if is_free_to_read(query) and not torch.is_grad_enabled() and len(band.keys) > span:
        reads = [torch.cat(x) for x in zip(*map(read, *(x.split(span) for x in blocks)), strict=True)]
    else:
        reads = read(*blocks)
    output, log_total = (_first(x.reshape(batch, -1, *x.shape[2:]).transpose(1, 2), length) for x in reads)
    return output, log_total


def _first(x: Tensor, length: int) -> Tensor:
    """x [B, H, N·C, ·] less what ran past the end."""
    return x[:, :, torch.arange(length, device=x.device)] if torch.compiler.is_compiling() else x[:, :, :length]


def sum_beyond(query: Tensor, key: Tensor, value: Tensor, window: int) -> Tensor:
    """For each query i, the sum of (query_i · key_j) value_j over |i − j| ≥ `window`, as [B, Hq, T, ·].

    A block of keys that the window's edge cuts is read through a triangle, and the blocks past it as a sum of memories.
    Subtracting the window from a sum over all tokens would lose a faint read in rounding.
    """
    length, groups = key.shape[2], query.shape[1] // key.shape[1]
    if groups > 1:
        key, value = (x.repeat_interleave(groups, dim=1) for x in (key, value))
    with no_autocast(query):
        if not window:
            return query @ (key.mT @ value)
        queries, keys, values = map(_cut, (query, key, value))
        clear = (window + 2 * BLOCK - 2) // BLOCK  # blocks this far apart have no two tokens within a window
        total = queries @ _sums_apart((keys.mT @ values).to(state_dtype(key)), clear).to(key.dtype)
        for apart in range(window // BLOCK, clear):
            later = key.new_ones(BLOCK, BLOCK).triu(window - apart * BLOCK)
            for offset, seen in ((apart, later), (-apart, later.T.contiguous())):
                own, other_keys, other_values = _paired(keys, values, offset)
                scores = torch.bmm(queries[own].flatten(0, 1), other_keys.mT).mul_(seen)
                total[own].flatten(0, 1).baddbmm_(scores, other_values)
    return _first(total.transpose(0, 1).reshape(*key.shape[:2], -1, value.shape[3]), length)


def _cut(x: Tensor) -> Tensor:
    """x [B, H, T, ·] as blocks [N, B·H, C, ·] that end in zeros. With N first, a run of blocks needs no copy."""
    length, x = x.shape[2], x.flatten(0, 1)
    if torch.compiler.is_compiling():
        tokens = _blocks(length, BLOCK, x.device)
        x = x[:, tokens.clamp_max(length - 1)] * (tokens < length).unsqueeze(2)
    else:
        x = (pad(x, (0, 0, 0, -length % BLOCK)) if length % BLOCK else x).unflatten(1, (-1, BLOCK))
    return x.transpose(0, 1).contiguous()


def _paired(keys: Tensor, values: Tensor, offset: int) -> tuple[slice, Tensor, Tensor]:
    """Which of the N blocks have one `offset` after them, and the keys and values of those, [n·B·H, C, ·]."""
    count = keys.shape[0]
    if torch.compiler.is_compiling():  # all of them, with keys of zero past the ends
        block = torch.arange(count, device=keys.device) + offset
        other = block.clamp(0, count - 1)
        return (
            slice(None),
            (keys[other] * (other == block).view(-1, 1, 1, 1)).flatten(0, 1),
            values[other].flatten(0, 1),
        )
    own, later = (slice(max(shift, 0), max(count + shift, 0)) for shift in (-offset, offset))
    return own, keys[later].flatten(0, 1), values[later].flatten(0, 1)


def _sums_apart(x: Tensor, least: int) -> Tensor:
    """For each block of x [N, ·, ·, ·], the sum of those that are at least `least` blocks away."""
    block = torch.arange(x.shape[0], device=x.device)
    if not torch.compiler.is_compiling() and len(block) <= FEW_BLOCKS:
        return (((block - block.unsqueeze(1)).abs() >= least).to(x.dtype) @ x.flatten(1)).view_as(x)
    # Each running sum starts with a zero, for the blocks that have none so far away.
    before, after = (pad(side, (0, 0, 0, 0, 0, 0, 1, 0)).cumsum_(dim=0) for side in (x, x.flip(0)))
    ahead, behind = ((n - least).clamp_min(0) for n in (block + 1, x.shape[0] - block))
    return before.index_select(0, ahead).add_(after.index_select(0, behind))
