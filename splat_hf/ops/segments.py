"""Causal attention over heads of unequal length: the one op in which a converted decoder differs between devices.

Each row holds its key/value heads end to end. A head's part is its *segment*, of which only the start is in use:

    keys, values [R, N, D]      | head 0 ....    | head 1 ...........   | head 2 .. |

A head's C queries belong to the last C keys that it uses, and each sees the keys up to its own.

Shapes: R rows, H key/value heads, G query heads for each, Hq = H·G, C queries, N entries, D head width.
"""

import zlib
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .attend import UNSEEN, Read, Softmax, by_distance, fused_attend, fuses_on_cpu, hiding, plain_attend
from .layout import upload
from .precision import state_dtype
from .segments_cuda import MOST_SEQUENCES, fuses_on_cuda, read_on_cuda

MOST_SCORES = 2**27  # that the plain form holds at once
FULL_TILE = 192  # queries from which the CPU's kernel works on wide tiles
# Ops are registered globally, and a process may hold checkpoints that carry different versions of this code.
NAMESPACE = f"splat_{zlib.crc32(__name__.encode()):08x}"


class Partition(NamedTuple):
    """How entries are cut into segments."""

    sizes: tuple[int, ...]  # of each head's segment
    longest: int  # at least the greatest of those
    starts: Tensor  # [R, H], on the host: each segment's first entry, counted through all the rows
    edges: Tensor  # int32 [R·H + 1], beside the entries: those starts, and the end of the last row


def partition(sizes: Sequence[int], rows: int, host: torch.device, device: torch.device) -> Partition:
    """A trace may hold symbols for the sizes, and `torch.tensor` takes none."""
    ends = torch.stack([torch.full((), size, dtype=torch.long, device=host) for size in sizes]).repeat(rows).cumsum(0)
    edges = pad(ends, (1, 0))
    longest: Any = sizes[0]
    for size in sizes[1:]:
        longest = torch.sym_max(longest, size)
    return Partition(tuple(sizes), longest, edges[:-1].view(rows, len(sizes)), upload(edges.int(), device))


class DistanceBias(NamedTuple):
    """What a host such as T5 adds to a score, for the distance between the key and the query."""

    table: Tensor  # [Hq, ·], as `by_distance` takes it
    key_positions: Tensor  # [R, N]
    query_positions: Tensor  # [R, C]


def read_segments(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    parts: Partition,
    lengths: Tensor,
    softmax: Softmax,
    bias: DistanceBias | None = None,
) -> Read:
    """The output [R, Hq, C, D] and the logsumexp [R, Hq, C, 1] of queries [R, Hq, C, D].

    Args:
        keys, values: entries that are not in use must be finite.
        lengths: int32 [R, H], the entries that each segment uses. Each is at least C.
    """
    if bias is None and fuses_on_cuda(query, softmax) and lengths.numel() <= MOST_SEQUENCES:
        return read_on_cuda(query, keys, values, parts.edges, lengths, parts.longest, softmax.scaling)
    fused = bias is None and fuses_on_cpu(query, softmax)
    if fused and torch.compiler.is_compiling():
        return _read_opaquely(query, keys, values, parts.edges, lengths, softmax.scaling)
    if fused:
        return _read_on_cpu(query, keys, values, parts.sizes, lengths, softmax)
    is_step = not torch.compiler.is_exporting() and query.shape[2] == 1
    if is_step and (torch.compiler.is_compiling() or not query.is_cpu):
        return read_whole_rows(query, keys, values, parts.edges, lengths, softmax, bias)
    return plain_read(query, keys, values, parts.sizes, lengths, softmax, bias)


