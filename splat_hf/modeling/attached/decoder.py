"""The attached layer of a decoder, whose state has a bound at any length.

    new token → window → slots (the best-scoring tokens of each head) → splat memory (all the rest)

The state is that of `store`, and `memory` [B, H, 2K, D + 1] in fp32. A query evicts at most one token from each head,
which it writes to the memory and then reads with the rest.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import initialization as init

from ...configuration.attached import AttachedOptions
from ...ops.attend import Read, merge
from ...ops.precision import cast, matmul_dtype, no_autocast, state_dtype
from ...ops.rotary import Rotary
from ...ops.scan import merge_starts, parallel_scan
from ...ops.slots import NEVER
from ..cache import State
from .layer import QUERIES, Address, AttachedAttention, Gate, HostCall, Reads
from .scorer import Scorer
from .store import Evicted, Store, Tokens

# Tokens taken at once: few enough for a CPU's cache, or enough to fill an accelerator.
CPU_SPAN, DEVICE_SPAN = 1536, 16384


class CausalAttachedAttention(AttachedAttention):
    """Each KV head's memory fades by a learned rate for each token that it takes in."""

    def __init__(self, query_heads: int, key_heads: int, head_dim: int, options: AttachedOptions, **sight: Any) -> None:
        """`sight` holds the fields of `Store` that differ between layers and hosts."""
        super().__init__(query_heads, key_heads, head_dim, options)
        self.store = Store(options.window, options.sinks, **sight)
        self.slots = self.store.slots
        self.log_rate = nn.Parameter(torch.empty(key_heads, 1))
        self.scorer = None if options.slot_shares is None else Scorer(key_heads, head_dim)
        self.short_plans = options.slots < 256  # a plan stays a small part of the cache
        self.prepared: tuple[Address, Gate] | None = None  # for the steps of the latest plan
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        init.constant_(self.log_rate, -6.0)
        if self.scorer is not None:
            self.scorer.reset_parameters()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, call: HostCall, replay: Any = None) -> Any:
        """A cache that is cropped calls again with `replay`, so that offloaded weights are loaded for it as well."""
        inputs, cache = (query, key, value, call), call.cache
        if cache is None or replay is not None:
            return self._run(*inputs, *replay) if replay else self._run(*inputs, None, query.shape[2])[0]
        return cache.advance(lambda *step: self._run(*inputs, *step), query.shape[2], lambda *step: self(*inputs, step))

    def _run(
        self, query: Tensor, key: Tensor, value: Tensor, call: HostCall, state: State | None, count: int
    ) -> tuple[Tensor, State]:
        """Take the first `count` tokens."""
        if count != query.shape[2]:
            query, key, value = (x[:, :, :count] for x in (query, key, value))
            call = call._replace(layout=call.layout.part(tokens=slice(count)), teacher=None)
        tokens, cache, compiling = compacted(query, key, value, call), call.cache, torch.compiler.is_compiling()
        seen, limit = (0, NEVER) if cache is None else (cache.seen, (cache.static_length or NEVER) % (NEVER + 1))
        if limit < NEVER and self.window:  # the state is sized for that many tokens; drafts may run past the end
            torch._assert_async(torch.as_tensor(seen + (cache.record_past or count) <= limit), "Static cache is full")
        if torch.compiler.is_exporting() or (cache is not None and (cache.is_compileable or cache.given_step)):
            seen = limit  # its size is fixed, and it counts in a tensor
        state, room = self.fitting(state, tokens.value, cache), self.store.room()
        if state["ranks"].shape[1] == sum(room) > 0:  # a compiled step gives it all its room early
            seen = max(seen, *room)
        if seen and cache is not None and count == 1 and self.window and not torch.is_grad_enabled():
            end = seen if seen >= limit else seen + 1
            state = state if not compiling and cache.planned else self.store.with_room(state, seen, end)
            # Calls are most of a step's time, and `no_grad` still keeps the books of every view.
            with nullcontext() if compiling else torch.inference_mode():
                return call.layout.restore(self._step(tokens, state, end, call)), state
        if cache is not None:
            cache.planned = 0
        exact_within = min(*room, self.store.cap or NEVER, self.store.reach or NEVER)
        if not seen and call.teacher and call.layout.is_one_document and count <= exact_within:
            output = call.teacher()
            if torch.is_grad_enabled():  # parameters that take no part would stall distributed training
                output = output + 0 * sum(x.flatten()[0] for x in self.parameters()).to(output.dtype)  # type: ignore[union-attr]
            return output, state if cache is None else self.store.fill(tokens, state, self.scorer, call.rotary)
        gate, outputs = self.gate(matmul_dtype(value)), []
        for span in _spans(tokens):
            end = seen if seen >= limit else seen + span.key.shape[2]
            exact, state = self.exact(span, state, seen, end, call, self.store)
            outputs.append(cast(gate(self.reads(span, exact, state, call)), value.dtype).transpose(1, 2))
            seen = end
        # Joined as [B, T, Hq, D], which is the layout that the host wants back.
        return call.layout.restore((outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)).transpose(1, 2)), state

    def fitting(self, state: State | None, value: Tensor, cache: Any = None) -> State:
        """The state, or an empty one, in the dtype that the model has now."""
        if state is None:
            memory = value.new_zeros(*value.shape[:2], 2 * self.num_anchors, value.shape[-1] + 1)
            state = self.store.empty(value) | {"memory": memory.to(state_dtype(value))}
        if state["keys"].dtype == value.dtype:
            return state
        cache.planned, dtypes = 0, {"keys": value.dtype, "values": value.dtype, "memory": state_dtype(value)}
        return state | {name: state[name].to(dtype) for name, dtype in dtypes.items()}

    def exact(self, tokens: Tokens, state: State, seen: int, end: int, call: HostCall, store: Store) -> Any:
        """The exact read, if there is a window, and the tokens that leave for the memory; and a new state dict."""
        if not self.window:
            live = tokens.key.new_ones(1, 1, dtype=torch.bool) if tokens.live is None else tokens.live
            evicted = Evicted(tokens.key, tokens.value, live.unsqueeze(1).expand(tokens.key.shape[:3]))
            return (None, evicted), dict(state)
        near, evicted, state = store.prompt(tokens, state, seen, end, self.scorer, call)
        if tokens.extra is not None:  # only: irregular
            near = _with_extra(near, tokens.extra)
        return (near, evicted), state

    def _written(self, key: Tensor, writes: Tensor, rotary: Rotary | None) -> tuple[Tensor, Tensor, Tensor]:
        """The codes of evicted keys, those codes as they are written, and the memory's log-decay at each."""
        codes, weight = self.address_keys(key, rotary)
        # The memory fades at least as fast as the host's own sight ends.
        rate = 1 / (self.store.reach or torch.inf) + self.log_rate.to(state_dtype(key)).exp()
        return codes, codes * (weight * writes.unsqueeze(-1)), -rate * writes

    def reads(self, tokens: Tokens, exact: tuple[Read | None, Evicted], state: State, call: HostCall) -> Reads:
        """Write the evicted tokens to the memory in the dict `state`, and read it."""
        near, (key, value, writes) = exact
        codes, appetite = self.address(QUERIES, key, call.rotary)(tokens.query)
        key_codes, written, log_decay = self._written(key, writes, call.rotary)
        decay: Any = merge_starts(log_decay, tokens.starts, key)
        numerator, mass, state["memory"] = parallel_scan(codes, written, value.to(codes.dtype), decay, state["memory"])
        reaches = writes.unsqueeze(-1).repeat_interleave(codes.shape[1] // writes.shape[1], dim=1)
        output, log_total = near or (None, None)
        return Reads(output, log_total, numerator, mass[..., None], appetite, reaches, key_codes, writes[..., None])

    def _plan(self, state: State, end: int, steps: int, live: Tensor | None, rotary: Rotary | None) -> Any:
        """What `steps` steps will evict and write, as [B, ·, steps, ...], and what they need of the parameters."""
        plan, key, writes = self.store.plan(state, end, steps, live, self.scorer, rotary)
        _, written, log_decay = self._written(key, writes, rotary)
        reaches = writes.repeat_interleave(self.value_map.shape[0] // key.shape[1], dim=1)
        plan |= {"written": written[..., None], "decay": log_decay.exp()[..., None, None], "reaches": reaches}
        return plan, (self.address(QUERIES, key, rotary), self.gate(key.dtype))

    def next_step(self, cache: Any, state: State, end: int, rotary: Rotary | None) -> Any:
        """`_plan` for one live token that continues its document, taken from a longer one that the cache keeps."""
        version = sum(x._version for x in self._parameters.values() if x is not None and not x.is_inference())
        dtype = self.prepared and self.prepared[1].value_map.dtype  # another cache may have planned since
        if not cache.planned or cache.planned_with != version or dtype != state["keys"].dtype:
            steps, cache.planned_with = self.store.horizon(end, self.short_plans), version
            (cache.plan, self.prepared), cache.planned = self._plan(state, end, steps, None, rotary), steps
        cache.planned -= 1
        return {name: x.select(2, -1 - cache.planned) for name, x in cache.plan.items()}, self.prepared

    def _step(self, tokens: Tokens, state: State, end: int, call: HostCall) -> Tensor:
        """One token, in place. A graph must serve every token, so it is given its step or plans just that one."""
        cache, query = call.cache, tokens.query
        if cache.given_step is not None:
            plan, prepared = cache.given_step
        elif tokens.live is None and tokens.starts is None and not torch.compiler.is_compiling():
            plan, prepared = self.next_step(cache, state, end, call.rotary)
        else:
            if tokens.starts is not None:
                state["ranks"].masked_fill_(tokens.starts, -NEVER)
                state["count"].mul_(~tokens.starts.squeeze(1))
                state["memory"].mul_(~tokens.starts[..., None, None])
            (plan, prepared), cache.planned = self._plan(state, end, 1, tokens.live, call.rotary), 0
            plan = {name: x.squeeze(2) for name, x in plan.items()}
        near, value = self.store.step(tokens, state, end, plan, call)
        memory, (batch, heads, _, width) = state["memory"], query.shape
        memory.mul_(plan["decay"]).addcmul_(plan["written"], pad(value, (0, 1), value=1.0).unsqueeze(2))
        # From here the rows stand where a prompt's tokens do, [Hq, B, ·], so that a head's matrices serve them all.
        codes, appetite = prepared[0](query.squeeze(2).transpose(0, 1))
        with no_autocast(memory):
            far = cast(codes, memory.dtype).transpose(0, 1).reshape(*memory.shape[:2], -1, codes.shape[2]) @ memory
        if tokens.extra is not None:  # only: irregular
            near = _with_extra(near, tokens.extra.view(*near[0].shape[:3], -1))
        parts = (*near, far, plan["reaches"])
        output, log_total, far, reaches = [x.reshape(batch, heads, -1).transpose(0, 1) for x in parts]
        reads = Reads(output, log_total, *far.split_with_sizes([width, 1], 2), appetite, reaches)  # type: ignore[call-arg]
        return prepared[1](reads).transpose(0, 1).unsqueeze(2)


def compacted(query: Tensor, key: Tensor, value: Tensor, call: HostCall) -> Tokens:
    layout = call.layout
    query, key, value = (layout.compact(cast(x, value.dtype)) for x in (query, key, value))
    extra = None if call.extra is None else layout.compact(torch.cat(call.extra, dim=-1)[:, :, : layout.length])
    return Tokens(query, key, value, extra, layout.compact_live, layout.starts, layout.positions)


def _spans(tokens: Tokens) -> list[Tokens]:
    size = CPU_SPAN if tokens.key.is_cpu and not torch.compiler.is_compiling() else DEVICE_SPAN
    if torch.compiler.is_exporting() or tokens.key.shape[2] <= size:
        return [tokens]
    count = -(-tokens.key.shape[2] // size)
    parts = ([x] * count if x is None else x.split(size, dim=x.ndim // 2) for x in tokens)
    return [Tokens(*span) for span in zip(*parts, strict=True)]


def _with_extra(near: Read, extra: Tensor) -> Read:
    return merge(near, (extra[..., :-1].to(near[0].dtype), extra[..., -1:]))
