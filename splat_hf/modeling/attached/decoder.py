"""The attached layer of a decoder, whose state has a bound at any length.

    new token → window → slots (the best-scoring tokens of each head) → splat memory (all the rest)

Tokens are evicted only at the boundaries between blocks. Two functions do all the work: `append` takes tokens that
cross no boundary, and `compact` takes those that do. This file cuts a call into pieces for them, and mixes their exact
read with that of the splat memory. Until its first boundary, the layer is the host's own attention.

Shapes: B rows, H key/value heads, Hq query heads, T tokens, D head width.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...configuration.attached import AttachedOptions
from ...ops.attend import Softmax, attend_one
from ...ops.layout import Layout, RowFacts, upload
from ...ops.precision import cast, matmul_dtype
from ...ops.rotary import Rotary
from .append import Target, append
from .budget import Budget
from .compact import Compaction, compact, is_shifted
from .documents import rounds_of
from .layer import QUERIES, Address, Gate, HostCall, Reads
from .memory import FadingMemory
from .migration import from_version_1
from .scaled import ScaledPass, longest_document
from .schedule import may_hold
from .scorer import Scorer
from .state import HOST, Prefix, Segments
from .tokens import Tokens

# The numbers in the keys that one `compact` gathers: few enough for a CPU's cache, or enough to fill an accelerator.
CPU_GATHER, DEVICE_GATHER = 2**22, 2**28
MOST_BLOCKS = 64  # of one `compact`, whose choice of survivors grows with their square


class Readers(NamedTuple):
    """What a query needs of the parameters, to read the splat memory."""

    address: Address
    gate: Gate


class Step(NamedTuple):
    """All that appending needs of a state and of the layer. A compiled graph is given this, and no count."""

    target: Target
    memory: Tensor | None  # [B, H, 2K, D + 1], or None if nothing has been evicted
    readers: Readers | None
    ranks: Tensor | None = None  # [B, 1], for a compiled step whose host gives no positions


class Onward(NamedTuple):
    """Between two boundaries a decode step decides nothing, and only moves the last one's target on."""

    steps: int  # that may still follow
    target: Target
    has_evicted: bool


class KeptReaders(NamedTuple):
    """Decode steps share their readers until the next boundary, or until what those were made from changes."""

    source: tuple[object, ...]
    readers: Readers


