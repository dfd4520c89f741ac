"""The tokens that a decoder layer holds exactly: a prompt form and a step form of reading and updating them.

Heads differ a hundredfold in slots, so the state lays their entries end to end, N in all, in no order within a head:

    keys, values [B, N, D]    a key is rotated by its position until it is `cap` tokens old, and unrotated from then on
    standing [B, N]           see `ops.slots`; EMPTY where no token is
    positions, heads [B, N]
    count [B]                 the tokens of the current document

Shapes: B batch, H key/value heads, G query heads for each, T tokens, D head width.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...ops.attend import Read, attend, merge
from ...ops.rotary import turn
from ...ops.slots import EMPTY, NEVER, Sight, evictions, pick, rank_of, read_pool, standing_of
from ..cache import State
from .layer import HostCall

CPU_BLOCK, DEVICE_BLOCK = 128, 1024  # queries that read one gathering of keys
GROWTH = 32  # tokens by which a state that is not yet full grows at a time
BLANKS = {"keys": 0, "values": 0, "standing": EMPTY, "positions": 0}


class Tokens(NamedTuple):
    """Compacted, unrotated tokens. The last three are [B, T]; None means all live, no start, and ranks as positions."""

    query: Tensor
    key: Tensor
    value: Tensor
    live: Tensor | None
    starts: Tensor | None
    positions: Tensor | None


class Exact(NamedTuple):
    near: Read | None  # [B, H·G, T, ·], or None with no window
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

    @property
    def capacities(self) -> list[int]:
        return [self.sinks + slots + self.window for slots in self.slots]

    def _sizes(self, state: State) -> list[int]:
        """Each head's entries: its capacity, or the room that all heads with a greater one have in common."""
        left, ascending = state["standing"].shape[1], sorted(self.capacities)
        while left > ascending[0] * len(ascending):
            left -= ascending.pop(0)
        return [min(size, left // len(ascending)) for size in self.capacities]

    def check(self, state: State, seen: int) -> None:
        if state["standing"].shape[1] != sum(self._room(seen)):
            raise ValueError("This cache was filled with another window or other slots. Start from an empty cache.")

    def empty(self, value: Tensor) -> State:
        numbers = {"standing": torch.long, "positions": torch.int32, "heads": torch.int16}
        state = {name: value.new_zeros(len(value), 0, dtype=dtype) for name, dtype in numbers.items()}
        state |= {name: value.new_zeros(len(value), 0, value.shape[-1]) for name in ("keys", "values")}
        return state | {"count": value.new_zeros(len(value), dtype=torch.long)}

    def _room(self, tokens: int) -> list[int]:
        return [min(capacity, tokens + -tokens % GROWTH) for capacity in self.capacities]

    def with_room(self, state: State, tokens: int) -> State:
        """The state, with empty entries added if it could not hold this many tokens."""
        wanted = self._room(tokens)
        if sum(wanted) <= state["standing"].shape[1]:
            return state
        sizes, grown = self._sizes(state), {}
        for name in BLANKS:
            parts = zip(state[name].split(sizes, dim=1), wanted, strict=True)
            grown[name] = torch.cat([_filled(name, x, size) for x, size in parts], dim=1)
        return state | grown | {"heads": _heads(state, wanted)}

    def prompt(
        self, tokens: Tokens, state: State, seen: int, score: Callable[..., Tensor] | None, call: HostCall
    ) -> tuple[Exact, State]:
        """Take T tokens, after at most `seen` of their document. `state` is not changed."""
        (batch, heads, length, _), count = tokens.key.shape, state["count"].unsqueeze(1)
        token = torch.arange(length, device=count.device).expand(batch, length)
        live = token >= 0 if tokens.live is None else tokens.live
        starts = token < 0 if tokens.starts is None else tokens.starts.expand(batch, length)
        rank = token - torch.where(starts, token, -count).cummax(dim=1)[0]
        positions = rank if tokens.positions is None else tokens.positions.expand(batch, length)
        ranks = rank.unsqueeze(1).expand(-1, heads, -1)
        standing = standing_of(score and score(tokens.key, tokens.value, ranks), ranks, self.sinks)
        tokens = tokens._replace(query=tokens.query.unflatten(1, (heads, -1)), live=live, starts=starts)
        state = self.with_room(state, self.window)
        sizes, rooms, parts, offset = self._sizes(state), self._room(seen + length), [], 0
        capacities = self.capacities
        edges = [head for head in range(heads) if not head or capacities[head] != capacities[head - 1]]
        for first, end in zip(edges, [*edges[1:], heads], strict=True):
            # Neighbouring heads of one capacity run together, as rows.
            capacity, number = capacities[first], end - first
            size, own = sizes[first], slice(first, first + number)
            held = {name: state[name][:, offset : offset + number * size] for name in BLANKS}
            held = {name: x.unflatten(1, (number, size)).flatten(0, 1) for name, x in held.items()}
            *rows, held["count"] = (x.repeat_interleave(number, dim=0) for x in (live, starts, positions, count))
            vectors = (x[:, own].flatten(0, 1) for x in tokens[:3])
            limits = capacity, rooms[first], seen
            results = self._heads_prompt(Tokens(*vectors, *rows), standing[:, own].flatten(0, 1), held, *limits, call)
            parts.append([x if x is None else x.unflatten(0, (batch, number)) for x in results])
            offset += number * size
        columns = list(zip(*parts, strict=True))
        near = tuple(torch.cat(x, dim=1).flatten(1, 2) for x in columns[:2]) if self.window else None
        writes = torch.stack([live & (rank >= capacity) for capacity in self.capacities], dim=1)
        exact = Exact(near, torch.cat(columns[2], dim=1), torch.cat(columns[3], dim=1), writes)  # type: ignore[arg-type]
        kept = {name: torch.cat([x.flatten(1, 2) for x in xs], 1) for name, xs in zip(BLANKS, columns[4:], strict=True)}
        kept["heads"] = _heads(state, rooms)
        return exact, state | kept | {"count": rank[:, -1] + 1 - (~live).sum(dim=1)}

    def _heads_prompt(
        self, tokens: Tokens, standing: Tensor, held: State, capacity: int, room: int, seen: int, call: HostCall
    ) -> list[Tensor | None]:
        """With a head as a row: its read, the evicted keys and values, and then the entries of BLANKS to keep."""
        query, key, value, live, starts, positions = tokens
        assert live is not None and starts is not None and positions is not None
        if not self.window:
            return [None, None, key, value, *(held[name] for name in BLANKS)]
        (rows, length), size, rotary = live.shape, held["standing"].shape[1], call.rotary
        token = torch.arange(length, device=key.device).expand(rows, length)
        born = torch.where(held["standing"] == EMPTY, -NEVER, rank_of(held["standing"]) - held["count"])
        born, oldest_first = born.sort(dim=1)
        born = torch.cat([born, token], dim=1)
        standing = torch.cat([held["standing"].gather(1, oldest_first), standing], dim=1)
        positions = torch.cat([held["positions"].gather(1, oldest_first), positions.int()], dim=1)
        values = torch.cat([pick(held["values"], oldest_first), value], dim=1)
        plain = turned = torch.cat([pick(held["keys"], oldest_first), key], dim=1)
        cap, turned_query = self.cap or NEVER // 2, query
        if rotary is not None:
            plain = turn(turned, *rotary.angles(-positions * ((born < 0) & (born >= -cap))))
            turned = turn(turned, *rotary.angles(positions * (born >= 0)))
            turned_query = turn(query, *rotary.query_angles(positions[:, None, size:]))

        # Earlier documents stand below the current one, so they give way to it as empty entries do.
        document, taken, first = pad(starts.cumsum(dim=1), (size, 0)), live.sum(dim=1, keepdim=True), size - self.window
        order = standing.argsort(dim=1).argsort(dim=1) + document * (size + length)
        block = CPU_BLOCK if key.is_cpu and not torch.compiler.is_compiling() else DEVICE_BLOCK
        gone, holders = evictions(order, first, length, capacity - self.window, block)
        entry = torch.arange(size + length, device=key.device).expand_as(gone)
        leaving = torch.zeros_like(entry).scatter(1, gone.clamp_max(length), entry)[:, :length]

        next_start = pad(torch.where(starts, token, NEVER), (size - 1, 1), value=NEVER)
        end = torch.minimum(gone, next_start.flip(1).cummin(dim=1)[0].flip(1))
        end = torch.minimum(end, born + (self.reach or NEVER))
        sights = [Sight(turned_query, turned, born, torch.minimum(end, born + cap))]
        if rotary is not None and seen + length > cap:
            sights.append(Sight(turn(query, *rotary.query_angles(born.new_full([1], cap))), plain, born + cap, end))
        read = read_pool(sights, values, holders, block, first, call.softmax)

        present = (born > -NEVER) & (born < taken) & (gone >= taken) & (document == document[:, -1:])
        kept = torch.where(present, entry, -1 - entry).topk(min(room, size + length), sorted=False).indices
        keys = torch.where((born.gather(1, kept) < taken - cap).unsqueeze(2), pick(plain, kept), pick(turned, kept))
        entries = (
            keys,
            pick(values, kept),
            torch.where(present, standing, EMPTY).gather(1, kept),
            positions.gather(1, kept),
        )
        padded = [_filled(name, x, room) for name, x in zip(BLANKS, entries, strict=True)]
        return [*read, pick(plain, leaving), pick(values, leaving), *padded]

    def step(
        self, tokens: Tokens, state: State, seen: int, score: Callable[..., Tensor] | None, call: HostCall
    ) -> Exact:
        """`prompt` for one token, on a state with room for it, which it changes in place."""
        query, key, value, live, starts, positions = tokens
        (batch, heads, _, width), rotary, standing = key.shape, call.rotary, state["standing"]
        rank = state["count"].unsqueeze(1) * (1 if starts is None else ~starts)
        if starts is not None:
            standing.masked_fill_(starts, EMPTY)
        state["count"].copy_((rank + (1 if live is None else live)).squeeze(1))
        ranks = rank.unsqueeze(1).expand(-1, heads, -1)
        if not self.window:
            return Exact(None, key, value, ranks >= 0 if live is None else live.unsqueeze(1).expand_as(ranks))
        positions = rank if positions is None else positions
        query, key_row = query.view(batch, heads, -1, width), key[:, :, 0]
        cap = self.cap if self.cap is not None and seen >= self.cap and rotary is not None else NEVER
        new = {"values": value[:, :, 0], "positions": positions.int().expand(batch, heads)}
        new["standing"] = standing_of(score and score(key, value, ranks), ranks, self.sinks).squeeze(2)

        own = state["heads"].unsqueeze(1) == torch.arange(heads, device=key.device, dtype=torch.int16).unsqueeze(1)
        age = torch.where(standing == EMPTY, NEVER, rank - rank_of(standing))
        victim = torch.where(own & (age >= self.window).unsqueeze(1), standing.unsqueeze(1), -2 * EMPTY).argmin(dim=2)
        victim_age = age.gather(1, victim)
        writes = victim_age < NEVER if live is None else (victim_age < NEVER) & live
        rows = torch.arange(batch, device=key.device).unsqueeze(1)
        evicted_key, evicted_value, turned_query = state["keys"][rows, victim], state["values"][rows, victim], query
        if rotary is not None:
            back = -state["positions"].gather(1, victim)
            if cap < NEVER:
                back = back * (victim_age <= cap)
                self._unrotate_at_cap(state, own & (age == cap).unsqueeze(1), live, call)
            evicted_key = turn(evicted_key, *rotary.angles(back))
            angles = call.layout.once(
                "step", lambda: (rotary.angles(positions), rotary.query_angles(positions[:, None]))
            )
            key_row, turned_query = turn(key_row, *angles[0]), turn(query, *angles[1])
        for name, x in (new | {"keys": key_row}).items():
            if live is not None:
                x = torch.where(live.view(batch, *[1] * (x.ndim - 1)), x, state[name][rows, victim])
            state[name][rows, victim] = x

        age, groups = age.scatter_(1, victim, 0).unsqueeze(1), query.shape[2]
        visible = age < min(self.reach or NEVER, cap)
        if cap < NEVER and rotary is not None:  # each query reads twice: the near keys, and those at the cap
            far_query = turn(query, *call.layout.once("cap", lambda: rotary.query_angles(rank.new_full([1], cap))))
            turned_query = torch.cat([turned_query, far_query], dim=2)
            visible = torch.cat([visible, ~visible & (age < (self.reach or NEVER))], dim=1)
        read = self._read_heads(turned_query, state, visible.repeat_interleave(groups, dim=1), call)
        if visible.shape[1] > 1:
            read = merge(*zip(*(x.split(groups, dim=2) for x in read), strict=True))
        near, log_total = (x.reshape(batch, -1, 1, x.shape[-1]) for x in read)
        return Exact((near, log_total), evicted_key.unsqueeze(2), evicted_value.unsqueeze(2), writes.unsqueeze(2))

    def _read_heads(self, query: Tensor, state: State, visible: Tensor, call: HostCall) -> Read:
        """Each head's queries [B, H, C, D] on its own entries, of which they see those in `visible` [B, C, N]."""
        sizes, shape = self._sizes(state), query.shape[:3]
        if min(sizes) == max(sizes):
            keys, values = (state[name].reshape(-1, sizes[0], query.shape[3]) for name in ("keys", "values"))
            visible = visible.unflatten(2, (len(sizes), -1)).transpose(1, 2).flatten(0, 1)
            output, log_total = attend(query.flatten(0, 1).unsqueeze(1), keys, values, visible, call.softmax)
            return output.reshape(*shape, -1), log_total.reshape(*shape, 1)
        parts = (
            query.split(1, 1),
            state["keys"].split(sizes, 1),
            state["values"].split(sizes, 1),
            visible.split(sizes, 2),
        )
        outputs, totals = zip(
            *(attend(q, k, v, seen, call.softmax) for q, k, v, seen in zip(*parts, strict=True)), strict=True
        )
        return torch.cat(outputs, dim=1), torch.cat(totals, dim=1)

    @staticmethod
    def _unrotate_at_cap(state: State, crossing: Tensor, live: Tensor | None, call: HostCall) -> None:
        """At most one key of each head, marked in `crossing` [B, H, N], has just become `cap` tokens old."""
        assert call.rotary is not None
        entry = crossing.to(torch.uint8).argmax(dim=2)
        due = crossing.any(dim=1).gather(1, entry)  # by entry, so that heads that name the same one write the same key
        back = -state["positions"].gather(1, entry) * (due if live is None else due & live)
        rows = torch.arange(len(entry), device=entry.device).unsqueeze(1)
        state["keys"][rows, entry] = turn(state["keys"][rows, entry], *call.rotary.angles(back))


def _filled(name: str, entries: Tensor, size: int) -> Tensor:
    return pad(entries, (0, 0) * (entries.ndim - 2) + (0, size - entries.shape[1]), value=BLANKS[name])


def _heads(state: State, sizes: list[int]) -> Tensor:
    return torch.cat([state["heads"].new_full((len(state["heads"]), size), head) for head, size in enumerate(sizes)], 1)
