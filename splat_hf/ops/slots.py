"""Which tokens a head holds exactly, and its attention over them.

A head has room for its sinks, its slots and its window. Each token gets a *standing* when it arrives. As it leaves the
window it contests a place, and the lowest standing is evicted. Standings never change, so each key is seen by one run
of queries, and a prompt computes what a run of steps does.

Shapes: B rows, G query heads, T new tokens, L pool entries (those held before, oldest first, then the new), D width.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .attend import Read, Softmax, attend, merge
from .layout import is_free_to_read, take

# A standing is a score in 256ths, times RANKS, plus the token's rank in its document: of two equals the older goes.
RANKS, HIGHEST = 2**32, 2**29
EMPTY = -(HIGHEST + 2) * RANKS
NEVER = 2**30  # a query beyond any call


def standing_of(score: Tensor | None, rank: Tensor, sinks: int) -> Tensor:
    """Sinks stand above every score. With no scores the latest tokens are kept, as by a longer window."""
    level: Tensor | int = 0 if score is None else (score * 256).nan_to_num(0).clamp(-HIGHEST, HIGHEST).long()
    return torch.where(rank < sinks, HIGHEST + 1, level) * RANKS + rank


def rank_of(standing: Tensor) -> Tensor:
    return standing & (RANKS - 1)


def evictions(order: Tensor, first: int, length: int, places: int, block: int) -> tuple[Tensor, list[Tensor]]:
    """Let entry `first + t` contest one of `places` at query t. Those before `first` hold one already.

    Args:
        order: [B, L], distinct numbers that order the entries by standing.

    Returns:
        The query that evicts each entry [B, L], or NEVER; and who holds a place as each block of queries begins.
    """
    entry = torch.arange(order.shape[1], device=order.device).expand_as(order)
    gone, held, holders = torch.full_like(order, NEVER), entry[:, :first], []
    for start in range(0, length, block):
        holders.append(held)
        arriving = entry[:, first + start : first + min(start + block, length)]
        count, size = held.shape[1], arriving.shape[1]
        if count + size <= places:
            held = torch.cat([held, arriving], dim=1)
            continue
        # Only the lowest holders are in danger. One goes once more than `places` entries stand at least as high.
        lowest, which = order.gather(1, held).topk(min(size, count), largest=False)
        exposed = torch.cat([held.gather(1, which), arriving], dim=1)
        standing = order.gather(1, exposed).int().unsqueeze(2)
        spare = places - count + (lowest.int().unsqueeze(1) < standing).sum(dim=2, keepdim=True, dtype=torch.int32)
        passed = (standing[:, -size:].mT >= standing).cumsum(dim=2, dtype=torch.int32)
        step = (passed <= spare).sum(dim=2, dtype=torch.int32).long()
        gone = gone.scatter(1, exposed, torch.where(step < size, torch.maximum(start + step, exposed - first), NEVER))
        held = torch.cat([held, arriving], dim=1)
        held = held.gather(1, order.gather(1, held).topk(places, sorted=False).indices)
    return gone, holders


class Sight(NamedTuple):
    """Queries [B, G, T, D] and keys [B, L, D] in one rotation, and the queries first ≤ t < end [B, L] of each key."""

    query: Tensor
    key: Tensor
    first: Tensor
    end: Tensor


def read_pool(
    sights: list[Sight], value: Tensor, holders: list[Tensor], block: int, first: int, softmax: Softmax
) -> Read:
    """One softmax for each query over all that it sees. A block reads its holders and the entries from `first` on."""
    length = sights[0].query.shape[2]
    queries = [sight.query.split(block, dim=2) for sight in sights]

    def reads(index: int, held: Tensor) -> "list[Read]":  # torch.compile would evaluate this
        start, stop = index * block, min((index + 1) * block, length)
        recent = torch.arange(first + start, value.shape[1] - length + stop, device=value.device)
        entries = torch.cat([held, recent.expand(len(held), -1)], dim=1)
        now = torch.arange(start, stop, device=value.device, dtype=torch.int32).unsqueeze(1)
        parts = []
        for sight, query in zip(sights, queries, strict=True):
            chosen, since, until = entries, sight.first.gather(1, entries), sight.end.gather(1, entries)
            if is_free_to_read(value):
                needed = (since.clamp_min(start) < until.clamp_max(stop)).any(dim=0).nonzero()[:, 0]
                if not len(needed) and sight is not sights[0]:
                    continue
                if 0 < len(needed) < entries.shape[1]:
                    chosen, since, until = (x.index_select(1, needed) for x in (chosen, since, until))
            visible = (now >= since.int().unsqueeze(1)) & (now < until.int().unsqueeze(1))
            parts.append(attend(query[index], pick(sight.key, chosen), pick(value, chosen), visible, softmax))
        return parts

    blocks = [reads(index, held) for index, held in enumerate(holders)]
    outputs, totals = zip(*(merge(*parts) if len(parts) > 1 else parts[0] for parts in blocks), strict=True)
    return torch.cat(outputs, dim=2), torch.cat(totals, dim=2)


def pick(x: Tensor, entries: Tensor) -> Tensor:
    """x [B, L, D] at `entries` [B, n]."""
    return take(x.unsqueeze(1), entries).squeeze(1)
