"""Index arithmetic that lets the window and the splat memory ignore padding and respect documents.

Live tokens are first moved to the front of their row. A token's *rank* then counts the tokens before it in its
document, and says everything: a query of rank r sees min(r + 1, W) window tokens, and pushes the token W places back
out of the window and into the splat memory, unless that one is a sink or belongs to an earlier document.

The cache keeps S + W *slots*: rank j sits in slot j if it is a sink, and else in the ring, at S + (j − S) mod W.
A prompt reads from a *pool*, the slots followed by its own tokens.

Shapes: B batch, T tokens, W window, S sinks, N blocks of C queries.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 32


class PromptPlan(NamedTuple):
    block_keys: Tensor  # [B, N, S + W - 1 + C]: the pool entries that each block of queries may see
    block_bias: Tensor  # [B, N, C, S + W - 1 + C]: 0 where a query does see one, and else -inf
    leaving: Tensor  # [B, T]: the pool entry that each query pushes out of its window
    writes: Tensor  # bool [B, T]: whether that entry is written to the memory, which the query then reads
    starts: Tensor  # bool [B, T]
    slots: Tensor  # [B, S + W]: the pool entries that the cache keeps
    document_length: Tensor  # [B]: the tokens of the last document so far


class StepPlan(NamedTuple):
    slot: Tensor  # [B, 1, 1, 1]: where the new token goes, which is where the leaving token is
    bias: Tensor  # [B, 1, 1, S + W]
    writes: Tensor  # [B, 1, 1, 1]: 1 or 0
    log_writes: Tensor  # [B, 1, 1, 1]: 0 or -inf
    fades: Tensor  # [B, 1, 1, 1]: 1 where the memory is kept and written to, which is when it decays
    keeps: Tensor  # [B, 1, 1, 1]: 0 where a new document clears the memory
    document_length: Tensor  # [B]


class Layout:
    """The padding and the document starts of one call's tokens, and what the layers derive from them in common.

    Args:
        live: bool [B, T], or None if no token is padding.
        starts: bool [B, T], true at position 0, or None if the tokens continue one document.
    """

    def __init__(
        self, batch: int, length: int, device: torch.device, live: Tensor | None = None, starts: Tensor | None = None
    ) -> None:
        self.batch, self.length, self.device, self.live = batch, length, device, live
        self.starts = starts if starts is None or live is None else starts & live
        self.prompt_plans: dict[tuple[int, ...], PromptPlan] = {}
        self.step_plans: dict[tuple[int, int], StepPlan] = {}
        self.unrotation: Tensor | None = None
        self.order = self.places = None
        if live is not None and length > 1:
            self.order = (~live).to(torch.uint8).argsort(dim=1, stable=True)
            self.places = self.order.argsort(dim=1)

    def first(self, count: int) -> "Layout":
        """The layout of the first `count` tokens."""
        if count == self.length:
            return self
        live, starts = (None if x is None else x[:, :count] for x in (self.live, self.starts))
        return Layout(self.batch, count, self.device, live, starts)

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

    def compact_flags(self, flags: Tensor | None, default: bool) -> Tensor:
        if flags is None:
            return torch.full((self.batch, self.length), default, device=self.device)
        return flags if self.order is None else flags.gather(1, self.order)

    def prompt_plan(self, span: slice, count: Tensor, window: int, sinks: int, reach: int | None) -> PromptPlan:
        """The plan for the compacted tokens in `span`, after `count` [B] tokens of the current document."""
        key = (span.start, span.stop, window, sinks)
        if key not in self.prompt_plans:
            live, starts = self.compact_flags(self.live, True), self.compact_flags(self.starts, False)
            self.prompt_plans[key] = _plan_prompt(live[:, span], starts[:, span], count, window, sinks, reach)
        return self.prompt_plans[key]

    def step_plan(self, count: Tensor, window: int, sinks: int, reach: int | None) -> StepPlan:
        if (window, sinks) not in self.step_plans:
            live, starts = self.compact_flags(self.live, True), self.compact_flags(self.starts, False)
            self.step_plans[window, sinks] = _plan_step(live[:, 0], starts[:, 0], count, window, sinks, reach)
        return self.step_plans[window, sinks]


def take(x: Tensor, index: Tensor) -> Tensor:
    """x [B, H, L, D] at the tokens `index` [B, ...], as [B, H, ..., D]. Whole rows copy faster than `gather`."""
    batch, heads, length, width = x.shape
    rows = torch.arange(batch * heads, device=x.device).view(batch, heads, 1) * length + index.flatten(1).unsqueeze(1)
    return x.reshape(-1, width).index_select(0, rows.flatten()).view(batch, heads, *index.shape[1:], width)


def as_bias(visible: Tensor) -> Tensor:
    return torch.where(visible, 0.0, -torch.inf).float()


def _slot_of(rank: Tensor, window: int, sinks: int) -> Tensor:
    return torch.where(rank < sinks, rank, sinks + (rank - sinks) % max(window, 1)).clamp_min(0)


def _plan_prompt(live: Tensor, starts: Tensor, count: Tensor, window: int, sinks: int, reach: int | None) -> PromptPlan:
    batch, length = live.shape
    count = count.unsqueeze(1)

    def steps(first: int, end: int) -> Tensor:
        return torch.arange(first, end, device=live.device)

    def pool_entry(token: Tensor) -> Tensor:
        """For token indices [B, n], which are negative for cached tokens."""
        return torch.where(
            token < 0, _slot_of(count + token, window, sinks), sinks + window + token.clamp_max(length - 1)
        )

    token = steps(0, length).expand(batch, length)
    origin = torch.where(starts, token, -count).cummax(dim=1).values  # where each token's document began
    rank = token - origin

    # A block no longer than the window has one set of sinks: a document that begins inside it needs none yet.
    size = max(min(BLOCK, window, length), 1)
    block_rank = pad(rank, (0, -length % size)).view(batch, -1, size, 1)
    block_first = steps(0, block_rank.shape[1]).view(1, -1, 1) * size
    offsets, sink_ranks = steps(1 - max(window, 1), size), steps(0, sinks)
    seen = torch.cat([origin[:, ::size, None] + sink_ranks, (block_first + offsets).expand(batch, -1, -1)], dim=2)
    distance, sink_distance = steps(0, size).unsqueeze(1) - offsets, block_rank - sink_ranks
    sees_sink = sink_distance >= window if reach is None else (sink_distance >= window) & (sink_distance < reach)
    sees_recent = (distance >= 0) & (distance < window) & (distance <= block_rank)

    last_origin = origin[:, -1:]
    total = live.sum(dim=1, keepdim=True) - last_origin
    slot = steps(0, sinks + window)
    slot_rank = torch.where(slot < sinks, slot, total - 1 - (total - 1 - slot) % max(window, 1))
    return PromptPlan(
        block_keys=pool_entry(seen.flatten(1)).view_as(seen),
        block_bias=as_bias(torch.cat([sees_sink, sees_recent], dim=3)),
        leaving=pool_entry(token - window),
        writes=live & (rank >= window + sinks),
        starts=starts,
        slots=pool_entry(last_origin + slot_rank),
        document_length=total.squeeze(1),
    )


def _plan_step(live: Tensor, starts: Tensor, count: Tensor, window: int, sinks: int, reach: int | None) -> StepPlan:
    rank = count * ~starts
    slot = torch.arange(sinks + window, device=live.device)
    visible = slot <= rank.unsqueeze(1)
    if reach is not None:
        visible = visible & ((slot >= sinks) | (rank.unsqueeze(1) - slot < reach))
    writes = live & (rank >= window + sinks)
    return StepPlan(
        slot=_slot_of(rank, window, sinks).view(-1, 1, 1, 1),
        bias=as_bias(visible)[:, None, None],
        writes=writes.float().view(-1, 1, 1, 1),
        log_writes=as_bias(writes).view(-1, 1, 1, 1),
        fades=(writes & ~starts).float().view(-1, 1, 1, 1),
        keeps=(~starts).float().view(-1, 1, 1, 1),
        document_length=rank + live,
    )
