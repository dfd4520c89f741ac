"""The attached layer of a decoder, whose state has a bound at any length.

    new token → window → slots (the best-scoring tokens of each head) → splat memory (all the rest)

The state is that of `store`, and `memory` [B, H, 2K, D + 1] in fp32. A query evicts at most one token from each head,
which it writes to the memory and then reads with the rest.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import initialization as init

from ...configuration.attached import AttachedOptions
from ...ops.precision import no_autocast, state_dtype
from ...ops.scan import causal_scan
from ...ops.slots import EMPTY, NEVER, rank_of
from ..cache import State
from .layer import AttachedAttention, HostCall, Reads
from .scorer import Scorer
from .store import Exact, Store, Tokens

# Tokens taken at once: few enough for a CPU's cache, or enough to fill an accelerator.
CPU_SPAN, DEVICE_SPAN = 2048, 16384


class CausalAttachedAttention(AttachedAttention):
    """Each KV head's memory fades by a learned rate for each token that it takes in."""

    def __init__(self, query_heads: int, key_heads: int, head_dim: int, options: AttachedOptions, **sight: Any) -> None:
        """`sight` holds the fields of `Store` that differ between layers and hosts."""
        super().__init__(query_heads, key_heads, head_dim, options)
        self.store = Store(options.window, options.sinks, **sight)
        self.log_rate = nn.Parameter(torch.empty(key_heads, 1))
        self.scorer = None if options.slot_shares is None else Scorer(key_heads, head_dim)
        self.reset_parameters()

    @property
    def slots(self) -> list[int]:
        return self.store.slots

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
            result = self._run(*inputs, *(replay or (None, query.shape[2])))
            return result if replay else result[0]
        return cache.advance(lambda *step: self._run(*inputs, *step), query.shape[2], lambda *step: self(*inputs, step))

    def _run(
        self, query: Tensor, key: Tensor, value: Tensor, call: HostCall, state: State | None, count: int
    ) -> tuple[Tensor, State]:
        """Take the first `count` tokens."""
        if count < query.shape[2]:
            query, key, value = (x[:, :, :count] for x in (query, key, value))
            call = call._replace(layout=call.layout.part(tokens=slice(count)))
        tokens, cache = _tokens(query, key, value, call), call.cache
        state, seen = self._fitting(state, tokens.value), 0 if cache is None else cache.seen
        if cache is not None and cache.static_length is not None:  # it counts in a tensor, so take it to be full
            seen = max(cache.static_length % NEVER - count, 0)
        elif not torch.compiler.is_compiling():
            self.store.check(state, seen)
        if count == 1 and seen and not torch.is_grad_enabled():
            state = self.store.with_room(state, seen + 1)
            # Calls are most of a step's time, and `no_grad` still keeps the books of every view.
            with nullcontext() if torch.compiler.is_compiling() else torch.inference_mode():
                exact = self.store.step(tokens, state, seen, self.scorer, call)
                output = self._output(tokens, exact, seen + 1, state, call)
            return call.layout.restore(output), state
        # Joined as [B, T, Hq, D], which is the layout that the host wants back.
        outputs = [self._output(*span, state, call).transpose(1, 2) for span in self._spans(tokens, state, seen, call)]
        return call.layout.restore(torch.cat(outputs, dim=1).transpose(1, 2)), state

    def _output(self, tokens: Tokens, exact: Exact, most: int, state: State, call: HostCall) -> Tensor:
        # Nothing is evicted while `most` tokens fit. But parameters that take no part would stall distributed training.
        if exact.near is not None and most <= min(self.store.capacities) and not torch.is_grad_enabled():
            return exact.near[0]
        return self.mix(self.reads(tokens, exact, state, call), tokens.value.dtype)

    def _fitting(self, state: State | None, value: Tensor) -> State:
        """A new dict with the state, or an empty one, in the dtype that the model has now."""
        if state is None:
            memory = value.new_zeros(*value.shape[:2], 2 * self.num_anchors, value.shape[-1] + 1)
            state = self.store.empty(value) | {"memory": memory}
        dtypes = {"keys": value.dtype, "values": value.dtype, "memory": state_dtype(value)}
        return state | {name: state[name].to(dtype) for name, dtype in dtypes.items() if state[name].dtype != dtype}

    def _spans(self, tokens: Tokens, state: State, seen: int, call: HostCall) -> Iterator[tuple[Tokens, Exact, int]]:
        """Each span, its exact read, and the most tokens that a document can have by its end. Updates the dict."""
        size = CPU_SPAN if tokens.key.is_cpu and not torch.compiler.is_compiling() else DEVICE_SPAN
        for index, vectors in enumerate(zip(*(x.split(size, dim=2) for x in tokens[:3]), strict=True)):
            span = Tokens(*vectors, *(x if x is None else x[:, index * size : (index + 1) * size] for x in tokens[3:]))
            exact, after = self.store.prompt(span, state, seen, self.scorer, call)
            state.update(after)
            seen += span.key.shape[2]
            yield span, exact, seen

    def reads(self, tokens: Tokens, exact: Exact, state: State, call: HostCall) -> Reads:
        """Write the evicted tokens to the memory in the dict `state`, and read it."""
        query_codes, appetite, key_codes, weight = self.address_apart(tokens.query, exact.key, call.rotary)
        memory, writes = state["memory"], exact.writes.unsqueeze(-1)
        # The memory fades at least as fast as the host's own sight ends.
        log_decay = (-1 / (self.store.reach or torch.inf) - self.log_rate.to(memory.dtype).exp()) * exact.writes
        starts = None if tokens.starts is None else tokens.starts.expand(len(memory), -1)
        scan = causal_scan if writes.shape[2] > 1 or torch.is_grad_enabled() else _scan_one
        numerator, mass, state["memory"] = scan(
            query_codes, key_codes * (weight * writes), exact.value, log_decay=log_decay, starts=starts, state=memory
        )
        reaches = writes.repeat_interleave(query_codes.shape[1] // writes.shape[1], dim=1)
        near, log_total = exact.near or (None, None)
        return Reads(near, log_total, numerator, mass.unsqueeze(-1), appetite, reaches, key_codes, writes)

    def whole(
        self, query: Tensor, key: Tensor, value: Tensor, call: HostCall, store: Store | None = None
    ) -> tuple[Tokens, Exact, State]:
        """The exact part of a whole input with no cache, which does not depend on the layer's parameters."""
        tokens = _tokens(query, key, value, call)
        return tokens, *(store or self.store).prompt(tokens, self._fitting(None, tokens.value), 0, self.scorer, call)

    def read(self, query: Tensor, key: Tensor, value: Tensor, call: HostCall) -> Reads:
        return self.reads(*self.whole(query, key, value, call), call)

    def diagnose(self, query: Tensor, key: Tensor, value: Tensor, call: HostCall) -> dict[str, Tensor]:
        """Also `kept`, bool [B, H, T]: the tokens that sit in a slot at the end."""
        state, layout = self.whole(query, key, value, call)[2], call.layout
        rank, count, length = rank_of(state["standing"]), state["count"].unsqueeze(1), layout.length
        slotted = (state["standing"] != EMPTY) & (rank >= self.sinks) & (rank < count - self.window)
        token = rank - count + (length if layout.live is None else layout.live.sum(dim=1, keepdim=True))
        kept = slotted.new_zeros(len(key), key.shape[1] * length + 1)
        kept.scatter_(1, torch.where(slotted, state["heads"].long() * length + token + 1, 0), True)
        kept = layout.restore(kept[:, 1:].reshape(*key.shape[:3], 1).float()).bool()[..., 0]
        return super().diagnose(query, key, value, call) | {"kept": kept}


def _tokens(query: Tensor, key: Tensor, value: Tensor, call: HostCall) -> Tokens:
    layout = call.layout
    query, key, value = (layout.compact(x.to(value.dtype)) for x in (query, key, value))
    return Tokens(query, key, value, layout.compact_live, layout.starts, layout.positions)


def _scan_one(
    query: Tensor, key: Tensor, value: Tensor, *, log_decay: Tensor, starts: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The step form of `causal_scan`, in place."""
    decay = log_decay.exp() if starts is None else log_decay.exp() * ~starts.unsqueeze(1)
    state.mul_(decay.unsqueeze(-1)).addcmul_(key.mT, pad(value, (0, 1), value=1.0))
    with no_autocast(state):
        read = (query.to(state.dtype).reshape(*key.shape[:2], -1, key.shape[-1]) @ state).view(*query.shape[:3], -1)
    return read[..., :-1], read[..., -1], state
