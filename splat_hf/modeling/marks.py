"""What a cache remembers about its tokens, beside the layers' states: padding, positions, and who read them.

A splat state cannot unread a token, so a later call must agree with these. They are plain Python values, and grow
only where a row has padding or its positions jump. A *column* is a token's index in the attention mask.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, NamedTuple

Runs = tuple[tuple[int, int], ...]  # of columns: each one's first, and the first beyond it


class Jump(NamedTuple):
    """A live token whose position is not the next one."""

    column: int
    position: int | None  # None if the caller gave none
    starts_document: bool


class Row(NamedTuple):
    padding: Runs = ()
    jumps: tuple[Jump, ...] = ()
    rope_delta: int | None = None  # how far its images have moved later positions, in hosts such as Qwen2.5-VL

    def last_position(self, seen: int) -> int | None:
        """That of the last live token among the first `seen` columns, if it is known."""
        if not self.jumps or (jump := self.jumps[-1]).position is None:
            return None
        padded = sum(end - first for first, end in self.padding if first > jump.column)
        return jump.position + seen - 1 - jump.column - padded

    def last_start(self) -> Jump | None:
        return next((jump for jump in reversed(self.jumps) if jump.starts_document), None)

    def after(self, seen: int, live: Sequence[bool], positions: Sequence[int] | None) -> "Row":
        padding = list(self.padding)
        jumps = list(self.jumps)
        last = self.last_position(seen)
        for column, (is_live, position) in enumerate(zip(live, positions or repeat(None), strict=False), seen):
            if not is_live:
                first = padding.pop()[0] if padding and padding[-1][1] == column else column
                padding.append((first, column + 1))
                continue
            if position != (None if last is None else last + 1):
                fails_to_rise = position is not None and last is not None and position <= last
                jumps.append(Jump(column, position, starts_document=position == 0 or fails_to_rise))
            last = position
        return Row(tuple(padding), tuple(jumps), self.rope_delta)

    def cropped(self, seen: int) -> "Row":
        padding = tuple((first, min(end, seen)) for first, end in self.padding if first < seen)
        return Row(padding, tuple(jump for jump in self.jumps if jump.column < seen), self.rope_delta)


@dataclass(frozen=True)
class Marks:
    seen: int  # the columns that these describe
    rows: tuple[Row, ...]
    adapters: str  # the adapters that were active, as `active_adapters` words them
    is_text: bool  # whether every token came as an id, so that the ids alone could fill the cache again
    knows_padding: bool = True

    def cropped(self, seen: int) -> "Marks":
        return replace(self, seen=min(seen, self.seen), rows=tuple(row.cropped(seen) for row in self.rows))

    def with_rows(self, indices: Sequence[int]) -> "Marks":
        return replace(self, rows=tuple(self.rows[index] for index in indices))

    def to_json(self) -> dict[str, Any]:
        """Without the adapters, which a file identifies by their weights."""
        return {"seen": self.seen, "rows": self.rows, "is_text": self.is_text, "knows_padding": self.knows_padding}

    @classmethod
    def from_json(cls, fields: dict[str, Any], adapters: str) -> "Marks":
        rows = (
            Row(tuple(map(tuple, padding)), tuple(Jump(*jump) for jump in jumps), rope_delta)
            for padding, jumps, rope_delta in fields["rows"]
        )
        return cls(fields["seen"], tuple(rows), adapters, fields["is_text"], fields["knows_padding"])
