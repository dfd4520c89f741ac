"""Which tokens a head holds exactly, and its attention over them.

A head has room for its sinks, its slots and its window. A token gets a *standing* as it leaves the window, and each
query evicts the lowest standing outside the window. Standings never change, so each key is seen by one run of
queries, and a prompt computes what a run of steps does.

Shapes: B rows, G query heads, T queries, L entries, D width.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from .attend import Read, Softmax, attend_between
from .layout import inverse, is_free_to_read, is_readable, places_of, take

NEVER = 2**30  # a query beyond any call
HIGHEST = 2**29  # of levels
MASK_NUMBERS = 2**18  # that a CPU thread reads at once


def level_of(score: Tensor | None, rank: Tensor, sinks: int) -> Tensor:
    """A score in 256ths. Sinks stand above every score. With no scores the latest stay, as in a longer window."""
    level: Tensor | int = 0 if score is None else (score * 256).nan_to_num(0).clamp(-HIGHEST, HIGHEST).int()
    return torch.where(rank < sinks, HIGHEST + 1, level).int()


def standing_of(level: Tensor, rank: Tensor) -> Tensor:
    """Of two equal levels the older goes first, and before both an empty entry, whose rank is negative."""
    return torch.where(rank < 0, -HIGHEST - 1, level).long() * 2**32 + rank


def evictions(standing: Tensor, arrival: Tensor, length: int, block: int = 64) -> Tensor:
    """The entry [B, T] that each query evicts: the lowest that has arrived. At most one arrives at each query after 0.

    Args:
        standing: [B, L], below 2**62.
        arrival: [B, L], the first query that may evict each entry.
    """
    standing, exporting = torch.where(arrival < length, standing, 2**62), torch.compiler.is_exporting()
    if isinstance(length, int) and length == 1:
        return standing.argmin(dim=1, keepdim=True)
    order = standing.topk(standing.shape[1] if exporting else min(2 * length, standing.shape[1]), largest=False).indices
    arrival, now = arrival.gather(1, order).clamp(-1, length).int(), torch.arange(length, device=order.device).int()
    if exporting or length <= block:
        return order.gather(1, _waits(arrival, now).topk(length, largest=False).indices)
    # First the block in which each entry goes, and then its turn among the others that go in that block.
    starts = now[::block]
    order, arrival = pad(order, (0, block)), pad(arrival, (0, block), value=NEVER)
    leaving = _waits(arrival, (starts + block).clamp_max(length) - 1).argsort(stable=True)[:, : len(starts) * block]
    order, arrival = (x.gather(1, leaving).unflatten(1, (-1, block)) for x in (order, arrival))
    turns = _waits(arrival - starts.unsqueeze(1), now[:block]).argsort(stable=True)
    return order.gather(2, turns).flatten(1)[:, :length]


def _waits(arrival: Tensor, queries: Tensor) -> Tensor:
    """How many of these queries each entry outlasts, lowest first: after query t the t + 1 lowest arrivals are gone."""
    queries = queries.unsqueeze(1)
    arrived = (queries + 1 - arrival.unsqueeze(-2)).clamp_(0, 1)
    gone = (queries + 2 - arrived.cumsum(dim=-1, dtype=torch.int32)).clamp_(0, 1).mul_(arrived)
    return queries.shape[0] - gone.sum(dim=-2, dtype=torch.int32)


def read_entries(
    query: Tensor, key: Tensor, value: Tensor, sight: Tensor, most: int, table: Any, block: int, softmax: Softmax
) -> Read:
    """Queries [B, G, T, D] on the entries [B, L, D] that they see, as [B, T, G, ·]. Each block gathers what it needs.

    Args:
        sight: [B, L, 2], the first query that sees each entry, and the first that no longer does.
        most: a bound on the entries that one query sees.
        table: see `by_distance`.
    """
    batch, _, length, _ = query.shape
    if torch.compiler.is_exporting():
        read = attend_between(query, key.unsqueeze(1), value.unsqueeze(1), sight, softmax, table)
        return read[0].transpose(1, 2), read[1].transpose(1, 2)
    starts = torch.arange(0, length, block, device=key.device).unsqueeze(1)
    since, until = sight.unsqueeze(1).unbind(3)
    needed = torch.maximum(since, starts) < torch.minimum(until, (starts + block).clamp_max(length))
    chosen, widths, budget = inverse(places_of(needed)), [min(most + block, key.shape[1])] * len(starts), 2**27
    if is_free_to_read(key):
        widths, budget = needed.sum(dim=2).amax(dim=0).clamp_min(1).tolist(), MASK_NUMBERS * torch.get_num_threads()
    # Blocks run together, as rows. A last, shorter one runs alone.
    together, whole = max(budget // (batch * block * max(widths)), 1), length // block
    edges = sorted({*range(0, whole, together), whole, len(widths)})
    key, value, sight, reads = key.contiguous(), value.contiguous(), sight.contiguous(), []
    parts = query.tensor_split([edge * block for edge in edges[1:-1]], dim=2)
    for first, end, part in zip(edges, edges[1:], parts, strict=False):
        entries = chosen[:, first:end, : max(widths[first:end])]
        times = (pick(sight, entries) - starts[first:end, None]).flatten(0, 1)
        rows = part.unflatten(2, (end - first, -1)).transpose(1, 2).flatten(0, 1)
        keys, values = (pick(x, entries).flatten(0, 1).unsqueeze(1) for x in (key, value))
        read = attend_between(rows, keys, values, times, softmax, table)
        reads.append([x.transpose(1, 2).reshape(batch, -1, x.shape[1], x.shape[3]) for x in read])
    output, log_total = (x[0] if len(x) == 1 else torch.cat(x, dim=1) for x in zip(*reads, strict=True))
    return output, log_total


def pick(x: Tensor, entries: Tensor) -> Tensor:
    """x [B, L, D] at `entries` [B, ...]."""
    if is_readable(x) and len(x) == 1:
        return embedding(entries, x[0])
    return take(x.unsqueeze(1), entries).squeeze(1)
