"""The attached layer of a decoder: a prompt in spans, then one token at a time, from a constant-size state.

A key enters the memory as it leaves the window, exactly W live tokens behind the current query. Turning it back by
that *query's* rotary angles leaves the same rotation on every key, which the key frame absorbs. So the cache needs
neither the keys' positions nor a second, unrotated copy of them.

The state holds `keys` and `values` [B, H, S + W, D] (see `ops_layout`), `memory` [B, H, 2K, D + 1] in fp32, and
`count` [B], the length of the current document.
"""

import torch
from torch import Tensor, nn
from transformers import initialization as init

from ...configuration.attached import AttachedOptions
from ...ops.layout import take
from ...ops.precision import state_dtype
from ...ops.scan import causal_scan
from ...ops.window import window_attention
from ..cache import State
from .layer import AttachedAttention, HostCall, Reads, compact_rotary, unrotate
from .step import step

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
        length = query.shape[2]

        def run(state: "State | None", count: int) -> "tuple[Tensor, State]":  # torch.compile would evaluate these
            inputs = [x if count == length else x[:, :, :count] for x in (query, key, value)]
            part = call if count == length else call._replace(layout=call.layout.first(count))
            if count == 1 and state is not None and not torch.is_grad_enabled():
                return step(self, inputs[0], inputs[1], inputs[2], part, state)
            return self._prompt(inputs, part, state or self._empty_state(value))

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
            "memory": value.new_zeros(batch, heads, 2 * self.num_anchors, width + 1, dtype=state_dtype(value)),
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
        return reads, kept | {"memory": memory, "count": plan.document_length.clone()}
