"""The attached layer of an encoder: a window on both sides, and a splat read of the rest."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.functional import pad

from ...configuration.attached import AttachedOptions
from ...ops.attend import Read
from ...ops.layout import Layout, is_free_to_read
from ...ops.precision import matmul_dtype, state_dtype
from ...ops.rotary import turn
from ...ops.window import sum_beyond, two_sided_band, window_attention
from .exact import live_tokens, read_from_padding, read_short_rows
from .layer import AttachedAttention, HostCall, Reads

GROUP_TOKENS = 2048


class EncoderAttachedAttention(AttachedAttention):
    """Tokens less than `window` apart attend exactly. With no window the layer is pure splat.

    A row of at most `exact_tokens` live tokens gets the host's own full attention instead.

    An extended host has `chunks`: the length that its teacher takes, and that of the chunks in which it reads more.
    """

    def __init__(
        self, query_heads: int, key_heads: int, head_dim: int, options: AttachedOptions, chunks: Sequence[int] = ()
    ) -> None:
        super().__init__(query_heads, key_heads, head_dim, options)
        self.chunks = chunks
        self.exact_tokens = options.exact_in_encoder()
        self.reset_parameters()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, call: HostCall) -> Tensor:
        layout = call.layout
        if call.teacher is not None and statically_known_true(layout.length <= self.exact_tokens):
            output = call.teacher()
            if torch.is_grad_enabled():  # DDP waits for every parameter's gradient, so each gets its zeros
                output = output + torch.cat([x.flatten() for x in self.parameters()])[:0].sum()
            return output
        read = self._by_groups if self._gains_by_groups(query, layout) else self._all_rows
        output = read(query, key, value, call)
        if call.padding_attends and layout.live is not None:
            output = torch.where(layout.live[:, None, :, None], output, read_from_padding(query, key, value, call))
        return output

    def _all_rows(self, query: Tensor, key: Tensor, value: Tensor, call: HostCall) -> Tensor:
        """Short and long rows are told apart by a mask, so that neither a device nor a graph has to be asked."""
        mixed = self.mix(self.read(query, key, value, call), matmul_dtype(value))
        output = call.layout.restore(mixed.to(value.dtype))
        if not self._may_have_short_row(call.layout):
            return output
        exact, takes_exact = read_short_rows(query, key, value, call, self.exact_tokens)
        return torch.where(takes_exact, exact.to(output.dtype), output)

    def _may_have_short_row(self, layout: Layout) -> bool:
        if not self.exact_tokens:
            return False
        if layout.live is None:
            return not statically_known_true(layout.length > self.exact_tokens)
        return not is_free_to_read(layout.live) or bool(layout.live.sum(dim=1).min() <= self.exact_tokens)

    def _gains_by_groups(self, query: Tensor, layout: Layout) -> bool:
        if not is_free_to_read(query) or torch.is_grad_enabled():
            return False
        return layout.length > self.exact_tokens and (layout.live is not None or len(query) > 1)

    def _by_groups(self, query: Tensor, key: Tensor, value: Tensor, call: HostCall) -> Tensor:
        """A few rows at a time fit a CPU's cache, and need not read the padding that ends them all."""
        layout = call.layout
        output = torch.zeros_like(query, dtype=value.dtype)
        for rows, part in layout.once("row groups", lambda: list(_row_groups(layout, len(query)))):
            own = rows, slice(None), slice(part.length)
            angles = call.angles and tuple(x.expand(len(query), -1, -1)[rows, : part.length] for x in call.angles)
            inputs = query[own], key[own], value[own], call._replace(layout=part, angles=angles)  # type: ignore[arg-type]
            if part.length <= self.exact_tokens:
                exact, _ = read_short_rows(*inputs, self.exact_tokens)
                output[own] = torch.where(live_tokens(part, key[own])[:, None, :, None], exact, 0)
            else:
                output[own] = self._all_rows(*inputs)
        return output

    def read(self, query: Tensor, key: Tensor, value: Tensor, call: HostCall, known: Reads | None = None) -> Reads:
        """The exact read depends on no parameter, so it is taken from `known` reads of the same inputs, if any."""
        layout = call.layout
        query, key, value = (layout.compact(x) for x in (query, key, value))
        live, writes, reaches = layout.once(("roles", self.window, self.sinks), lambda: self._roles(layout, key))
        near, log_total = (None, None) if known is None else known[:2]
        if self.window and known is None:
            near, log_total = self._read_near(query, key, value, live, call)
        query_codes, appetite, key_codes, weight = self.address_apart(query, key, call.rotary)
        appetite = appetite.contiguous()  # as a view it would keep the framed queries alive
        weight = self._for_length(weight, live) * writes
        written = pad(value.to(key_codes.dtype), (0, 1), value=1.0).mul_(weight)  # the ones sum to the mass
        far = sum_beyond(query_codes, key_codes, written, self.window).to(state_dtype(value))
        return Reads(near, log_total, far[..., :-1], far[..., -1:], appetite, reaches, key_codes, writes)

    def _for_length(self, weight: Tensor, live: Tensor) -> Tensor:
        """A long row writes the mass of one chunk, or its gates would open with its length."""
        if not self.chunks:
            return weight
        count = live.sum(dim=1)[:, None, None, None]
        return weight * torch.where(count > self.chunks[0], self.chunks[1] / count, 1).to(weight.dtype)

    def _read_near(self, query: Tensor, key: Tensor, value: Tensor, live: Tensor, call: HostCall) -> Read:
        layout, sizes, bias = call.layout, (self.window, self.sinks), None
        if call.angles is not None:
            angles = [layout.compact(x.expand(key.shape[0], -1, -1).unsqueeze(1)) for x in call.angles]
            query, key = turn(query, *angles), turn(key, *angles)
        if call.bias is not None:
            bias = call.bias, layout.compact_row(torch.arange(layout.length, device=key.device).expand_as(live))
        band = layout.once(("band", *sizes), lambda: two_sided_band(live, *sizes, query))
        return window_attention(query, key, value.to(key.dtype), band, call.softmax, bias)

    def _roles(self, layout: Layout, key: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Which compacted tokens are live [B, T], write to the memory and have something to read there [B, 1, T, 1]."""
        token, live = torch.arange(layout.length, device=key.device), _live(layout, key)
        last = live.sum(dim=1, keepdim=True) - 1
        reaches = (token - self.window >= self.sinks) | ((token + self.window <= last) & (last >= self.sinks))
        return live, (live & (token >= self.sinks))[:, None, :, None], (live & reaches)[:, None, :, None]


def _live(layout: Layout, key: Tensor) -> Tensor:
    return live_tokens(layout, key) if layout.live is None else layout.compact_live


def _row_groups(layout: Layout, batch: int) -> Iterator[tuple[slice, Layout]]:
    """Neighbouring rows, and their layout up to their last live token, unless they have none."""
    size = max(GROUP_TOKENS // layout.length, 1)
    for rows in (slice(first, first + size) for first in range(0, batch, size)):
        if layout.live is None:
            yield rows, layout.part(rows)
        elif len(columns := layout.live[rows].any(dim=0).nonzero()):
            part = layout.part(rows, slice(int(columns[-1]) + 1))
            if part.live is not None and part.live.equal(part.compact_live):  # padded on the right: no token moves
                part.order = part.places = None
            yield rows, part
