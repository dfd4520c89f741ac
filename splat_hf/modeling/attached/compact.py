"""`compact`, the second of a decoder layer's two functions: it takes tokens across any number of boundaries at once.

1. The tokens that leave the window at these boundaries are scored.
2. At each boundary, each head keeps its best. The others are evicted, and returned for the splat memory.
3. Each block's queries read what survived its boundary, the window, and the block itself.

With no tokens it only tidies the rows that stand at a boundary. It changes nothing in place, and is differentiable.

Shapes: B rows, H key/value heads, Hq query heads, T tokens, S blocks of C tokens, P candidates of a head, W writes
of up to C evicted tokens, N entries of a row, D head width.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.attend import Read, merge
from ...ops.layout import is_readable, pick, upload
from ...ops.rotary import Rotary, turn
from ...ops.segments import DistanceBias, Partition, partition, read_segments
from ...ops.survivors import boundaries_survived, level_of, pack
from .layer import HostCall
from .schedule import Grid, Schedule, Writes, count_blocks, largest, may_hold, schedule, writes_of
from .state import Segments
from .tokens import Tokens, after_shift

# From plain keys and values [B, H, T, D] and their ranks [B, H, T], which are −1 for no token, to scores [B, H, T].
Score = Callable[[Tensor, Tensor, Tensor], Tensor]


class Evicted(NamedTuple):
    """The tokens that leave each head, by boundary and then by age. The places beyond a write's count hold filler."""

    keys: Tensor  # [B, H, W·C, D], plain
    values: Tensor  # [B, H, W·C, D]
    writes: Writes


class Compaction(NamedTuple):
    state: Segments  # after the last token, but with the splat memory as it was
    evicted: Evicted | None
    grid: Grid
    near: Read | None  # the queries' exact read, in the grid: [B, Hq, S·C, ·]


class Pool(NamedTuple):
    """A row's entries and its new tokens, end to end, and each head's candidates among them."""

    keys: Tensor  # [B, N + H·T, D], all rotated as the state's are
    values: Tensor
    positions: Tensor  # [B, N + H·T]
    shift: Tensor | None  # [B]: the state's, or None if the host's rotation stands
    candidates: Tensor  # [B, H, P]

    def positions_at(self, index: Tensor) -> Tensor:
        return self.positions.gather(1, index.flatten(1)).view(index.shape)

    def plain_keys(self, index: Tensor, rotary: Rotary | None) -> Tensor:
        """The keys at `index` [B, H, n], with their rotation taken off."""
        keys = pick(self.keys, index)
        if rotary is None:
            return keys
        return turn(keys, *rotary.undoing(rotary.angles(self.as_rotated(self.positions_at(index)))))

    def as_rotated(self, positions: Tensor) -> Tensor:
        """The positions [B, ·, ·] by which the keys that the host put at these are rotated."""
        return positions if self.shift is None else after_shift(positions, self.shift.view(-1, 1, 1))


class Contest(NamedTuple):
    """What the boundaries decide. It lies on the tokens' device."""

    levels: Tensor  # [B, H, P]
    survived: Tensor  # [B, H, P]: how many of the boundaries each candidate survives
    shifts: Tensor | None  # [B, S]: the shift in each block, or None if it stays as it was


def compact(
    state: Segments, tokens: Tokens, live_counts: Tensor, keep: Tensor, score: Score | None, call: HostCall
) -> Compaction:
    """Take the tokens, of which `live_counts` [B] are live. Each head keeps `keep` [H] tokens beyond the window."""
    blocks = count_blocks(state, tokens.length)
    has_tokens = torch.compiler.is_compiling() or tokens.length > 0
    times = schedule(state, live_counts, blocks, state.budget.block if has_tokens else 0, keep)
    grid = Grid.of(state, tokens.length, blocks)
    pool = _pool(state, tokens, times, grid, call.rotary)

    device = pool.keys.device
    levels = _levels(state, pool, times, tokens.length, score, call.rotary)
    survived = boundaries_survived(levels, upload(times.left, device), upload(keep, device), state.budget.sinks)
    contest = Contest(levels, survived, _shifts(state, pool, times))

    near = _read_blocks(state, tokens, pool, times, contest, grid, call) if has_tokens else None
    after = _state_after(state, live_counts, pool, times, contest, call.rotary)
    evicted = None
    if may_hold(times.evicted > 0):
        evicted = _evicted(
            pool, writes_of(times, state.budget, tokens.length), contest, state.budget.block, call.rotary
        )
    return Compaction(after, evicted, grid, near)


def is_shifted(state: Segments, rotary: Rotary | None) -> bool:
    """Whether new tokens must be rotated again, to stand where the state's keys do."""
    if rotary is None:
        return False
    return rotary.stretched is not None or may_hold(state.tidied >= state.budget.first_shift)


