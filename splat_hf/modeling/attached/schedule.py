"""The blocks that a run of tokens falls into, and how many tokens each head holds and evicts at their boundaries.

All of it follows from the counts, and not from what the tokens are. So it is worked out on the host, and every size is
known without a wait for the device. A trace has no values to read, and takes a bound for each size instead.

Shapes: B rows, H key/value heads, S blocks, C tokens of a block, T tokens, W writes to the splat memory.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...ops.layout import is_readable, take, upload
from .budget import Budget
from .state import Segments


class Schedule(NamedTuple):
    """A head's *candidates* are the tokens that it holds, followed by the new ones. All this lies beside the counts."""

    boundaries: Tensor  # [B, S]: the rank at which each block starts. A row that runs out of tokens repeats its last
    scored: Tensor  # [B, S]: the tokens of the document that have left the window by then
    shifts: Tensor  # bool [B, S]: whether positions shift there
    missing: Tensor  # [B, H]: the tokens evicted before this call, so a late token's rank less its candidate's number
    left: Tensor  # [B, H, S]: the candidates that have left the window at each boundary
    evicted: Tensor  # [B, H, S]: how many of those have been evicted by then
    ends: Tensor  # [B, H, S]: the candidates up to the end of each block


def largest(numbers: Tensor, bound: Callable[[], int]) -> int:
    """The greatest of some counts or, in a trace, a bound on it."""
    return int(numbers.max()) if is_readable(numbers) else bound()


def may_hold(condition: Tensor) -> bool:
    """Whether a condition on the counts holds anywhere. In a trace it may."""
    return bool(condition.any()) if is_readable(condition) else True


def count_blocks(state: Segments, length: int) -> int:
    """The blocks that `length` tokens touch."""
    block = state.budget.block
    return max(largest((state.count % block + length + block - 1) // block, lambda: _most_blocks(length, block)), 1)


def _most_blocks(length: int, block: int) -> int:
    """One quotient, with nothing added to it: a tracer cannot prove that a sum divides its own multiples."""
    return length if block == 1 else (length + 2 * block - 1) // block


def schedule(state: Segments, live_counts: Tensor, blocks: int, block_tokens: int, keep: Tensor) -> Schedule:
    """For rows that take `live_counts` [B] tokens, in heads that `keep` [H] tokens beyond the window."""
    budget = state.budget
    count = state.count.unsqueeze(1)
    last_rank = count + (live_counts.unsqueeze(1) - 1).clamp_min(0)
    block_numbers = count // budget.block + torch.arange(blocks, device=count.device)
    boundaries = torch.minimum(block_numbers, last_rank // budget.block) * budget.block

    evicts = boundaries >= budget.first_eviction
    scored = torch.maximum((boundaries - budget.window + 1) * evicts, state.scored.unsqueeze(1))
    beyond = boundaries - budget.first_shift
    shifts = (beyond >= 0) & (beyond % budget.shift_period == 0) & (boundaries > state.tidied.unsqueeze(1))

    missing = count - state.held
    left = scored.unsqueeze(1) - missing.unsqueeze(2)
    evicted = (left - keep.unsqueeze(1)).clamp_min(0)
    ends = (boundaries + block_tokens).unsqueeze(1) - missing.unsqueeze(2)
    return Schedule(boundaries, scored, shifts, missing, left, evicted, ends)


class Writes(NamedTuple):
    """Evicted tokens reach the splat memory in *writes* of up to C. Only a head's first eviction needs several."""

    counts: Tensor  # [B, H, W]: the tokens of each write
    first_places: Tensor  # [B, H, S]: where each boundary's tokens start, among the W·C places
    ages: Tensor  # [B, H, S, 1 + W]: the tokens written since the call began, and since each write. Negative: not yet


def writes_of(times: Schedule, budget: Budget, length: int) -> Writes:
    """For a call of `length` tokens."""
    block, blocks = budget.block, times.evicted.shape[2]
    by_boundary = times.evicted - pad(times.evicted, (1, 0))[:, :, :blocks]
    needed = (by_boundary + block - 1) // block
    first_writes = needed.cumsum(dim=2) - needed
    total = largest(needed.sum(dim=2), lambda: _most_blocks(length + budget.first_eviction, block))
    # Each boundary fills the writes from its first on, until it has no token left.
    number = torch.arange(total, device=needed.device) - first_writes.unsqueeze(3)
    counts = ((by_boundary.unsqueeze(3) - number * block).clamp(0, block) * (number >= 0)).sum(dim=2)
    ages = times.evicted.unsqueeze(3) - pad(counts.cumsum(dim=2), (1, 0)).unsqueeze(2)
    return Writes(counts, first_writes * block, ages)


class Grid(NamedTuple):
    """Moves tokens to their places in whole blocks, and back. The other places hold finite filler."""

    length: int  # T
    size: int  # S·C
    offsets: Tensor | None  # [B, 1], on the tokens' device: each row's place in its first block. None if all are 0

    @classmethod
    def of(cls, state: Segments, length: int, blocks: int) -> "Grid":
        offsets = state.count.unsqueeze(1) % state.budget.block
        size = blocks * state.budget.block
        return cls(length, size, upload(offsets, state.keys.device) if may_hold(offsets > 0) else None)

    def spread(self, x: Tensor) -> Tensor:
        """[B, n, T, W] to [B, n, S·C, W]."""
        if self.offsets is not None:
            token = torch.arange(self.size, device=x.device) - self.offsets
            return take(x, token.clamp(0, self.length - 1))
        return x if self.size == self.length else pad(x, (0, 0, 0, self.size - self.length))

    def collect(self, x: Tensor) -> Tensor:
        """[B, n, S·C, W] to [B, n, T, W]."""
        if self.offsets is not None:
            return take(x, torch.arange(self.length, device=x.device) + self.offsets)
        return x if self.size == self.length else x[:, :, : self.length]
