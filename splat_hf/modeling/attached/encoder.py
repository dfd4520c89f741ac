"""The attached layer of an encoder: a window on both sides, and a splat read of the rest."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...configuration.attached import AttachedOptions
from ...ops.precision import state_dtype
from ...ops.rotary import turn
from ...ops.scan import causal_scan
from ...ops.window import two_sided_blocks, window_attention
from .layer import AttachedAttention, HostCall, Reads


class EncoderAttachedAttention(AttachedAttention):
    """Tokens less than `window` apart attend exactly. With no window the layer is pure splat."""

    def __init__(self, query_heads: int, key_heads: int, head_dim: int, options: AttachedOptions) -> None:
        super().__init__(query_heads, key_heads, head_dim, options)
        self.reset_parameters()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, call: HostCall) -> Tensor:
        return call.layout.restore(self.mix(self.read(query, key, value, call), value.dtype))

    def read(self, query: Tensor, key: Tensor, value: Tensor, call: HostCall) -> Reads:
        layout, rotary = call.layout, call.rotary
        query, key, value = (layout.compact(x) for x in (query, key, value))
        token = torch.arange(layout.length, device=key.device)
        live = (token >= 0).expand(len(key), -1) if layout.live is None else layout.compact_live
        writes = (live & (token >= self.sinks))[:, None, :, None]
        query_codes, appetite, key_codes, weight = self.address_apart(query, key, rotary)
        written, value = key_codes * (weight * writes), value.to(key_codes.dtype)
        if not self.window:
            memory = written.mT @ pad(value, (0, 1), value=1.0)
            read = query_codes.unflatten(1, (key.shape[1], -1)) @ memory.unsqueeze(2)
            numerator, mass = read.flatten(1, 2).to(state_dtype(value)).split([value.shape[-1], 1], dim=-1)
            return Reads(None, None, numerator, mass, appetite, writes, key_codes, writes)

        if call.angles is not None:
            angles = [layout.compact(x.expand(len(key), -1, -1).unsqueeze(1)) for x in call.angles]
            query, key = turn(query, *angles), turn(key, *angles)
        keys, visible = layout.once((self.window, self.sinks), lambda: two_sided_blocks(live, self.window, self.sinks))
        near, log_total = window_attention(query, key, value.to(key.dtype), keys, visible, call.softmax)
        # One scan each way. Subtracting the window from a sum over all tokens would lose a faint read in rounding.
        left = _read_before(query_codes, written, value, self.window)
        right = _read_before(query_codes.flip(2), written.flip(2), value.flip(2), self.window)
        numerator, mass = left[0] + right[0].flip(2), left[1] + right[1].flip(2)
        last = live.sum(dim=1, keepdim=True) - 1
        reaches = (token - self.window >= self.sinks) | ((token + self.window <= last) & (last >= self.sinks))
        return Reads(near, log_total, numerator, mass, appetite, (reaches & live)[:, None, :, None], key_codes, writes)


def _read_before(query: Tensor, key: Tensor, value: Tensor, distance: int) -> tuple[Tensor, Tensor]:
    """The numerator and mass over the tokens at least `distance` before each query."""
    length = key.shape[2]
    key, value = (pad(x, (0, 0, min(distance, length), 0))[:, :, :length] for x in (key, value))
    numerator, mass, _ = causal_scan(query, key, value)
    return numerator, mass.unsqueeze(-1)