def _pool(state: Segments, tokens: Tokens, times: Schedule, grid: Grid, rotary: Rotary | None) -> Pool:
    rows, heads, length, _ = tokens.key.shape
    width = largest(torch.maximum(times.ends[:, :, -1], state.held), lambda: state.parts.longest + grid.size)
    candidates = _candidates(state, length, width)
    shift = state.shift if is_shifted(state, rotary) else None
    if not torch.compiler.is_compiling() and not length:
        return Pool(state.keys, state.values, state.positions, shift, candidates)
    key = tokens.shifted(shift, rotary)[1]
    positions = tokens.given_positions().int().expand(rows, length).repeat(1, heads)
    return Pool(
        keys=torch.cat([state.keys, *key.unbind(1)], dim=1),
        values=torch.cat([state.values, *tokens.value.unbind(1)], dim=1),
        positions=torch.cat([state.positions, positions], dim=1),
        shift=shift,
        candidates=candidates,
    )


def _candidates(state: Segments, length: int, width: int) -> Tensor:
    """Each head's entries and then its `length` new tokens, as places in the pool [B, H, P]. The rest is filler."""
    rows, heads = state.held.shape
    device = state.keys.device
    first_token = state.keys.shape[1] + length * torch.arange(heads, device=state.held.device).expand(rows, heads)
    numbers = torch.stack([state.held, first_token - state.held, first_token + length - 1])
    held, token_offset, last_token = upload(numbers, device).unsqueeze(3).unbind(0)
    candidate = torch.arange(width, device=device)
    entry = state.parts.edges[:heads].unsqueeze(1) + candidate
    return torch.where(candidate < held, entry, torch.minimum(candidate + token_offset, last_token))


@torch.no_grad()
def _levels(
    state: Segments, pool: Pool, times: Schedule, length: int, score: Score | None, rotary: Rotary | None
) -> Tensor:
    """Each candidate's level [B, H, P]: the one that it has, or a new one if it leaves the window now."""
    budget = state.budget
    entries = pool.candidates.clamp_max(state.levels.shape[1] - 1)
    levels = state.levels.gather(1, entries.flatten(1)).view(entries.shape)
    leaving = times.scored[:, -1] - state.scored
    most = largest(leaving, lambda: max(budget.first_eviction, budget.window + budget.block) + length)
    if score is None or not may_hold(leaving > 0):
        return levels

    device = levels.device
    number = torch.arange(most, device=device)
    first_unscored = upload(state.scored.unsqueeze(1) - times.missing, device).unsqueeze(2)
    index = pool.candidates.gather(2, (first_unscored + number).clamp_max(levels.shape[2] - 1))
    first_rank, count = upload(torch.stack([state.scored, leaving]), device).view(2, -1, 1, 1)
    ranks = (first_rank + number).masked_fill(number >= count, -1).expand_as(index)
    new_levels = level_of(score(pool.plain_keys(index, rotary), pick(pool.values, index), ranks))
    among_new = torch.arange(levels.shape[2], device=device) - first_unscored
    return torch.where(among_new < 0, levels, new_levels.gather(2, among_new.clamp(0, most - 1)))


def _shifts(state: Segments, pool: Pool, times: Schedule) -> Tensor | None:
    """At a shift, the boundary's own position moves back to half the teacher's length."""
    budget = state.budget
    if budget.length is None or not may_hold(times.shifts):
        return None
    device = pool.keys.device
    last_before = (times.boundaries - 1 - times.missing[:, :1]).clamp_min(0)
    position = pool.positions_at(pool.candidates[:, 0].gather(1, upload(last_before, device))) + 1
    wanted = (position - (budget.first_shift - budget.shift_period)) * upload(times.shifts, device)
    return torch.maximum(wanted.long().cummax(dim=1)[0], state.shift.unsqueeze(1))


def _gather_keys(pool: Pool, index: Tensor, shifts: Tensor | None, rotary: Rotary | None) -> Tensor:
    """The keys at `index` [B, S, n], rotated for each block's own shift [B, S]."""
    keys = pick(pool.keys, index)
    if shifts is None or rotary is None:
        return keys
    positions = pool.positions_at(index)
    moved = after_shift(positions, shifts.unsqueeze(2)) - pool.as_rotated(positions)
    return turn(keys, *rotary.angles(moved))


def _held_in_blocks(state: Segments, pool: Pool, times: Schedule, contest: Contest) -> tuple[Tensor, Partition]:
    """What each block's queries read, as entries of the pool [B, S, ·], and how those are cut into heads."""
    rows, heads, blocks = times.ends.shape
    device = pool.keys.device
    sizes = state.parts.sizes  # a trace gives the state its full sizes
    if is_readable(times.ends):
        sizes = tuple((times.ends - times.evicted).amax(dim=(0, 2)).tolist())
    parts = partition(sizes, rows * blocks, state.count.device, device)
    candidate = torch.arange(pool.candidates.shape[2], device=device)
    survives = contest.survived.unsqueeze(2) > torch.arange(blocks, device=device).unsqueeze(1)
    visible = survives & (candidate < upload(times.ends, device).unsqueeze(3))
    return pack(visible, pool.candidates, parts.edges[:heads], sum(sizes)), parts


