"""How many tokens a decoder layer holds, and when it evicts. This is arithmetic on counts, and touches no token.

A token's *rank* is the number of live tokens before it in its document. A *boundary* is a rank that `block` divides.
The layer *tidies* a row at a boundary, just before it takes the token of that rank: it evicts, and may shift positions.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

GROWTH = 32  # entries by which a segment that is not yet full grows at a time
LEAST_COARSE = 64
NEVER = 2**60
MOST_ROW_BLOCKS, LEAST_EVICTIONS = 128, 8  # of a scaled budget's row, in which each head meets several boundaries


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class Piece(NamedTuple):
    """A run of a call's tokens that the layer takes at once."""

    length: int
    crosses: bool  # whether it crosses a boundary at which some row is tidied


@dataclass(frozen=True)
class Budget:
    """One layer's sizes.

    Args:
        window: a query sees at least this many latest tokens, itself included.
        sinks: the first tokens of a document, which are never evicted.
        slots: how many other tokens each key/value head keeps once they have left the window.
        block: the tokens between two boundaries.
        exact: nothing is evicted before this many tokens.
        length: the teacher's length, at which rotary positions shift. None if the layer has no rotary.
    """

    window: int
    sinks: int
    slots: tuple[int, ...]
    block: int
    exact: int
    length: int | None = None

    def __post_init__(self) -> None:
        for name in ("first_eviction", "first_shift", "shift_period", "first_tidying", "bounds"):
            getattr(self, name)  # a compiler cannot trace a cached property's first use

    @cached_property
    def first_eviction(self) -> int:
        """The first boundary at which tokens may be evicted."""
        return round_up(max(self.exact, 1), self.block)

    @cached_property
    def first_shift(self) -> int:
        """The last boundary within the teacher's length."""
        return NEVER if self.length is None else max(self.length // self.block, 1) * self.block

    @cached_property
    def shift_period(self) -> int:
        """The tokens from one shift to the next: half the teacher's length, in whole blocks."""
        return max(self.first_shift // self.block // 2, 1) * self.block

    @cached_property
    def first_tidying(self) -> int:
        """Up to this many tokens, the layer computes what its teacher does."""
        return min(self.first_eviction, self.first_shift)

    @cached_property
    def bounds(self) -> tuple[int, ...]:
        """The most entries that each head holds once it evicts, which it does at the end of a block."""
        return tuple(self.sinks + slots + self.window - 1 + self.block for slots in self.slots)

    def row_slots(self, tokens: int) -> int:
        """The most slots with which a head evicts half of what leaves its window, in a row of this many tokens."""
        return (tokens - self.window - self.sinks) // 2

    def scaled(self, share: float, tokens: int) -> "Budget":
        """For training: a share of the slots, in which every head evicts from early in a row of this many tokens."""
        most = self.row_slots(tokens)
        slots = tuple(min(round(slots * share), most) for slots in self.slots)
        block = min(max(self.block, tokens // MOST_ROW_BLOCKS), max(most // LEAST_EVICTIONS, 1))
        return replace(self, slots=slots, block=block, exact=0)

    def for_training(self, tokens: int, mean_slots: int) -> "Budget":
        """This budget if such a row evicts for half its length, or fits the window. Else a smaller one.

        `mean_slots` is the mean over all layers, so that they keep their proportions.
        """
        most = self.row_slots(tokens)
        if most < 1 or self.first_eviction <= self.sinks + self.window + most:
            return self
        return self.scaled(min(most / 2 / max(mean_slots, 1), 1), tokens)

    def full_sizes(self) -> tuple[int, ...]:
        """Segments that serve a row of any length."""
        return tuple(max(bound, self.first_eviction) for bound in self.bounds)

    def sizes(self, counts: Sequence[int], coarse: bool = False) -> tuple[int, ...]:
        """Segments for rows that have taken this many tokens. They are even until a row evicts.

        `coarse` sizes are powers of two, so that a compiled step meets few of them.
        """

        def rounded(count: int) -> int:
            return max(1 << (count - 1).bit_length(), LEAST_COARSE) if coarse else round_up(max(count, 1), GROWTH)

        young = [count for count in counts if count <= self.first_eviction]
        even = min(rounded(max(young)), self.first_eviction) if young else 0
        if len(young) == len(counts):
            return (even,) * len(self.slots)
        most = rounded(max(counts))
        return tuple(max(min(most, bound), even) for bound in self.bounds)

    def is_tidied_at(self, rank: Any) -> Any:
        """For a number, or for a tensor of them."""
        return (rank >= self.first_tidying) & (rank % self.block == 0)

    def until_tidying(self, count: int) -> int:
        """How many tokens a row can take before it is tidied again."""
        return max(self.first_tidying - count, self.block - count % self.block)

    def until_shift(self, count: int) -> int:
        """How many tokens a row can take before its positions shift again."""
        if count < self.first_shift:
            return self.first_shift - count
        return self.shift_period - (count - self.first_shift) % self.shift_period

    def last_shift(self, rank: int) -> int | None:
        """The latest boundary up to `rank` at which positions shift, if there is one."""
        if rank < self.first_shift:
            return None
        return rank - (rank - self.first_shift) % self.shift_period

    def pieces(self, counts: list[int], live_counts: list[int], length: int, span: Callable[[], int]) -> list[Piece]:
        """Cut a call's `length` tokens, for rows that hold `counts` and bring `live_counts` more.

        A piece that crosses boundaries has at most `span()` tokens, and ends before the next shift.
        """
        pieces: list[Piece] = []
        done = 0
        while done < length:
            ranks = [count + min(live, done) for count, live in zip(counts, live_counts, strict=True)]
            room = min(self.until_tidying(rank) for rank in ranks)
            between_boundaries = len(set(ranks)) == 1 and not self.is_tidied_at(ranks[0])
            if length - done <= room or between_boundaries:
                piece = Piece(min(length - done, room), crosses=False)
            else:
                active = [rank for rank, live in zip(ranks, live_counts, strict=True) if live > done]
                piece = Piece(min([length - done, span(), *map(self.until_shift, active)]), crosses=True)
            pieces.append(piece)
            done += piece.length
        return pieces
