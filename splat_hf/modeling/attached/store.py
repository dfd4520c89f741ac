"""The tokens that a decoder layer holds exactly, and how a prompt and a step read and update them.

Heads differ a hundredfold in slots, so the state lays their entries end to end, N in all, in no order within a head:

    keys, values [B, N, D]    a key is rotated by its position until it is `cap` tokens old, and unrotated from then on
    ranks [B, N]              the token's number in its document; −NEVER where no token is
    levels [B, N]             see `ops.slots`; set as the token leaves the window
    positions [B, N]
    count [B]                 the tokens of the current document

The tokens that will leave the window during the next few steps are all held already. So one `plan` settles the
evictions of those steps, by the contest that a prompt uses, and a step only writes its token and reads.

Shapes: B batch, H key/value heads, G query heads for each, T tokens, D head width.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...ops.attend import Read, attend, by_distance, hiding, merge
from ...ops.layout import inverse, places_of
from ...ops.precision import state_dtype
from ...ops.rotary import Rotary, turn
from ...ops.slots import NEVER, evictions, level_of, pick, read_entries, standing_of
from ..cache import State
from .layer import HostCall

CPU_BLOCK, DEVICE_BLOCK = 192, 1024  # queries that read one gathering of keys
GROWTH = 32  # tokens by which a state that is not yet full grows at a time
BLANKS = {"keys": 0, "values": 0, "ranks": -NEVER, "levels": 0, "positions": 0}
Score = Callable[[Tensor, Tensor, Tensor], Tensor] | None


class Tokens(NamedTuple):
    """Compacted, unrotated tokens. The last three are [B, T]; None means all live, no start, and ranks as positions."""

    query: Tensor
    key: Tensor
    value: Tensor
    extra: Tensor | None  # [B, H·G, T, D + 1]: the output and logsumexp of `HostCall.extra`
    live: Tensor | None
    starts: Tensor | None
    positions: Tensor | None


class Evicted(NamedTuple):
    key: Tensor  # [B, H, T, D]: the unrotated key that each query evicts
    value: Tensor
    writes: Tensor  # bool [B, H, T]: whether it evicts one


@dataclass
class Store:
    window: int
    sinks: int
    slots: list[int]  # of each head
    cap: int | None = None  # a key further back than this is scored as if it stood there
    reach: int | None = None  # how far back the host's layer sees, if not all the way

    def room(self, tokens: int = NEVER) -> list[int]:
        """Each head's entries after that many tokens."""
        return [min(self.sinks + slots + self.window, tokens + -tokens % GROWTH) for slots in self.slots]

    def horizon(self, end: int, short: bool) -> int:
        """The steps that one plan covers, from the one that makes `end` tokens: the state must not grow meanwhile."""
        return min(self.window, GROWTH // (4 if short else 1), NEVER if end >= max(self.room()) else 1 + -end % GROWTH)

    def empty(self, value: Tensor) -> State:
        batch, width = value.shape[0], value.shape[-1]
        state = {name: value.new_zeros(batch, 0, width) for name in ("keys", "values")}
        state |= {name: value.new_zeros(batch, 0, dtype=torch.int32) for name in ("ranks", "levels", "positions")}
        return state | {"count": value.new_zeros(batch, dtype=torch.long)}

    def with_room(self, state: State, seen: int, tokens: int) -> State:
        """The state after `seen` tokens, with empty entries added if it could not hold this many."""
        if state["ranks"].shape[1] == sum(self.room()):
            return state
        held, wanted = self.room(seen if state["ranks"].shape[1] else 0), self.room(tokens)
        if state["ranks"].shape[1] != sum(held):
            raise ValueError("This cache was filled with another window or other slots. Start from an empty cache.")
        if held == wanted:
            return state
        parts = {name: zip(state[name].split(held, dim=1), wanted, strict=True) for name in BLANKS}
        return state | {name: torch.cat([_filled(name, *x) for x in xs], dim=1) for name, xs in parts.items()}

    def _entries(self, tokens: Tokens, count: Tensor, rotary: Rotary | None) -> tuple[State, Tensor]:
        """New tokens as entries [B, H, T, ·], and the count after them."""
        token = torch.arange(tokens.key.shape[2], device=count.device)
        first = -count if tokens.starts is None else torch.where(tokens.starts, token, -count).cummax(1)[0]
        rank = token - first
        positions = rank if tokens.positions is None else tokens.positions
        keys = tokens.key if rotary is None else turn(tokens.key, *rotary.angles(positions.unsqueeze(1)))
        numbers = {"ranks": rank, "levels": rank, "positions": positions}
        entries = {name: x.int().unsqueeze(1).expand(keys.shape[:3]) for name, x in numbers.items()}
        padding = 0 if tokens.live is None else (~tokens.live).sum(dim=1)
        return entries | {"keys": keys, "values": tokens.value}, rank[:, -1] + 1 - padding

    def fill(self, tokens: Tokens, state: State, score: Score, rotary: Rotary | None) -> State:
        """The state after first tokens that every head has room for, all of one document."""
        new, count = self._entries(tokens, state["count"].unsqueeze(1), rotary)
        rank, taken, room = new["ranks"], count.view(-1, 1, 1), self.room(tokens.key.shape[2])
        left = torch.where(rank < taken - self.window, rank, -1)
        new["levels"] = level_of(score and score(tokens.key, tokens.value, left), rank, self.sinks)
        new["ranks"] = torch.where(rank < taken, rank, -NEVER)
        parts = {name: zip(x.unbind(1), room, strict=True) for name, x in new.items()}
        entries = {name: torch.cat([_filled(name, *x) for x in xs], 1) for name, xs in parts.items()}
        return state | entries | {"count": count}

    def _contest(
        self, pool: State, born: Tensor, sizes: list[int], length: int, plain: Any, score: Score, document: Any = None
    ) -> tuple[Tensor, Tensor]:
        """The entry that each query evicts [B, H, T], and the query that evicts each entry. Updates the dict's levels.

        Args:
            born: [B, N], each entry's token, counted from the first query.
            plain: gives the unrotated keys of some entries.
            document: [B, N], if there are several. Earlier ones give way as empty entries do.
        """
        arrival, batch = born + self.window, born.shape[0]
        leaving, due, cell = by_query(arrival, sizes, length)
        rank = torch.where(leaving < 0, -1, pool["ranks"].gather(1, leaving[:, 0].clamp_min(0)).unsqueeze(1))
        worth = score and score(plain(leaving.clamp_min(0)), pick(pool["values"], leaving.clamp_min(0)), rank)
        levels = level_of(worth, rank, self.sinks).flatten(1).gather(1, cell)
        pool["levels"] = torch.where(due, levels, pool["levels"])
        standing = standing_of(pool["levels"], pool["ranks"])
        if document is not None:
            standing = inverse(standing.argsort(dim=1)) + document * born.shape[1]
        # With a head as a row. Each is filled up with entries that never arrive, so a tracer treats them all alike.
        widest = sizes[0] + max([size - sizes[0] for size in sizes]) + 1
        rows = ([pad(y, (0, widest - y.shape[1]), value=NEVER) for y in x.split(sizes, 1)] for x in (standing, arrival))
        standing, arrival = (torch.cat(x) for x in rows)
        victims = evictions(standing, arrival, length).unflatten(0, (len(sizes), batch))
        victims = torch.stack([x + sum(sizes[:head]) for head, x in enumerate(victims.unbind())], dim=1)
        now = torch.arange(length, device=born.device).expand_as(victims)
        return victims, torch.full_like(born, NEVER).scatter(1, victims.flatten(1), now.flatten(1))

    def _writes(self, rank: Tensor, live: Tensor | None) -> Tensor:
        writes = torch.stack([rank >= capacity for capacity in self.room()], dim=1)
        return writes if live is None else writes & live.unsqueeze(1)

    def prompt(
        self, tokens: Tokens, state: State, seen: int, end: int, score: Score, call: HostCall
    ) -> tuple[Read, Evicted, State]:
        """Take T tokens: a document has at most `seen` before them, and `end` with them. `state` is not changed."""
        (batch, heads, length, _), count, rotary = tokens.key.shape, state["count"].unsqueeze(1), call.rotary
        cap = self.cap if self.cap is not None and rotary is not None and end > self.cap else None
        empty, state, room = not state["ranks"].shape[1], self.with_room(state, seen, end), self.room(end)
        new, after = self._entries(tokens, count, rotary)

        def joined(held: Tensor, new: Tensor) -> Tensor:
            return torch.cat([x for pair in zip(held.split(room, 1), new.unbind(1), strict=True) for x in pair], dim=1)

        pool, sizes = {name: joined(state[name], new[name]) for name in BLANKS}, [size + length for size in room]
        born, token = state["ranks"] - count, torch.arange(length, device=count.device)
        plain = state["keys"] if empty else self._unrotated(state["keys"], state["positions"], born, rotary)
        plain = pool["keys"] if rotary is None else joined(plain, tokens.key)
        born = joined(born, token.expand(batch, heads, -1))
        until, document = born + (self.reach or NEVER), None
        if tokens.starts is not None and not (empty and call.layout.is_one_document):
            starts, following = tokens.starts.expand(batch, -1), (born + 1).clamp_min(0)
            ends = pad(torch.where(starts, token, NEVER), (0, 1), value=NEVER).flip(1).cummin(dim=1)[0].flip(1)
            until, document = until.minimum(ends.gather(1, following)), pad(starts.cumsum(1), (1, 0))
            document = document.gather(1, following)
        victims, gone = self._contest(pool, born, sizes, length, lambda x: pick(plain, x), score, document)
        until = until.minimum(gone)

        def read(keys: Tensor, angle: Tensor, since: Tensor, until: Tensor) -> Read:
            query = tokens.query if rotary is None else turn(tokens.query, *rotary.query_angles(angle))
            block = CPU_BLOCK if keys.is_cpu and not torch.compiler.is_compiling() else DEVICE_BLOCK
            entries = (x.split(sizes, dim=1) for x in (keys, pool["values"], torch.stack([since, until], dim=2)))
            tables = [None] * heads if call.bias is None else call.bias.chunk(heads)
            parts: Any = zip(query.chunk(heads, dim=1), *entries, room, tables, strict=True)
            reads = [read_entries(*part, block, call.softmax) for part in parts]  # type: ignore[call-arg]
            output, log_total = (torch.cat(x, dim=2).transpose(1, 2) for x in zip(*reads, strict=True))
            return output, log_total

        near = read(pool["keys"], new["positions"][:, :1], born, until if cap is None else until.minimum(born + cap))
        taken = length if tokens.live is None else tokens.live.sum(dim=1, keepdim=True)
        kept = inverse(places_of((gone >= taken) & (born < taken)))[:, : sum(room)]
        if document is not None:
            pool["ranks"] = torch.where(document == document[:, -1:], pool["ranks"], -NEVER)
        state = state | {name: pick(x, kept) if x.ndim > 2 else x.gather(1, kept) for name, x in pool.items()}
        if cap is not None:  # only: not tabled
            near = merge(near, read(plain, token.new_full([1], cap), born + cap, until))
            old = (born.gather(1, kept) < taken - cap).unsqueeze(2)
            state["keys"] = torch.where(old, pick(plain, kept), state["keys"])
        writes = self._writes(new["ranks"][:, 0], tokens.live)
        return near, Evicted(pick(plain, victims), pick(pool["values"], victims), writes), state | {"count": after}

    def _unrotated(self, keys: Tensor, positions: Tensor, born: Tensor, rotary: Rotary | None) -> Tensor:
        return keys if rotary is None else turn(keys, *rotary.angles(-positions * (born >= -(self.cap or NEVER))))

    def plan(
        self, state: State, end: int, steps: int, live: Tensor | None, score: Score, rotary: Rotary | None
    ) -> tuple[State, Tensor, Tensor]:
        """For up to a window of steps: the entries [B, H, T] that they touch, and their `Evicted` keys and writes."""
        count, sizes, pool = state["count"].unsqueeze(1), self.room(end), dict(state)
        born, now = state["ranks"] - count, torch.arange(steps, device=count.device)

        def plain(entries: Tensor) -> Tensor:
            positions, when = (x.gather(1, entries.flatten(1)).view_as(entries) for x in (state["positions"], born))
            return self._unrotated(pick(state["keys"], entries), positions, when, rotary)

        victims, gone = self._contest(pool, born, sizes, steps, plain, score)
        state["levels"].copy_(pool["levels"])
        plan = {"place": victims}
        if self.cap is not None and rotary is not None and end + steps - 1 > self.cap:  # only: not tabled
            # The key that reaches the cap, or else the victim's, which is about to be overwritten.
            aged = by_query(torch.where(born + self.cap < gone, born + self.cap, -1), sizes, steps)[0]
            plan["aged"] = torch.where(aged < 0, victims, aged)
        return plan, plain(victims), self._writes(count + now, live)

    def step(self, tokens: Tokens, state: State, end: int, plan: State, call: HostCall) -> tuple[Read, Tensor]:
        """One step of a plan, in place. Returns its read [B, H, G, ·] and the evicted values [B, H, D]."""
        query, key, value, _, live, _, positions = tokens
        (batch, heads, _, width), rank = key.shape, state["count"].unsqueeze(1)
        keys, values, ranks, place = state["keys"], state["values"], state["ranks"], plan["place"]
        query, groups, far = query.view(batch, heads, -1, width), query.shape[1] // heads, "aged" in plan
        positions = rank if positions is None else positions
        rows = call.layout.once("rows", lambda: torch.arange(batch, device=key.device).unsqueeze(1))

        def put(entries: Tensor, index: Tensor, new: Tensor) -> None:
            if live is not None:
                new = torch.where(live if new.ndim == 2 else live.unsqueeze(2), new, entries[rows, index])
            entries.index_put_((rows, index), new)  # for `scatter_`, Inductor would copy all the entries

        if (rotary := call.rotary) is not None:  # only: not tabled
            cap = self.cap if far else None  # then each query reads twice: the near keys, and those at the cap
            angles = call.layout.once((groups, cap), lambda: _step_angles(rotary, positions, groups, cap))
            turned = turn(torch.cat([query] * (1 + far) + [key], dim=2), *angles)
            query, key = turned.split_with_sizes([groups * (1 + far), 1], dim=2)
            if (aged := plan.get("aged")) is not None:
                put(keys, aged, turn(keys[rows, aged], *rotary.angles(-state["positions"][rows, aged])))
        evicted, value = values[rows, place], value.squeeze(2)
        put(keys, place, key.squeeze(2))
        # The `where` changes nothing, but keeps Inductor from moving the read after the write, which takes a copy.
        put(values, place, value.where(place.unsqueeze(2) >= 0, evicted) if torch.compiler.is_compiling() else value)
        # The layers of a model hold the same documents.
        numbers = call.layout.once(heads, lambda: [x.int().expand(batch, heads) for x in (rank, positions)])
        put(ranks, place, numbers[0])
        put(state["positions"], place, numbers[1])
        state["count"].add_(1 if live is None else live.squeeze(1))
        sizes, bias = self.room(end), ranks.clamp_max(0).to(state_dtype(query)).view(batch, 1, 1, -1)  # 0, or −NEVER
        if far or self.reach or call.bias is not None:
            age = (numbers[0][:, :1] - ranks).view_as(bias)
            near, visible = age < (self.cap if far else NEVER), age < (self.reach or NEVER)  # type: ignore[operator]
            bias = hiding(torch.cat([near] * groups + [visible & ~near] * groups, dim=2) if far else visible, query)
        if call.bias is not None:  # only: irregular
            parts = zip(call.bias.chunk(heads), age[:, 0, 0].split(sizes, dim=1), strict=True)
            bias = bias + torch.cat([by_distance(table, -x) for table, x in parts], dim=2).transpose(0, 1).unsqueeze(1)
        if min(sizes) == max(sizes):
            keys, values = (x.view(batch, heads, -1, width) for x in (keys, values))
            read = attend(query, keys, values, bias.squeeze(1).unflatten(2, (heads, -1)).transpose(1, 2), call.softmax)
        else:
            entries = (x.unsqueeze(1).split_with_sizes(sizes, 2) for x in (keys, values))
            own = zip(query.split_with_sizes([1] * heads, 1), *entries, bias.split_with_sizes(sizes, 3), strict=True)
            outputs, totals = zip(*[attend(q, k, v, b, call.softmax) for q, k, v, b in own], strict=True)
            read = torch.cat(outputs, dim=1), torch.cat(totals, dim=1)
        return merge(*zip(*(x.chunk(2, dim=2) for x in read), strict=True)) if far else read, evicted


def _step_angles(rotary: Rotary, positions: Tensor, groups: int, cap: int | None) -> tuple[Tensor, ...]:
    """For a head's queries, again at the cap if there is one, and its key: [B, 1, ·, R]."""
    positions = positions.unsqueeze(1)
    seen_from = [positions] * groups + ([] if cap is None else [torch.full_like(positions, cap)] * groups)
    both = zip(rotary.query_angles(torch.cat(seen_from, dim=2)), rotary.angles(positions), strict=True)
    return tuple(torch.cat(pair, dim=2) for pair in both)


def by_query(query: Tensor, sizes: list[int], length: int) -> tuple[Tensor, Tensor, Tensor]:
    """From a query for each entry [B, N] to each head's entry for each query [B, H, T], or −1.

    Also whether each entry's query is among the T, and its cell among the H·T.
    """
    due, cells = (query >= 0) & (query < length), len(sizes) * length
    cell = torch.cat([x + head * length for head, x in enumerate(query.split(sizes, dim=1))], dim=1) * due
    entry = torch.arange(query.shape[1], device=query.device).expand_as(query)
    found = query.new_full((query.shape[0], cells + 1), -1).scatter(1, cell + due, entry)
    return found[:, 1:].unflatten(1, (len(sizes), length)), due, cell


def _filled(name: str, entries: Tensor, size: int) -> Tensor:
    return pad(entries, (0, 0) * (entries.ndim - 2) + (0, size - entries.shape[1]), value=BLANKS[name])