class CausalAttachedAttention(FadingMemory):
    def __init__(
        self,
        query_heads: int,
        key_heads: int,
        head_dim: int,
        options: AttachedOptions,
        budget: Budget,
        reach: int | None = None,
    ) -> None:
        super().__init__(query_heads, key_heads, head_dim, options, reach)
        self.budget = budget
        self.mean_slots = options.slots
        self.scorer = None if options.slot_shares is None else Scorer(key_heads, head_dim)
        self.kept_readers: KeptReaders | None = None
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.scorer is not None:
            self.scorer.reset_parameters()

    @property
    def slots(self) -> list[int]:
        return list(self.budget.slots)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, call: HostCall, replay: tuple[Any, int] | None = None
    ) -> Any:
        if type(call.cache) is ScaledPass:
            return self._forward_scaled(query, key, value, call._replace(cache=call.cache.cache))
        step = None if call.cache is None else call.cache.step
        if step is None:
            return super().forward(query, key, value, call, replay)
        query, key = cast(query, value.dtype), cast(key, value.dtype)
        positions = step.ranks if call.layout.positions is None else call.layout.positions
        return self.step(step, Tokens(query, key, value, positions, call.extra, call.layout.shared), call)

    def _forward_scaled(self, query: Tensor, key: Tensor, value: Tensor, call: HostCall) -> Tensor:
        """A training pass, under a budget in which its longest document evicts."""
        facts = call.layout.facts()
        budget = self.budget.for_training(longest_document(facts, call.layout.length), self.mean_slots)
        if budget is self.budget:
            return super().forward(query, key, value, call)
        host = value.device if facts is None else HOST
        empty = Segments.empty(budget, (1,) * value.shape[1], value, self.num_anchors, host)
        output, state = self._run_segments(Tokens.of(query, key, value, call), empty, call, facts)
        if call.cache is not None:
            call.cache.store(state, call.layout.length)  # so that `check_budget` refuses to go on from it
        return output

    def run(
        self, query: Tensor, key: Tensor, value: Tensor, call: HostCall, state: Prefix | Segments | None
    ) -> tuple[Tensor, Prefix | Segments | None]:
        self.check_budget(state)
        facts = call.layout.facts()
        if facts is not None and self._is_teacher(state, call, facts):
            assert not isinstance(state, Segments)
            return self._run_teacher(query, key, value, call, state)
        tokens = Tokens.of(query, key, value, call)
        if isinstance(state, Segments) and _goes_onward(state, tokens, facts):
            return self._step_onward(tokens, state, call)
        host = value.device if facts is None else HOST
        return self._run_segments(tokens, self._segments(state, value, host), call, facts)

    def _run_segments(
        self, tokens: Tokens, state: Segments, call: HostCall, facts: RowFacts | None
    ) -> tuple[Tensor, Segments]:
        if facts is None:
            output, state = self._run_traced(tokens, state, call)
        else:
            output, state = self._run_documents(tokens, state, call, facts)
        return call.layout.restore(self._trained_in_part(output)), state

    def state_from(self, tensors: dict[str, Tensor], header: dict[str, Any], host: Any) -> Prefix | Segments:
        """The state that `save_cache` wrote, for this layer in the attention module `host`."""
        if header["version"] == 1:
            return from_version_1(tensors, self.budget, header.get("max_distance"), host)
        if "sizes" not in tensors:
            return Prefix(self.budget, **tensors)
        fields = {name: x for name, x in tensors.items() if name != "sizes"}
        return Segments.of(self.budget, tensors["sizes"].tolist(), fields).with_counts_on(HOST)

    def check_budget(self, state: Prefix | Segments | None) -> None:
        if state is not None and state.budget is not self.budget and state.budget != self.budget:
            raise ValueError(
                "This cache was filled with another window, block_size or exact_tokens, or with other slots, as in "
                "training mode. Start from an empty cache, and pass it to the first call too."
            )

    def _is_teacher(self, state: Prefix | Segments | None, call: HostCall, facts: RowFacts) -> bool:
        """Whether no row reaches its first tidying, and the state is one that the host's own attention can read."""
        if call.teacher is None or isinstance(state, Segments):
            return False
        count = 0 if state is None else state.keys.shape[2]
        if count + call.layout.length > self.budget.first_tidying:
            return False
        if call.cache is None:
            return True
        counts_up = call.layout.positions is None or facts.first_position == count
        return counts_up and facts.live_counts is None and not call.cache.is_compileable

    def _run_teacher(
        self, query: Tensor, key: Tensor, value: Tensor, call: HostCall, prefix: Prefix | None
    ) -> tuple[Tensor, Prefix | None]:
        assert call.teacher is not None
        if call.cache is None:
            return self._trained_in_part(call.teacher()), None
        earlier = ([], []) if prefix is None else ([cast(prefix.keys, key.dtype)], [cast(prefix.values, value.dtype)])
        prefix = Prefix(self.budget, torch.cat([*earlier[0], key], dim=2), torch.cat([*earlier[1], value], dim=2))
        if query.shape[2] == 1 and _is_plain(call):
            return self._trained_in_part(attend_one(query, prefix.keys, prefix.values, call.softmax.scaling)), prefix
        return self._trained_in_part(call.teacher(prefix.keys, prefix.values)), prefix

    def _trained_in_part(self, output: Tensor) -> Tensor:
        """Give every parameter a gradient, since one that took no part would stall distributed training."""
        if not torch.is_grad_enabled():
            return output
        nothing = torch.cat([x.flatten()[:0] for x in self.parameters()]).sum()
        return output + nothing.to(output.dtype) if nothing.requires_grad else output

    def _segments(self, state: Prefix | Segments | None, value: Tensor, host: torch.device) -> Segments:
        """Any state as segments for these values, with its counts on `host`."""
        if state is None:
            return Segments.empty(self.budget, (1,) * value.shape[1], value, self.num_anchors, host)
        if isinstance(state, Prefix):
            state = Segments.from_prefix(state, self.num_anchors)
        return state.with_counts_on(host).with_dtype_of(value)

    def _run_traced(self, tokens: Tokens, state: Segments, call: HostCall) -> tuple[Tensor, Segments]:
        """A trace cannot read the counts, so one `compact` takes all the tokens, wherever the boundaries lie."""
        layout = call.layout
        state = state.resized(state.budget.full_sizes())
        if layout.starts is not None:
            only_at_first = (layout.starts.sum(dim=1) == layout.starts[:, 0]).all()
            torch._assert_async(only_at_first, "One traced graph cannot read packed documents.")
            state = state.restarted(layout.starts[:, 0].expand_as(state.count))
        live_counts = torch.full_like(state.count, tokens.length) if layout.live is None else layout.live.sum(dim=1)
        return self.cross(tokens, live_counts, state, call)

    def _run_documents(
        self, tokens: Tokens, state: Segments, call: HostCall, facts: RowFacts
    ) -> tuple[Tensor, Segments]:
        """Packed documents are taken in rounds: every row's first, then every row's second, and so on."""
        rows = tokens.key.shape[0]
        live_counts = facts.live_counts or [tokens.length] * rows
        if (starts := facts.starts) is None:
            return self._run_pieces(tokens, live_counts, state, call)
        rounds = tokens.once("rounds", lambda: rounds_of(starts, live_counts, tokens.length, tokens.key.device))
        outputs = []
        for each in rounds.each:
            if may_hold(each.restarts & (state.count > 0)):
                state = state.restarted(each.restarts)
            own = tokens if each.tokens is None else tokens.at(each.tokens)
            output, state = self._run_pieces(own, each.live_counts, state, call)
            outputs.append(output)
        return rounds.joined(outputs), state

    def _run_pieces(
        self, tokens: Tokens, live_counts: list[int], state: Segments, call: HostCall
    ) -> tuple[Tensor, Segments]:
        """Tokens that continue each row's document."""
        counts = state.count.tolist()
        budget = state.budget
        pieces = budget.pieces(counts, live_counts, tokens.length, lambda: _span(budget, tokens, max(counts)))
        outputs = []
        done = 0
        for piece, own in zip(pieces, tokens.split([piece.length for piece in pieces]), strict=True):
            own_counts = torch.tensor([min(max(live - done, 0), piece.length) for live in live_counts], device=HOST)
            if piece.crosses:
                output, state = self.cross(own, own_counts, self._ready_to_cross(state, call), call)
            else:
                output, state = self._stay(own, own_counts, state, call)
            outputs.append(output)
            done += piece.length
        if len(outputs) == 1:
            return outputs[0], state
        # Joined as [B, T, Hq, D], which is the layout that the host wants back.
        return torch.cat([x.transpose(1, 2) for x in outputs], dim=1).transpose(1, 2), state

    def _stay(self, tokens: Tokens, live_counts: Tensor, state: Segments, call: HostCall) -> tuple[Tensor, Segments]:
        """Take tokens that cross no boundary."""
        recording = call.cache is not None and call.cache.record_past
        state = self.make_room(state, tokens.length, call.rotary, keep_valid=recording)
        if torch.is_grad_enabled():
            state = state.with_own_entries()
        target = Target.of(state, tokens.length, is_shifted(state, call.rotary))
        has_evicted = state.has_evicted()
        after = state.advanced(live_counts)
        if tokens.length == 1 and bool(live_counts.all()):
            after.onward = Onward(state.free_steps() - 1, target, has_evicted)
        return self._append(target, has_evicted, tokens, state, call), after

    def _step_onward(self, tokens: Tokens, state: Segments, call: HostCall) -> tuple[Tensor, Segments]:
        steps, target, has_evicted = state.onward
        after = state.stepped()
        after.onward = Onward(steps - 1, target.moved_on(), has_evicted)
        return self._append(after.onward.target, has_evicted, tokens, state, call), after

    def _append(self, target: Target, has_evicted: bool, tokens: Tokens, state: Segments, call: HostCall) -> Tensor:
        step = Step(target, None, None)
        if has_evicted:
            step = Step(target, state.memory, self.readers(tokens.key, call.rotary, is_step=tokens.length == 1))
        return self.step(step, tokens.placed_after(state.count), call)

    def room_for_step(self, state: Prefix | Segments, rotary: Rotary | None) -> Segments:
        """The state from which a compiled step can append one token."""
        self.check_budget(state)
        return self.make_room(self._segments(state, state.values, HOST), 1, rotary, coarse=True)

    def compiled_step(self, state: Segments, rotary: Rotary | None) -> Step:
        """A step that takes the same route at every length, so that one graph serves them all."""
        parts = state.parts._replace(longest=max(self.budget.full_sizes()))
        target = Target.of(state, 1, shifted=True)._replace(parts=parts)
        ranks = upload(state.count.unsqueeze(1), state.keys.device)
        return Step(target, state.memory, self.readers(state.keys, rotary, is_step=True), ranks)

    def step(self, step: Step, tokens: Tokens, call: HostCall) -> Tensor:
        """`append`, and the read of the splat memory."""
        near = append(step.target, tokens, call)
        if step.memory is None or step.readers is None:
            return cast(near[0], tokens.value.dtype)
        query = tokens.plain(tokens.query, call.rotary)
        reads = self.read(step.memory.unsqueeze(2), query, near, step.readers.address)
        return cast(step.readers.gate(reads), tokens.value.dtype)

    def cross(self, tokens: Tokens, live_counts: Tensor, state: Segments, call: HostCall) -> tuple[Tensor, Segments]:
        """`compact`, and the writes and reads of the splat memory."""
        tokens = tokens.placed_after(state.count)
        compaction = compact(state, tokens, live_counts, self.keep(state), self.scorer, call)
        readers = self.readers(tokens.key, call.rotary, is_step=False)
        query = compaction.grid.spread(tokens.plain(tokens.query, call.rotary))
        reads, memory = self.reads_after(compaction, query, readers.address, call.rotary)
        output = compaction.grid.collect(cast(readers.gate(reads), tokens.value.dtype))
        return output, replace(compaction.state, memory=memory)

    def reads_after(
        self, compaction: Compaction, query: Tensor, address: Address, rotary: Rotary | None
    ) -> tuple[Reads, Tensor]:
        """Both reads of plain queries in the compaction's grid, and the memory after its last boundary."""
        assert compaction.near is not None
        memories = self._memories(compaction, rotary)
        return self.read(memories, query, compaction.near, address), memories[:, :, -1].clone()

    def _memories(self, compaction: Compaction, rotary: Rotary | None) -> Tensor:
        """The memory after each boundary, or one for all if nothing is evicted."""
        if compaction.evicted is None:
            return compaction.state.memory.unsqueeze(2)
        return self.write(compaction.state.memory, compaction.evicted, rotary)

    def keep(self, state: Segments) -> Tensor:
        """The tokens that each head keeps beyond the window, [H], beside the state's counts."""
        return torch.tensor([self.sinks + slots for slots in state.budget.slots], device=state.count.device)

    def make_room(
        self, state: Segments, length: int, rotary: Rotary | None, keep_valid: bool = False, coarse: bool = False
    ) -> Segments:
        """A tidy state with room to append `length` tokens. The given one may be overwritten, unless `keep_valid`."""
        if due := state.due_rows():
            state = self._tidy(state, due, rotary, keep_valid or torch.is_grad_enabled())
        return state.resized(state.budget.sizes([count + length for count in state.count.tolist()], coarse))

    def _ready_to_cross(self, state: Segments, call: HostCall) -> Segments:
        """`compact` gives every block the work of its busiest. So a shift, which turns every key, is done apart."""
        counts = state.count.tolist()
        due = state.due_rows()
        if any(counts[row] == state.budget.last_shift(counts[row]) for row in due):
            return self._tidy(state, due, call.rotary, keep_valid=True)
        return state

    def _tidy(self, state: Segments, due: list[int], rotary: Rotary | None, keep_valid: bool) -> Segments:
        """`compact` with no tokens, on the rows that are due."""
        self.kept_readers = None
        rows = torch.tensor(due, device=HOST)
        own = state if len(due) == len(state.count) else state.select_rows(rows)
        nothing = own.keys.new_empty(len(due), own.held.shape[1], 0, own.keys.shape[2])
        tokens = Tokens(nothing, nothing, nothing, None, None, {})
        call = HostCall(Layout(0), Softmax(1.0), rotary)
        compaction = compact(own, tokens, torch.zeros_like(own.count), self.keep(own), self.scorer, call)
        tidy = replace(compaction.state, memory=self._memories(compaction, rotary).squeeze(2))
        if own is state:
            return tidy
        return (state.with_own_entries() if keep_valid else state).overwrite_rows(rows, tidy)

    def readers(self, like: Tensor, rotary: Rotary | None, is_step: bool) -> Readers:
        dtype = matmul_dtype(like)
        if torch.compiler.is_compiling():
            return Readers(self.address(QUERIES, like, rotary), self.gate(dtype))
        parameters = [x for x in self._parameters.values() if x is not None]
        is_kept = is_step and not torch.is_grad_enabled()
        # Weights that were loaded under `inference_mode` count no versions.
        versions = [] if parameters[0].is_inference() else [x._version for x in parameters]
        source = is_kept, dtype, like.device, versions
        if (kept := self.kept_readers) is not None and kept.source == source:
            return kept.readers
        readers = Readers(self.address(QUERIES, like, rotary), self.gate(dtype))
        self.kept_readers = KeptReaders(source, readers) if is_kept else None
        return readers


def _span(budget: Budget, tokens: Tokens, count: int) -> int:
    """The most tokens of one `compact`."""
    rows, _, length, width = tokens.key.shape
    gathered = rows * sum(budget.sizes([count + length])) * width
    blocks = (CPU_GATHER if tokens.key.is_cpu else DEVICE_GATHER) // gathered
    return min(max(blocks, 1), MOST_BLOCKS) * budget.block


def _goes_onward(state: Segments, tokens: Tokens, facts: RowFacts | None) -> bool:
    """Whether these tokens are one more decode step like the last."""
    if state.onward is None or not state.onward.steps or facts is None or torch.is_grad_enabled():
        return False
    is_live_step = tokens.length == 1 and facts.live_counts is None and facts.starts is None
    return is_live_step and tokens.value.dtype == state.values.dtype


def _is_plain(call: HostCall) -> bool:
    """Whether the host's attention is a softmax over dot products, and no more."""
    return call.bias is None and call.extra is None and call.softmax.softcap is None and not call.softmax.dropout