def _read_blocks(
    state: Segments, tokens: Tokens, pool: Pool, times: Schedule, contest: Contest, grid: Grid, call: HostCall
) -> Read:
    """Each block is one row of `read_segments`."""
    rows, _, blocks = times.ends.shape
    index, parts = _held_in_blocks(state, pool, times, contest)
    query, positions = _queries_in_grid(state, tokens, contest.shifts, grid, call.rotary)
    bias = None
    if call.bias is not None:
        in_blocks = positions().reshape(rows * blocks, state.budget.block)
        bias = DistanceBias(call.bias, pool.positions_at(index).flatten(0, 1), in_blocks)
    read = read_segments(
        query.unflatten(2, (blocks, state.budget.block)).transpose(1, 2).flatten(0, 1),
        _gather_keys(pool, index, contest.shifts, call.rotary).flatten(0, 1),
        pick(pool.values, index).flatten(0, 1),
        parts,
        upload((times.ends - times.evicted).transpose(1, 2).flatten(0, 1).int().contiguous(), query.device),
        call.softmax,
        bias,
    )
    near = _in_grid(read[0], rows, blocks), _in_grid(read[1], rows, blocks)
    if tokens.extra is None:
        return near
    return merge(near, (grid.spread(tokens.extra[0]), grid.spread(tokens.extra[1])))


def _in_grid(x: Tensor, rows: int, blocks: int) -> Tensor:
    """[B·S, Hq, C, W] to [B, Hq, S·C, W]."""
    return x.unflatten(0, (rows, blocks)).transpose(1, 2).flatten(2, 3)


def _queries_in_grid(
    state: Segments, tokens: Tokens, shifts: Tensor | None, grid: Grid, rotary: Rotary | None
) -> tuple[Tensor, Callable[[], Tensor]]:
    """The queries [B, Hq, S·C, D], rotated for their block's shift, and what gives their positions [B, S·C]."""

    def positions() -> Tensor:
        by_row = tokens.given_positions().expand(tokens.key.shape[0], -1)
        return grid.spread(by_row[:, None, :, None])[:, 0, :, 0]

    if shifts is None or rotary is None:
        query = tokens.shifted(state.shift if is_shifted(state, rotary) else None, rotary)[0]
        return grid.spread(query), positions
    given = positions()
    targets = after_shift(given, shifts.repeat_interleave(state.budget.block, dim=1))
    cos, sin = rotary.moving(given, targets)
    return turn(grid.spread(tokens.query), cos.unsqueeze(1), sin.unsqueeze(1)), positions


def _evicted(pool: Pool, writes: Writes, contest: Contest, block: int, rotary: Rotary | None) -> Evicted:
    rows, heads, blocks = writes.first_places.shape
    device = pool.keys.device
    leaves = contest.survived.unsqueeze(2) == torch.arange(blocks, device=device).unsqueeze(1)
    # Places count from 1 here. A candidate that never leaves goes to place 0, which is then cut off.
    places = ((leaves.cumsum(dim=3) + upload(writes.first_places, device).unsqueeze(3)) * leaves).sum(dim=2)
    index = places.new_zeros(rows, heads, 1 + writes.counts.shape[2] * block).scatter(2, places, pool.candidates)
    index = index[:, :, 1:].contiguous()
    return Evicted(pool.plain_keys(index, rotary), pick(pool.values, index), writes)


def _state_after(
    state: Segments, live_counts: Tensor, pool: Pool, times: Schedule, contest: Contest, rotary: Rotary | None
) -> Segments:
    """What survived the last boundary, and the tokens since."""
    rows, heads, width = pool.candidates.shape
    device = pool.keys.device
    count = state.count + live_counts
    parts = state.parts
    if is_readable(count) and bool(live_counts.any()):
        parts = partition(state.budget.sizes(count.tolist()), rows, count.device, device)
    ends = state.held + live_counts.unsqueeze(1)
    arrived = torch.arange(width, device=device) < upload(ends, device).unsqueeze(2)
    held = arrived & (contest.survived == times.ends.shape[2])
    numbers = torch.arange(heads * width, device=device).view(heads, width).expand(rows, heads, width)
    chosen = pack(held.unsqueeze(2), numbers, parts.edges[:heads], sum(parts.sizes)).squeeze(1)
    index = pool.candidates.flatten(1).gather(1, chosen)
    shifts = None if contest.shifts is None else contest.shifts[:, -1:]
    return Segments(
        state.budget,
        parts,
        keys=_gather_keys(pool, index.unsqueeze(1), shifts, rotary).squeeze(1),
        values=pick(pool.values, index),
        levels=contest.levels.flatten(1).gather(1, chosen),
        positions=pool.positions_at(index),
        memory=state.memory,
        shift=state.shift if shifts is None else shifts.squeeze(1).clone(),
        count=count,
        scored=times.scored[:, -1].clone(),
        tidied=torch.maximum(times.boundaries[:, -1], state.tidied),
        held=ends - times.evicted[:, :, -1],
    )
