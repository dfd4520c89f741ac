"""What a decoder layer keeps of a conversation.

A state is a value: a function that changes it returns another. Only the entries beyond those that a segment holds are
written in place, so an earlier state stays valid, and a cache can go back to it.

Shapes: B rows, H key/value heads, N entries of a row, D head width, K anchors.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...ops.layout import upload
from ...ops.precision import state_dtype
from ...ops.segments import Partition, partition
from .budget import Budget

HOST = torch.device("cpu")
ENTRIES = ("keys", "values", "levels", "positions")
COUNTS = ("count", "scored", "tidied", "held")


@dataclass(frozen=True)
class Prefix:
    """Unpadded rows that have not reached their first tidying: the teacher's own cache, and no more."""

    budget: Budget
    keys: Tensor  # [B, H, T, D], as the host rotated them, at the positions 0 to T − 1
    values: Tensor

    def tensors(self) -> dict[str, Tensor]:
        return {"keys": self.keys, "values": self.values}

    def with_tensors(self, tensors: dict[str, Tensor]) -> "Prefix":
        return Prefix(self.budget, **tensors)


@dataclass
class Segments:
    """Each head's tokens in the order of their arrival, laid out as in `ops.segments`, and the splat memory.

        a head's segment:  [ sinks | slots | the window | the block being filled | unused ]

    Every tensor has the rows first. The four counts stay on the host, so that no decision waits for the device.
    """

    budget: Budget
    parts: Partition
    keys: Tensor  # [B, N, D], rotated by their position less `shift`, or not at all if that is negative
    values: Tensor  # [B, N, D]
    levels: Tensor  # int32 [B, N]: the scores in 256ths, of the tokens that have left the window
    positions: Tensor  # int32 [B, N], as the host gave them
    memory: Tensor  # [B, H, 2K, D + 1], in fp32: the evicted values and their mass, by code
    shift: Tensor  # [B]: how far the positions have moved back
    count: Tensor  # [B]: the tokens of the current document
    scored: Tensor  # [B]: how many of those have been scored
    tidied: Tensor  # [B]: the last boundary at which the row was tidied
    held: Tensor  # [B, H]: the entries that each segment uses
    # A decode step leaves its `Onward` here for the next. Any other change of the state drops it.
    onward: Any = field(default=None, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        """`onward` holds views of the entries, which a pickle would turn into tensors of their own."""
        return vars(self) | {"onward": None}

    @classmethod
    def empty(
        cls, budget: Budget, sizes: Sequence[int], value: Tensor, anchors: int, host: torch.device = HOST
    ) -> "Segments":
        """For the rows, width, dtype and device of values [B, H, T, D]."""
        rows, heads, _, width = value.shape
        entries = sum(sizes)
        return cls(
            budget,
            partition(sizes, rows, host, value.device),
            keys=value.new_zeros(rows, entries, width),
            values=value.new_zeros(rows, entries, width),
            levels=value.new_zeros(rows, entries, dtype=torch.int32),
            positions=value.new_zeros(rows, entries, dtype=torch.int32),
            memory=value.new_zeros(rows, heads, 2 * anchors, width + 1, dtype=state_dtype(value)),
            shift=value.new_zeros(rows, dtype=torch.long),
            count=torch.zeros(rows, dtype=torch.long, device=host),
            scored=torch.zeros(rows, dtype=torch.long, device=host),
            tidied=torch.zeros(rows, dtype=torch.long, device=host),
            held=torch.zeros(rows, heads, dtype=torch.long, device=host),
        )

    @classmethod
    def from_prefix(cls, prefix: Prefix, anchors: int) -> "Segments":
        rows, heads, length, _ = prefix.keys.shape
        state = cls.empty(prefix.budget, (length,) * heads, prefix.values, anchors)
        positions = torch.arange(length, dtype=torch.int32, device=prefix.keys.device)
        return replace(
            state,
            keys=prefix.keys.flatten(1, 2).to(prefix.values.dtype, copy=True),
            values=prefix.values.flatten(1, 2).clone(),
            positions=positions.repeat(rows, heads),
            count=state.count + length,
            held=state.held + length,
        )

    def tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in (*ENTRIES, "memory", "shift", *COUNTS)}

    def with_tensors(self, tensors: dict[str, Tensor]) -> "Segments":
        """The state with these tensors in the place of its own. They may have other rows, or lie on other devices."""
        return Segments.of(self.budget, self.parts.sizes, self.tensors() | tensors)

    @classmethod
    def of(cls, budget: Budget, sizes: Sequence[int], tensors: dict[str, Tensor]) -> "Segments":
        keys = tensors["keys"]
        return cls(budget, partition(sizes, keys.shape[0], tensors["count"].device, keys.device), **tensors)

    def with_counts_on(self, device: torch.device) -> "Segments":
        """A traced graph cannot read the counts, and so keeps them beside the entries."""
        if self.count.device == device:
            return self
        return self.with_tensors({name: getattr(self, name).to(device) for name in COUNTS})

    def with_dtype_of(self, value: Tensor) -> "Segments":
        """The model may have been cast since the state was made."""
        if self.keys.dtype == value.dtype:
            return self
        memory = self.memory.to(state_dtype(value))
        return replace(self, keys=self.keys.to(value.dtype), values=self.values.to(value.dtype), memory=memory)

    def resized(self, sizes: tuple[int, ...]) -> "Segments":
        """The same tokens in segments of other sizes. An entry that is added repeats its segment's last."""
        if sizes == self.parts.sizes:
            return self
        sources = []
        first = 0
        for old, new in zip(self.parts.sizes, sizes, strict=True):
            sources.append(first + torch.arange(new, device=self.count.device).clamp_max(old - 1))
            first += old
        source = upload(torch.cat(sources), self.keys.device)
        entries = {name: getattr(self, name).index_select(1, source) for name in ENTRIES}
        return Segments.of(self.budget, sizes, self.tensors() | entries)

    def with_own_entries(self) -> "Segments":
        """A copy whose entries can be overwritten without harm to this state, or to a backward pass that saved them."""
        return replace(self, **{name: getattr(self, name).clone() for name in ENTRIES})

    def restarted(self, starts: Tensor) -> "Segments":
        """The rows of bool `starts` [B], which lies beside the counts, begin a new document."""
        goes_on = ~starts
        on_device = upload(goes_on, self.keys.device)
        return replace(
            self.with_own_entries(),
            memory=torch.where(on_device.view(-1, 1, 1, 1), self.memory, 0),
            shift=self.shift * on_device,
            count=self.count * goes_on,
            scored=self.scored * goes_on,
            tidied=self.tidied * goes_on,
            held=self.held * goes_on.unsqueeze(1),
        )

    def advanced(self, live_counts: Tensor) -> "Segments":
        """The state that holds the tokens just written after each segment's own: `live_counts` [B] in each row."""
        return self._with_counts(self.count + live_counts, self.held + live_counts.unsqueeze(1))

    def stepped(self) -> "Segments":
        """`advanced` by one token in every row."""
        return self._with_counts(self.count + 1, self.held + 1)

    def _with_counts(self, count: Tensor, held: Tensor) -> "Segments":
        """Several times faster than `replace`, which each layer would call for each token."""
        state = object.__new__(Segments)
        vars(state).update(vars(self), count=count, held=held, onward=None)
        return state

    def free_steps(self) -> int:
        """How many single tokens every row of a tidy state can take, before it is tidied or needs more room."""
        room = (size - used for row in self.held.tolist() for size, used in zip(self.parts.sizes, row, strict=True))
        return min(*room, *map(self.budget.until_tidying, self.count.tolist()))

    def select_rows(self, rows: Tensor) -> "Segments":
        return self.with_tensors({name: x[upload(rows, x.device)] for name, x in self.tensors().items()})

    def overwrite_rows(self, rows: Tensor, other: "Segments") -> "Segments":
        """The state with `other` in those rows. It takes over this one's entries, which is then no longer valid."""
        tensors = {}
        for name, own in self.tensors().items():
            target = own if name in ENTRIES else own.clone()
            tensors[name] = target.index_copy_(0, upload(rows, own.device), getattr(other, name))
        return replace(self, **tensors)  # type: ignore[arg-type]

    def due_rows(self) -> list[int]:
        """The rows that stand at a boundary, and must be tidied before they take a token."""
        ranks = enumerate(self.count.tolist())
        at_boundary = [(row, rank) for row, rank in ranks if self.budget.is_tidied_at(rank)]
        return [row for row, rank in at_boundary if self.tidied[row] < rank]

    def has_evicted(self) -> bool:
        return any(min(held) < count for held, count in zip(self.held.tolist(), self.count.tolist(), strict=True))
