"""The new tokens of one call of a decoder layer, and the rotations that the layer gives them.

The host has rotated queries and keys by their positions. The layer reads them as they are until positions shift. The
scorer and the splat memory read *plain* vectors, from which the rotation is taken off again.

Shapes: B rows, H key/value heads, Hq query heads, T tokens, D head width.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...ops.attend import Read
from ...ops.layout import take, upload
from ...ops.precision import cast
from ...ops.rotary import Angles, Rotary, turn
from .layer import HostCall

Shared = TypeVar("Shared")


class Tokens(NamedTuple):
    """Each row's live tokens come first. The others are finite, and what the layer makes of them is dropped."""

    query: Tensor  # [B, Hq, T, D]
    key: Tensor  # [B, H, T, D]
    value: Tensor  # [B, H, T, D]
    positions: Tensor | None  # [B or 1, T], or None if a token's position is its rank
    extra: Read | None  # see `HostCall`
    shared: dict[Any, Any]  # what all the layers of a pass would work out alike for these tokens

    @classmethod
    def of(cls, query: Tensor, key: Tensor, value: Tensor, call: HostCall) -> "Tokens":
        layout = call.layout
        query, key, value = (layout.compact(cast(x, value.dtype)) for x in (query, key, value))
        extra = None
        if call.extra is not None:
            output, log_total = (layout.compact(x[:, :, : layout.length]) for x in call.extra)
            extra = output, log_total
        return cls(query, key, value, layout.positions, extra, layout.shared)

    @property
    def length(self) -> int:
        return self.key.shape[2]

    def once(self, name: Any, make: Callable[[], Shared]) -> Shared:
        if name not in self.shared:
            self.shared[name] = make()
        return self.shared[name]

    def split(self, lengths: list[int]) -> list["Tokens"]:
        """Runs of these lengths."""
        if len(lengths) == 1:
            return [self]
        nothing = [None] * len(lengths)
        vectors = [x.split(lengths, dim=2) for x in (self.query, self.key, self.value)]
        positions = nothing if self.positions is None else self.positions.split(lengths, dim=1)
        extras = nothing if self.extra is None else zip(*(x.split(lengths, dim=2) for x in self.extra), strict=True)
        shared = self.once(tuple(lengths), lambda: [dict[Any, Any]() for _ in lengths])
        return [Tokens(*fields) for fields in zip(*vectors, positions, extras, shared, strict=True)]

    def at(self, index: Tensor) -> "Tokens":
        """The tokens at `index` [B, T']."""
        query, key, value = (take(x, index) for x in (self.query, self.key, self.value))
        positions = None if self.positions is None else self.positions.expand(len(index), -1).gather(1, index)
        extra = None if self.extra is None else (take(self.extra[0], index), take(self.extra[1], index))
        return Tokens(query, key, value, positions, extra, {})

    def placed_after(self, count: Tensor) -> "Tokens":
        """With positions, for rows that hold `count` [B] tokens already."""
        if self.positions is not None:
            return self
        device = self.key.device
        return self._replace(positions=upload(count, device).unsqueeze(1) + torch.arange(self.length, device=device))

    def plain(self, vectors: Tensor, rotary: Rotary | None) -> Tensor:
        """The queries or the keys of these tokens, with their rotation taken off."""
        if rotary is None:
            return vectors

        def angles() -> Angles:
            return _for_heads(rotary.undoing(rotary.host_angles(self.given_positions())), vectors.dtype)

        return turn(vectors, *self.once(("plain", vectors.dtype), angles))

    def shifted(self, shift: Tensor | None, rotary: Rotary | None) -> tuple[Tensor, Tensor]:
        """The queries and the keys, rotated as if their positions had moved back by `shift` [B], if there is one."""
        if rotary is None or shift is None:
            return self.query, self.key

        def angles() -> Angles:
            positions = self.given_positions()
            return _for_heads(rotary.moving(positions, after_shift(positions, shift[:, None])), self.key.dtype)

        both = turn(torch.cat([self.query, self.key], dim=1), *self.once(("shifted", self.key.dtype), angles))
        query, key = both.split_with_sizes([self.query.shape[1], self.key.shape[1]], dim=1)
        return query, key

    def given_positions(self) -> Tensor:
        assert self.positions is not None
        return self.positions


def after_shift(positions: Tensor, shift: Tensor) -> Tensor:
    """Every position moves back by the shift, and stops at 0."""
    return (positions - shift).clamp_min(0)


def _for_heads(angles: Angles, dtype: torch.dtype) -> Angles:
    """Angles [B, T, R] for vectors [B, n, T, D], which are then turned in their own dtype, as the host turns them."""
    cos, sin = angles
    return cast(cos, dtype).unsqueeze(1), cast(sin, dtype).unsqueeze(1)
