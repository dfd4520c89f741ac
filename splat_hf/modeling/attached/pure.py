"""The attached layer of a decoder with no window: every token goes straight to the splat memory, in one scan."""

from typing import Any

import torch
from torch import Tensor

from ...configuration.attached import AttachedOptions
from ...ops.precision import cast, matmul_dtype, state_dtype
from ...ops.scan import merge_starts, parallel_scan
from ..cache import State
from .layer import QUERIES, HostCall, Reads
from .memory import FadingMemory
from .tokens import Tokens

SPAN = 2048  # tokens in one scan, whose cost grows with the square of its chunks


class PureSplatAttention(FadingMemory):
    """Its state is `memory` [B, H, 2K, D + 1], in fp32."""

    def __init__(
        self, query_heads: int, key_heads: int, head_dim: int, options: AttachedOptions, reach: int | None = None
    ) -> None:
        super().__init__(query_heads, key_heads, head_dim, options, reach)
        self.reset_parameters()

    def run(
        self, query: Tensor, key: Tensor, value: Tensor, call: HostCall, state: State | None
    ) -> tuple[Tensor, State]:
        reads, memory = self.reads(query, key, value, call, None if state is None else state["memory"])
        output = cast(self.mix(reads, matmul_dtype(value)), value.dtype)
        return call.layout.restore(output), {"memory": memory}

    def state_from(self, tensors: State, header: dict[str, Any], host: Any) -> State:
        """The state that `save_cache` wrote. Files of version 1 hold empty entries beside it."""
        return {"memory": tensors["memory"]}

    def reads(
        self, query: Tensor, key: Tensor, value: Tensor, call: HostCall, memory: Tensor | None = None
    ) -> tuple[Reads, Tensor]:
        """The reads of the compacted tokens, and the memory after them."""
        tokens = Tokens.of(query, key, value, call)
        live = call.layout.compact_live
        if live is None:
            live = torch.ones_like(value[:, 0, :, 0], dtype=torch.bool)
        return self._scan_tokens(tokens, live, call, self._empty_memory(value) if memory is None else memory)

    def _empty_memory(self, value: Tensor) -> Tensor:
        rows, heads, _, width = value.shape
        return value.new_zeros(rows, heads, 2 * self.num_anchors, width + 1)

    def _scan_tokens(self, tokens: Tokens, live: Tensor, call: HostCall, memory: Tensor) -> tuple[Reads, Tensor]:
        writes = live[:, None, :, None]
        codes, appetite = self.address(QUERIES, tokens.key, call.rotary)(tokens.plain(tokens.query, call.rotary))
        key_codes, strength = self.address_keys(tokens.plain(tokens.key, call.rotary), call.rotary)
        log_decay = merge_starts(-self.rate(tokens.value) * live.unsqueeze(1), call.layout.starts, tokens.key)
        assert log_decay is not None
        inputs = codes, key_codes * (strength * writes), tokens.value.to(codes.dtype), log_decay
        numerator, mass, memory = _scan(inputs, cast(memory, state_dtype(tokens.value)))
        return Reads(None, None, numerator, mass.unsqueeze(3), appetite, writes, key_codes, writes), memory


def _scan(inputs: tuple[Tensor, ...], memory: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if torch.compiler.is_exporting() or inputs[0].shape[2] <= SPAN:
        return parallel_scan(*inputs, memory)  # type: ignore[call-arg, arg-type]
    numerators = []
    masses = []
    for span in zip(*(x.split(SPAN, dim=2) for x in inputs), strict=True):
        numerator, mass, memory = parallel_scan(*span, memory)  # type: ignore[call-arg]
        numerators.append(numerator)
        masses.append(mass)
    return torch.cat(numerators, dim=2), torch.cat(masses, dim=2), memory