def read_whole_rows(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    edges: Tensor,
    lengths: Tensor,
    softmax: Softmax,
    bias: DistanceBias | None = None,
) -> Read:
    """A step with no fused kernel: each head's one query meets the whole row, and a mask hides the other heads.

    That wastes products, but its launches do not grow with the heads, and one compiled graph serves every size.
    """
    heads = lengths.shape[1]
    in_segment = torch.arange(keys.shape[1], device=keys.device) - edges[:heads].unsqueeze(1)
    visible = (in_segment >= 0) & (in_segment < lengths.unsqueeze(2))
    added = hiding(visible, query).repeat_interleave(query.shape[1] // heads, dim=1)
    if bias is not None:
        added = added + by_distance(bias.table, bias.key_positions - bias.query_positions).transpose(0, 1)
    output, log_total = plain_attend(query.squeeze(2), keys, values, added, softmax)
    return output.unsqueeze(2), log_total.unsqueeze(2)


def plain_read(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    sizes: Sequence[int],
    lengths: Tensor,
    softmax: Softmax,
    bias: DistanceBias | None = None,
) -> Read:
    """`read_segments` with masks: its oracle, and its form wherever there is no fused kernel."""
    heads = len(sizes)
    sizes = list(sizes)
    biases: list[DistanceBias | None] = [None] * heads
    if bias is not None:
        pairs = zip(bias.table.chunk(heads), bias.key_positions.split(sizes, dim=1), strict=True)
        biases = [DistanceBias(table, positions, bias.query_positions) for table, positions in pairs]
    parts = query.chunk(heads, dim=1), keys.split(sizes, dim=1), values.split(sizes, dim=1), lengths.unbind(1), biases
    reads = [_plain_head(*head, softmax) for head in zip(*parts, strict=True)]  # type: ignore[call-arg]
    return _joined(reads, dim=1)


def _plain_head(
    query: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, bias: DistanceBias | None, softmax: Softmax
) -> Read:
    """Queries [R, G, C, D] on one head's keys and values [R, M, D], of which `lengths` [R] are in use."""
    rows, groups, count, _ = query.shape
    own_keys = lengths.unsqueeze(1) - count + torch.arange(count, device=query.device)
    entries = torch.arange(keys.shape[1], device=query.device)
    parts = [slice(None)]
    if not torch.compiler.is_compiling():
        step = max(MOST_SCORES // (rows * groups * keys.shape[1]), 1)
        parts = [slice(first, first + step) for first in range(0, count, step)]
    reads = []
    for part in parts:
        added = hiding(entries <= own_keys[:, None, part, None], query)
        if bias is not None:
            distances = bias.key_positions.unsqueeze(1) - bias.query_positions[:, part, None]
            added = added + by_distance(bias.table, distances).transpose(0, 1)
        reads.append(plain_attend(query[:, :, part], keys.unsqueeze(1), values.unsqueeze(1), added, softmax))
    return _joined(reads, dim=2)


def _read_on_cpu(
    query: Tensor, keys: Tensor, values: Tensor, sizes: Sequence[int], lengths: Tensor, softmax: Softmax
) -> Read:
    """One call of the CPU's kernel for each head, or one for all while they are alike."""
    heads = len(sizes)
    by_row = lengths.tolist()
    by_head = list(zip(*by_row, strict=True))
    if len(set(sizes)) == 1 and len(set(by_head)) == 1:
        shape = len(keys), heads, sizes[0], -1
        return _read_alike(query, keys.view(shape), values.view(shape), by_head[0], softmax)
    if query.shape[2] == 1 and by_row.count(by_row[0]) == len(by_row):
        return _read_step(query, keys, values, sizes, by_row[0], softmax)
    queries = query.chunk(heads, dim=1)
    segments = (x.unsqueeze(1).split_with_sizes(sizes, dim=2) for x in (keys, values))
    reads = [_read_alike(*head, softmax) for head in zip(queries, *segments, by_head, strict=True)]  # type: ignore[call-arg]
    return _joined(reads, dim=1)


def _read_step(
    query: Tensor, keys: Tensor, values: Tensor, sizes: Sequence[int], used: Sequence[int], softmax: Softmax
) -> Read:
    """A decode step of rows that are alike, in the fewest calls: each costs as much as reading a short head."""
    rows, query_heads, _, width = query.shape
    cuts = [part for size, length in zip(sizes, used, strict=True) for part in (length, size - length)]
    queries = query.reshape(rows, len(sizes), 1, -1, width).unbind(1)
    own_keys = keys.unsqueeze(1).split_with_sizes(cuts, dim=2)[::2]
    own_values = values.unsqueeze(1).split_with_sizes(cuts, dim=2)[::2]
    reads = [fused_attend(*head, None, softmax) for head in zip(queries, own_keys, own_values, strict=True)]
    output, log_total = _joined(reads, dim=1)
    return output.reshape(query.shape), log_total.reshape(rows, query_heads, 1, 1)


def _read_alike(query: Tensor, keys: Tensor, values: Tensor, lengths: Sequence[int], softmax: Softmax) -> Read:
    """Queries [R, n·G, C, D] on n heads [R, n, M, D] that use the same number of entries in each row."""
    count = query.shape[2]
    longest = max(lengths)
    if longest == count > 1:  # these are the first tokens, for which the kernel has a mask of its own
        groups = query.shape[1] // keys.shape[1]
        keys, values = (x[:, :, :count].repeat_interleave(groups, dim=1) for x in (keys, values))
        return fused_attend(query, keys, values, None, softmax, causal=True)
    if count == 1:
        mask = None
        if min(lengths) < longest:
            used = torch.tensor(lengths, device=query.device).view(-1, 1, 1, 1)
            mask = hiding(torch.arange(longest, device=query.device) < used, query)
        return _read_grouped(query, keys.narrow(2, 0, longest), values.narrow(2, 0, longest), mask, softmax)
    return _read_runs(query, keys, values, lengths, softmax)


def _read_runs(query: Tensor, keys: Tensor, values: Tensor, lengths: Sequence[int], softmax: Softmax) -> Read:
    """Neighbouring rows of one length are read together. The masks of all lengths are ends of the longest one's."""
    count = query.shape[2]
    mask = query.new_zeros(count, max(lengths), dtype=state_dtype(query))
    mask[:, -count:] = mask.new_full((count, count), UNSEEN).triu_(1)
    mask = mask.repeat(query.shape[1] // keys.shape[1], 1) if count < FULL_TILE else mask
    runs = [(length, len(list(rows))) for length, rows in groupby(lengths)]
    parts = (x.split([rows for _, rows in runs]) for x in (query, keys, values))
    reads = []
    for (length, _), own_query, own_keys, own_values in zip(runs, *parts, strict=True):
        used = own_keys.narrow(2, 0, length), own_values.narrow(2, 0, length)
        reads.append(_read_grouped(own_query, *used, mask[:, -length:], softmax))
    return _joined(reads, dim=0)


def _read_grouped(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, softmax: Softmax) -> Read:
    """Few queries make the kernel's matmuls too small, so a head's whole group is then read as one run of queries."""
    rows, query_heads, count, width = query.shape
    heads = keys.shape[1]
    if count >= FULL_TILE:
        if heads > 1:
            keys, values = (x.repeat_interleave(query_heads // heads, dim=1) for x in (keys, values))
        return fused_attend(query, keys, values, mask, softmax)
    output, log_total = fused_attend(query.reshape(rows, heads, -1, width), keys, values, mask, softmax)
    return output.reshape(query.shape), log_total.reshape(rows, query_heads, count, 1)


def _joined(reads: list[Read], dim: int) -> Read:
    if len(reads) == 1:
        return reads[0]
    outputs, log_totals = zip(*reads, strict=True)
    return torch.cat(outputs, dim=dim), torch.cat(log_totals, dim=dim)


@torch.library.custom_op(f"{NAMESPACE}::read_segments", mutates_args=())
def _read_opaquely(
    query: Tensor, keys: Tensor, values: Tensor, edges: Tensor, lengths: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """The CPU's read as one node of a compiled graph, which then serves segments of every size and length."""
    sizes = [end - start for start, end in pairwise(edges[: lengths.shape[1] + 1].tolist())]
    with torch.no_grad():
        output, log_total = _read_on_cpu(query, keys, values, sizes, lengths, Softmax(scale))
    return output.contiguous(), log_total.contiguous()


@_read_opaquely.register_fake
def _read_shapes(query: Tensor, *others: Tensor | float) -> Read:
    return query.new_empty(query.shape), query.new_empty(*query.shape[:3], 1, dtype=state_dtype(query))
