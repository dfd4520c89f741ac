"""Opens a decoder layer's state from a conversation file of version 1.

That version evicted a token at every step. Its segments hold their entries in no order, with each one's rank, which is
negative where there is none. Its keys lack the host's scale, and those beyond `max_distance` are not rotated.

Shapes: B rows, H key/value heads, N entries of a row, D head width.
"""

from itertools import count
from typing import Any

import torch
from torch import Tensor

from ...configuration.attached import host_length, host_reach
from ...ops.layout import pick
from ...ops.rotary import turn
from .budget import Budget
from .state import HOST, Segments
from .tokens import after_shift

GROWTH = 32  # version 1 gave a head room in steps of this many entries


def from_version_1(tensors: dict[str, Tensor], budget: Budget, max_distance: int | None, host: Any) -> Segments:
    """`host` is the layer's attention module."""
    ranks = tensors["ranks"]
    sizes = _sizes(budget, ranks.shape[1])
    segments = ranks.split(sizes, dim=1)
    held = torch.stack([(own >= 0).sum(dim=1) for own in segments], dim=1)
    arrivals = [own.masked_fill(own < 0, torch.iinfo(own.dtype).max).argsort(dim=1) for own in segments]
    order = torch.cat([own + sum(sizes[:head]) for head, own in enumerate(arrivals)], dim=1)

    counts = tensors["count"].to(HOST)
    shift = _shift(tensors, budget)
    fields = {
        "keys": pick(_rotated_anew(tensors, budget, shift, max_distance, host), order),
        "values": pick(tensors["values"], order),
        "levels": tensors["levels"].gather(1, order),
        "positions": tensors["positions"].gather(1, order),
        "memory": tensors["memory"],
        "shift": shift,
        "count": counts,
        "scored": (counts - budget.window).clamp_min(0),
        "tidied": (counts - 1).clamp_min(0),
        "held": held.to(HOST),
    }
    return Segments.of(budget, sizes, fields)


def _sizes(budget: Budget, entries: int) -> list[int]:
    """Each head had its whole room, or as much as the others that still grew."""
    rooms = [budget.sinks + slots + budget.window for slots in budget.slots]
    grown = next(
        size for size in count(GROWTH, GROWTH) if sum(min(room, size) for room in rooms) >= min(entries, sum(rooms))
    )
    return [min(room, grown) for room in rooms]


def _shift(tensors: dict[str, Tensor], budget: Budget) -> Tensor:
    """How far each row's positions would have moved back by now, [B]."""
    latest = tensors["positions"].gather(1, tensors["ranks"].argmax(dim=1, keepdim=True))[:, 0].tolist()
    shifts = []
    for tokens, position in zip(tensors["count"].tolist(), latest, strict=True):
        boundary = budget.last_shift(tokens - 1)
        if boundary is None:
            shifts.append(0)
        else:
            position_there = position - (tokens - 1 - boundary)
            shifts.append(max(position_there - (budget.first_shift - budget.shift_period), 0))
    return torch.tensor(shifts, device=tensors["keys"].device)


def _rotated_anew(
    tensors: dict[str, Tensor], budget: Budget, shift: Tensor, max_distance: int | None, host: Any
) -> Tensor:
    keys = tensors["keys"]
    if host.splat_site.embedding is None:
        return keys
    rotary = host.splat_site.rotary(keys)
    positions = tensors["positions"]
    old_positions = positions
    if host_reach(host.config) is None:
        cap = max(max_distance or host_length(host.config) // 2, budget.window)
        old_positions = positions * (tensors["count"].unsqueeze(1) - tensors["ranks"] <= cap)
    cos, sin = rotary._replace(stretched=None).moving(old_positions, after_shift(positions, shift.unsqueeze(1)))
    return turn(keys, cos * rotary.scale, sin * rotary.scale)
