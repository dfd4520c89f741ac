"""The padding, documents and positions of one call's tokens. Shapes: B batch, T tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


def is_readable(tensor: Tensor) -> bool:
    """Whether Python can branch on a tensor's values without breaking a graph."""
    return type(tensor) is Tensor and not torch.compiler.is_compiling() and not tensor.is_meta


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether it can do so without waiting for a device, too."""
    return tensor.is_cpu and is_readable(tensor)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A tensor of the host's on `device`, with no wait for the work that is queued there."""
    return tensor if tensor.device == device else tensor.to(device, non_blocking=True)


def places_of(chosen: Tensor) -> Tensor:
    """Where each item goes if the chosen ones, bool [..., n], move to the front in order."""
    before = chosen.cumsum(dim=-1)
    return torch.where(chosen, before - 1, before[..., -1:] - before + _items(before))


def inverse(places: Tensor) -> Tensor:
    """Which item goes to each place."""
    return torch.empty_like(places).scatter(-1, places, _items(places))


def _items(x: Tensor) -> Tensor:
    return torch.arange(x.shape[-1], device=x.device).expand_as(x)


class RowFacts(NamedTuple):
    """What Python knows of a call's rows. A field is None where it would say nothing."""

    live_counts: list[int] | None  # of each row
    starts: list[list[int]] | None  # for each row, or for all, the compacted tokens at which a document starts
    first_position: int | None  # if the positions of every row count up from it, one at a time


class Layout:
    """Layers work on *compacted* tokens, whose live ones are at the front of each row.

    Making one waits for the device, to learn whether any token is padding or starts a document. A pass makes it once.

    Args:
        live: bool [B, T], or None if no token is padding.
        positions: [B or 1, T]. A document starts at position 0, and wherever positions fail to rise.
        gaps_split: a document also starts where they skip ahead.
        previous: [B], the position of the live token before each row's first, or −1 if it is not known.
    """

    def __init__(
        self, length: int, live: Any = None, positions: Any = None, gaps_split: bool = False, previous: Any = None
    ) -> None:
        self.length = length
        self.arguments = live, positions
        self.gaps_split = gaps_split
        self.previous = previous
        self.live = live = None if live is not None and is_readable(live) and live.all() else live
        self.order = self.places = self.starts = None
        self.shared: dict[Any, Any] = {}
        if live is not None and length > 1:
            self.places = places_of(live)
            self.order = inverse(self.places)
        self.compact_live, self.positions = self.compact_row(live), self.compact_row(positions)
        if self.positions is not None:
            if previous is None:
                rise = self.positions.diff(dim=1, prepend=self.positions[:, :1] - 1)
            else:
                rise = self.positions.expand(len(previous), -1).diff(dim=1, prepend=previous.unsqueeze(1))
            starts = (self.positions == 0) | (rise != 1 if gaps_split else rise < 1)
            starts = starts if self.compact_live is None else starts & self.compact_live
            self.starts = None if is_readable(starts) and not starts.any() else starts

    def facts(self) -> RowFacts | None:
        """None in a trace, whose tensors have no values. Only the first call waits for the device."""
        if "facts" in self.shared and not torch.compiler.is_compiling():
            return self.shared["facts"]
        marks = [x for x in (self.live, self.positions) if x is not None]
        if torch.compiler.is_compiling() or not all(is_readable(x) for x in marks):
            return None
        return self.once("facts", self._read_facts)

    def _read_facts(self) -> RowFacts:
        live_counts = None if self.live is None else self.live.sum(dim=1).tolist()
        starts = None if self.starts is None else [row.nonzero()[:, 0].tolist() for row in self.starts.cpu()]
        first_position = None
        if self.positions is not None:
            offsets = self.positions.cpu() - torch.arange(self.length, device="cpu")
            lowest, highest = (int(x) for x in offsets.aminmax())
            first_position = lowest if lowest == highest else None
        return RowFacts(live_counts, starts, first_position)

    def part(self, rows: Any = slice(None), tokens: slice = slice(None)) -> "Layout":
        """The layout of some rows, or of the first few tokens."""
        live, positions = (x if x is None else (x if len(x) == 1 else x[rows])[:, tokens] for x in self.arguments)
        previous = None if self.previous is None else self.previous[rows]
        return Layout(len(range(self.length)[tokens]), live, positions, self.gaps_split, previous)

    def once(self, name: Any, make: Callable[[], Any]) -> Any:
        """What every layer would work out alike."""
        if name not in self.shared:
            self.shared[name] = make()
        return self.shared[name]

    def compact_row(self, x: Any) -> Any:
        """`compact` for a number a token, [B or 1, T]."""
        return x if x is None or self.order is None else x.expand_as(self.order).gather(1, self.order)

    def compact(self, x: Tensor) -> Tensor:
        """Move the live tokens of x [B, H, T, D] to the front of each row, and zero the others."""
        if self.live is None:
            return x
        x = torch.where(self.live[:, None, :, None], x, 0)
        return x if self.order is None else take(x, self.order)

    def restore(self, x: Tensor) -> Tensor:
        """Undo `compact`. Padding stays zero."""
        if self.live is None:
            return x
        return torch.where(self.live[:, None, :, None], x if self.places is None else take(x, self.places), 0)


def take(x: Tensor, index: Tensor) -> Tensor:
    """x [B, H, L, D] at the tokens `index` [B, ...], as [B, H, ..., D]. Whole rows copy faster than `gather`."""
    batch, heads, length, width = x.shape
    rows = torch.arange(batch * heads, device=x.device).view(batch, heads, 1) * length + index.flatten(1).unsqueeze(1)
    return x.reshape(-1, width).index_select(0, rows.flatten()).view(batch, heads, *index.shape[1:], width)


def pick(x: Tensor, index: Tensor) -> Tensor:
    """x [B, L, D] at `index` [B, ...], as [B, ..., D]."""
    batch, length, width = x.shape
    rows = index.flatten(1)
    if torch.compiler.is_compiling() or batch > 1:
        rows = rows + torch.arange(batch, device=x.device).unsqueeze(1) * length
    return x.reshape(-1, width).index_select(0, rows.flatten()).view(*index.shape, width)
