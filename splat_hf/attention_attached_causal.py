"""The attached layer of a decoder: a prompt in spans, then one token at a time, from a constant-size state.

A key enters the memory as it leaves the window, exactly W live tokens behind the current query. Turning it back by
that *query's* rotary angles leaves the same rotation on every key, which the key frame absorbs. So the cache needs
neither the keys' positions nor a second, unrotated copy of them.

The state holds `keys` and `values` [B, H, S + W, D] (see `ops_layout`), `memory` [B, H, 2K, D + 1] in fp32, and
`count` [B], the length of the current document.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import initialization as init

from .attention_attached import BOTH, AttachedAttention, HostCall, Reads, compact_rotary, unrotate, write_weight
from .cache import State
from .configuration_attached import AttachedOptions
from .ops_layout import take
from .ops_precision import no_autocast, state_dtype
from .ops_scan import causal_scan
from .ops_window import attend, window_attention

# Tokens taken at once: few enough for a CPU's cache, or enough to fill an accelerator.
CPU_SPAN, DEVICE_SPAN = 512, 16384


class CausalAttachedAttention(AttachedAttention):
    """Each KV head's memory fades by a learned rate for each token that it takes in."""

    def __init__(self, query_heads: int, key_heads: int, head_dim: int, options: AttachedOptions) -> None:
        super().__init__(query_heads, key_heads, head_dim, options)
        self.log_rate = nn.Parameter(torch.empty(key_heads, 1))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        init.constant_(self.log_rate, -6.0)

    def log_decay(self, dtype: torch.dtype) -> Tensor:
        """[H, 1]. The memory fades at least as fast as the host's own sight ends."""
        rate = self.log_rate.to(dtype).exp()
        return -rate if self.reach is None else -1 / self.reach - rate

    def forward(self, query: Tensor, key: Tensor, value: Tensor, call: HostCall) -> Tensor:
        def run(state: State | None, count: int) -> tuple[Tensor, State]:
            inputs = [x if count == x.shape[2] else x[:, :, :count] for x in (query, key, value)]
            part = call._replace(layout=call.layout.first(count))
            if count == 1 and state is not None and not torch.is_grad_enabled():
                return self._step(*inputs, part, state), state  # type: ignore[call-arg, arg-type]
            return self._prompt(inputs, part, state or self._empty_state(value))

        length = query.shape[2]
        return run(None, length)[0] if call.cache is None else call.cache.advance(run, length)

    def read(self, query: Tensor, key: Tensor, value: Tensor, call: HostCall) -> Reads:
        inputs = [call.layout.compact(x) for x in (query, key, value)]
        whole = slice(0, query.shape[2])
        return self._read_span(inputs, compact_rotary(call), whole, call, self._empty_state(value))[0]

    def _empty_state(self, value: Tensor) -> State:
        batch, heads, _, width = value.shape
        return {
            "keys": value.new_zeros(batch, heads, self.sinks + self.window, width),
            "values": value.new_zeros(batch, heads, self.sinks + self.window, width),
            "memory": value.new_zeros(batch, heads, 2 * self.anchors.shape[1], width + 1, dtype=state_dtype(value)),
            "count": value.new_zeros(batch, dtype=torch.long),
        }

    def _prompt(self, inputs: list[Tensor], call: HostCall, state: State) -> tuple[Tensor, State]:
        layout, rotary = call.layout, compact_rotary(call)
        size = CPU_SPAN if layout.device.type == "cpu" and not torch.compiler.is_compiling() else DEVICE_SPAN
        pieces = [layout.compact(x).split(size, dim=2) for x in inputs]
        outputs = []
        for index, piece in enumerate(zip(*pieces, strict=True)):
            span = slice(index * size, min((index + 1) * size, layout.length))
            angles = rotary and [angle[:, :, span] for angle in rotary]
            reads, state = self._read_span(list(piece), angles, span, call, state)
            outputs.append(self.mix(reads, inputs[2].dtype).transpose(1, 2))
        # Joined as [B, T, Hq, D], which is the layout that the host wants back.
        return layout.restore(torch.cat(outputs, dim=1).transpose(1, 2)), state

    def _read_span(
        self, inputs: list[Tensor], rotary: list[Tensor] | None, span: slice, call: HostCall, state: State
    ) -> tuple[Reads, State]:
        query, key, value = inputs
        plan = call.layout.prompt_plan(span, state["count"], self.window, self.sinks, self.reach)
        keys, values = torch.cat([state["keys"], key], dim=2), torch.cat([state["values"], value], dim=2)
        near = log_total = None
        if self.window:
            near, log_total = window_attention(query, keys, values, plan.block_keys, plan.block_bias, call.softmax)
        leaving = unrotate(take(keys, plan.leaving), rotary)
        query_codes, appetite, key_codes, weight = self.address_apart(unrotate(query, rotary), leaving)
        writes = plan.writes[:, None, :, None]
        numerator, mass, memory = causal_scan(
            query_codes,
            key_codes * (weight * writes),
            take(values, plan.leaving),
            log_decay=self.log_decay(state_dtype(value)) * writes[..., 0],
            starts=plan.starts,
            state=state["memory"],
        )
        reads = Reads(near, log_total, numerator, mass.unsqueeze(-1), appetite, writes, key_codes, writes)
        kept = {"keys": take(keys, plan.slots), "values": take(values, plan.slots)}
        return reads, kept | {"memory": memory, "count": plan.count.clone()}

    def _step(self, query: Tensor, key: Tensor, value: Tensor, call: HostCall, state: State) -> Tensor:
        """One token, changing `state` in place. Its cost is the number of operations, so they are few."""
        layout, memory = call.layout, state["memory"]
        batch, heads, _, width = key.shape
        plan = layout.step_plan(state["count"], self.window, self.sinks, self.reach)
        state["count"].copy_(plan.count)
        query, key, value = layout.compact(query), layout.compact(key), layout.compact(value)
        grouped = query.reshape(batch, heads, -1, width)
        near = log_total = None
        if self.window:
            slot = plan.slot.view(batch, 1, 1, 1).expand_as(key)
            key = _exchange(state["keys"], slot, key, layout.live)
            value = _exchange(state["values"], slot, value, layout.live)
            near, log_total = attend(grouped, state["keys"], state["values"], plan.bias, call.softmax)
            near, log_total = near.view(batch, -1, 1, width), log_total.view(batch, -1, 1, 1)
        both = torch.cat([grouped, key], dim=2)
        if call.rotary is not None:
            if layout.unrotation is None:
                identity = torch.eye(width, dtype=both.dtype, device=both.device)
                rows = max(angle.shape[0] for angle in call.rotary)
                layout.unrotation = unrotate(identity.expand(rows, 1, -1, -1), compact_rotary(call))
            both = both @ layout.unrotation
        codes, strength = self.address(both.unsqueeze(3), BOTH)
        codes = codes.squeeze(3).to(memory.dtype)
        memory.mul_((self.log_decay(memory.dtype).unsqueeze(-1) * plan.writes).exp_().mul_(plan.keeps))
        written = pad(value.to(memory.dtype), (0, 1), value=1.0) * (write_weight(strength[:, :, -1]) * plan.writes)
        memory.addcmul_(codes[:, :, -1].unsqueeze(-1), written)
        with no_autocast(memory):
            numerator, mass = (codes[:, :, :-1] @ memory).view(batch, -1, 1, width + 1).split([width, 1], dim=-1)
        appetite = strength[:, :, :-1].reshape(batch, -1, 1, 1)
        reads = Reads(near, log_total, numerator, mass, appetite, plan.writes, codes, plan.writes)
        return layout.restore(self.mix(reads, value.dtype))


def _exchange(slots: Tensor, slot: Tensor, new: Tensor, live: Tensor | None) -> Tensor:
    """Put a live token [B, H, 1, D] into its slot, and return the one that was there."""
    old = slots.gather(2, slot)
    slots.scatter_(2, slot, new.to(old.dtype) if live is None else torch.where(live[:, None, :, None], new, old))
    return old
