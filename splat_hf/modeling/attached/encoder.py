"""The attached layer of an encoder: a window on both sides, and a splat read of the rest."""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.functional import pad

from ...configuration.attached import AttachedOptions
from ...ops.precision import state_dtype
from ...ops.rotary import turn
from ...ops.window import sum_beyond, two_sided_band, window_attention
from .layer import AttachedAttention, HostCall, Reads


class EncoderAttachedAttention(AttachedAttention):
    """Tokens less than `window` apart attend exactly. With no window the layer is pure splat."""

    def __init__(self, query_heads: int, key_heads: int, head_dim: int, options: AttachedOptions) -> None:
        super().__init__(query_heads, key_heads, head_dim, options)
        self.reset_parameters()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, call: HostCall) -> Tensor:
        layout = call.layout
        if call.teacher is None or not statically_known_true(layout.length <= self.window):
            return layout.restore(self.mix(self.read(query, key, value, call), value.dtype))
        output = call.teacher()
        if torch.is_grad_enabled():  # DDP waits for every parameter's gradient, so each gets its zeros
            output = output + torch.cat([x.flatten() for x in self.parameters()])[:0].sum()
        return output if layout.live is None else output * layout.live[:, None, :, None]

    def read(self, query: Tensor, key: Tensor, value: Tensor, call: HostCall) -> Reads:
        layout, window, sinks = call.layout, self.window, self.sinks
        query, key, value = (layout.compact(x) for x in (query, key, value))
        token = torch.arange(layout.length, device=key.device)
        live = (token >= 0).expand(key.shape[0], -1) if layout.live is None else layout.compact_live
        writes = (live & (token >= sinks))[:, None, :, None]
        if not torch.compiler.is_compiling():
            window, sinks = min(window, layout.length), min(sinks, layout.length)
        query_codes, appetite, key_codes, weight = self.address_apart(query, key, call.rotary)
        written = pad(value.to(key_codes.dtype), (0, 1), value=1.0) * (
            weight * writes
        )  # the last column sums to the mass
        far = sum_beyond(query_codes, key_codes, written, window).to(state_dtype(value))
        numerator, mass = far[..., :-1], far[..., -1:]
        if not window:
            return Reads(None, None, numerator, mass, appetite, writes, key_codes, writes)

        if call.angles is not None:
            angles = [layout.compact(x.expand(key.shape[0], -1, -1).unsqueeze(1)) for x in call.angles]
            query, key = turn(query, *angles), turn(key, *angles)
        band = layout.once((window, sinks), lambda: two_sided_band(live, window, sinks))
        bias = None if call.bias is None else (call.bias, layout.compact_row(token.expand_as(live)))
        near, log_total = window_attention(query, key, value.to(key.dtype), band, call.softmax, bias)
        last = live.sum(dim=1, keepdim=True) - 1
        reaches = (token - window >= sinks) | ((token + window <= last) & (last >= sinks))
        return Reads(near, log_total, numerator, mass, appetite, (reaches & live)[:, None, :, None], key_codes, writes)
