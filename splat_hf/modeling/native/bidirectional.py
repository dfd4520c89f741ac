"""The bidirectional splat block (AbstractPhil): write values through a signed code, and read through the same code.

    out_i = Σ_j (w_i · w_j) value_j / mass_i

Shapes: B batch, T tokens, W hidden size, M codebooks, K anchors, F cells (K × the codebooks of one group).
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import initialization

from ...configuration.blocks import BidirectionalOptions
from ...ops.address import scaled_anchors
from ...ops.codes import signed_code, unit_vectors
from ...ops.mass import divide_by_mass
from ...ops.position import document_starts, live_tokens, rotary_frequencies, rotate, window_shares, zero_padding
from ...ops.precision import autocast_dtype, cast, matmul_dtype, no_autocast, span_length, state_dtype
from ...ops.scan import causal_scan
from .codebook import CodebookLayer, check_input, join_tokens, optional_parameter, split_tokens

MASS_FLOOR = 1e-9
# Codebooks are taken in groups of this many cells. With several groups, backward makes each one's codes again.
GROUP_CELLS = 1024
# A learned rotation turns the whole address once per codebook, so it takes fewer codebooks at a time.
ROTATED_GROUP = 8


class IdentityFrame(nn.Linear):
    """A linear map that starts as the identity."""

    def reset_parameters(self) -> None:
        initialization.copy_(self.weight, torch.eye(self.in_features, device=self.weight.device))

    reset_splat_parameters = reset_parameters


class _Span(NamedTuple):
    """A run of tokens. Every field is [B or 1, tokens, ...]."""

    x: Tensor
    address: Tensor  # unit vectors, already turned unless the rotation is learned
    positions: Tensor
    lengths: Tensor  # the live tokens of each token's document
    live: Tensor | None


class SplatAttention(CodebookLayer):
    """Non-causal attention in linear time, through many small signed codebooks.

    Args:
        hidden_size: the width of input and output.
        **options: the fields of `BidirectionalOptions`.

    >>> SplatAttention(32, num_codebooks=8)(torch.randn(2, 9, 32)).shape
    torch.Size([2, 9, 32])
    """

    def __init__(self, hidden_size: int, **options: Any) -> None:
        settings = BidirectionalOptions.from_keywords(hidden_size, options)
        count = settings.num_codebooks
        super().__init__((count, settings.num_anchors, hidden_size), settings.train_codebooks)
        self.options = settings
        self.address_proj = IdentityFrame(hidden_size, hidden_size, bias=False) if settings.address_frame else None
        # The biases stand apart because the two projections may act on sums of tokens instead of on tokens.
        self.v_proj = nn.Linear(hidden_size, hidden_size, bias=False)
        self.o_proj = nn.Linear(hidden_size, hidden_size, bias=False)
        self.value_bias = optional_parameter(settings.bias, hidden_size)
        self.output_bias = optional_parameter(settings.bias, hidden_size)
        self.offset = optional_parameter(settings.address_offset, hidden_size)
        self.head_gate = optional_parameter(settings.head_gates, count)
        self.centre_offset = optional_parameter(settings.train_windows, count)
        self.log_width = optional_parameter(settings.train_windows, count)
        self.log_frequency_scale = optional_parameter(settings.learn_rotary, count, hidden_size // 2)
        self.phase = optional_parameter(settings.learn_rotary, count, hidden_size // 2)
        self.dropout = nn.Dropout(settings.dropout)
        self.reset_splat_parameters()

    def reset_splat_parameters(self) -> None:
        super().reset_splat_parameters()
        for name, parameter in self.named_parameters(recurse=False):
            if name != "anchors":
                initialization.constant_(parameter, 1.0 if name == "offset" else 0.0)

    def address_parameters(self) -> Iterator[nn.Parameter]:
        """The parameters that decide where tokens are written and read."""
        yield from (parameter for name, parameter in self.named_parameters(recurse=False) if "bias" not in name)
        if self.address_proj is not None:
            yield from self.address_proj.parameters()

    def forward(self, x: Tensor, attention_mask: Tensor | None = None, position_ids: Tensor | None = None) -> Tensor:
        """Attend over x [B, T, W]. `attention_mask` [B, T] marks the live tokens with 1.

        Positions count live tokens, unless `position_ids` [B, T] gives them. A packed document starts at each 0.
        """
        spans, starts = self._locate(x, attention_mask, position_ids)
        outputs = []
        for numerator, mass in self._read(spans, starts):
            output = cast(divide_by_mass(numerator, mass, MASS_FLOOR), autocast_dtype(x))
            outputs.append(output if self.output_bias is None else output + cast(self.output_bias, output.dtype))
        return self.dropout(join_tokens(outputs))

    def _locate(
        self, x: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None
    ) -> tuple[list[_Span], Tensor | None]:
        """Cut x into spans that fit a cache, and address them. Packed rows stay whole."""
        check_input(x, self.options.hidden_size)
        (batch, length, width), wide = x.shape, state_dtype(x)
        live = live_tokens(attention_mask, x)
        starts = document_starts(position_ids, live, x)
        counts = x.new_ones(1, length, dtype=torch.long) if live is None else live.long()
        positions = (counts.cumsum(dim=1) - 1).clamp_min(0) if position_ids is None else position_ids
        lengths = counts.sum(dim=1, keepdim=True).expand(-1, length)
        if starts is not None:
            lengths = _document_sums(counts.expand(batch, -1).unsqueeze(-1), starts).squeeze(-1)
        cells = min(self.options.num_codebooks * self.options.num_anchors, GROUP_CELLS)
        size = span_length(x, batch * max(width, cells), 128) if starts is None else length
        columns = (x, positions.to(wide), lengths.clamp_min(1).to(wide), live)
        spans = []
        for tokens, places, totals, flags in zip(*(split_tokens(t, size, length) for t in columns), strict=True):
            tokens = zero_padding(tokens, flags)
            address = cast(tokens if self.address_proj is None else self.address_proj(tokens), wide)
            if self.offset is not None:  # in units of the address's RMS, so padding stays zero and scale is irrelevant
                address = address.addcmul(address.norm(dim=-1, keepdim=True), cast(self.offset, wide) * width**-0.5)
            if self.options.rotary and self.phase is None:
                address = rotate(address, places.unsqueeze(-1) * self._frequencies(address))
            spans.append(_Span(tokens, unit_vectors(address), places, totals, flags))
        return spans, starts

    def _frequencies(self, address: Tensor) -> Tensor:
        return rotary_frequencies(address.shape[-1], self.options.rope_theta, address.device, address.dtype)

    def _groups(self) -> list[slice]:
        size = max(GROUP_CELLS // self.options.num_anchors, 1)
        size = size if self.phase is None else min(size, ROTATED_GROUP)
        return [slice(first, first + size) for first in range(0, self.options.num_codebooks, size)]

    def _logits(self, span: _Span, anchors: Tensor, group: slice) -> Tensor:
        """[B, T, K, codebooks], against the group's scaled anchors [K, codebooks, W]."""
        if self.phase is None or self.log_frequency_scale is None:
            return (cast(span.address, anchors.dtype) @ anchors.flatten(0, 1).mT).unflatten(-1, anchors.shape[:2])
        scale = cast(self.log_frequency_scale[group], span.address.dtype).exp()
        angles = span.positions[..., None, None] * (self._frequencies(span.address) * scale) + self.phase[group]
        turned = rotate(span.address.unsqueeze(2), angles)
        return torch.einsum("btmw,kmw->btkm", cast(turned, anchors.dtype), anchors).contiguous()

    def _group_anchors(self, group: slice, x: Tensor) -> Tensor:
        scaled = scaled_anchors(self.anchors[group], self.options.temperature)
        return cast(scaled, matmul_dtype(x)).transpose(0, 1).contiguous()

    def _membership(self, span: _Span) -> Tensor:
        """[B, T, M]: how much each token belongs to each codebook's Gaussian window."""
        options, lengths = self.options, span.lengths.unsqueeze(-1)
        centres = torch.linspace(0, 1, options.num_codebooks, device=lengths.device, dtype=lengths.dtype)
        widths = options.window_overlap * (lengths / options.num_codebooks).clamp_min(1)
        if self.centre_offset is not None and self.log_width is not None:
            centres = (centres + self.centre_offset).clamp(0, 1)
            widths = widths * cast(self.log_width, widths.dtype).exp()
        widths = widths.clamp_min(max(options.min_window_width, 1e-6))
        shares = window_shares(span.positions, centres * (lengths - 1), widths)
        is_global = torch.arange(options.num_codebooks, device=lengths.device) < options.global_codebooks
        return shares.masked_fill(is_global, 1.0)

    def _code(self, span: _Span, anchors: Tensor, group: slice) -> Tensor:
        """[B, T, F]. A padded token's address is zero, and so is its code."""
        code = signed_code(self._logits(span, anchors, group), self.options.temperature)
        if not self.options.rotary:
            code = code * cast(self._membership(span)[..., None, group], code.dtype)
        if self.head_gate is not None:
            code = code * cast(2 * self.head_gate[group].sigmoid(), code.dtype)
        return code.flatten(2)

    def _values(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """Project tokens, or weighted sums of tokens whose weights add up to `weights` [..., 1]."""
        values = self.v_proj(rows)
        if self.value_bias is not None:
            values = values + cast(self.value_bias if weights is None else weights * self.value_bias, values.dtype)
        return self.o_proj(values)

    def _read(self, spans: list[_Span], starts: Tensor | None) -> list[tuple[Tensor, Tensor]]:
        """Each span's numerator [B, T, W] and mass [B, T], summed over all codebooks."""
        cells = self.options.num_codebooks * self.options.num_anchors
        # Writing is linear, so the projections can act on the tokens or on the cells, whichever are fewer.
        by_token = starts is not None or sum(span.x.shape[1] for span in spans) <= cells
        values = [self._values(span.x) for span in spans] if by_token else None
        groups = self._groups()
        totals: list[Tensor] = []
        for group in groups:
            if len(groups) > 1 and torch.is_grad_enabled():
                parts = checkpoint(self._read_group, spans, values, starts, group, use_reentrant=False)
            else:
                parts = self._read_group(spans, values, starts, group)
            totals = [total + part for total, part in zip(totals, parts, strict=True)] if totals else parts
        return list(zip(totals[::2], totals[1::2], strict=True))

    def _read_group(
        self, spans: list[_Span], values: list[Tensor] | None, starts: Tensor | None, group: slice
    ) -> list[Tensor]:
        """One group's numerator and mass for each span, alternating. Sums over tokens are divided by their count."""
        x = spans[0].x
        dtype, wide, count = matmul_dtype(x), state_dtype(x), spans[0].lengths[:, :1, None]
        anchors = self._group_anchors(group, x)
        rows = values or [span.x for span in spans]
        with no_autocast(x):
            codes = [self._code(span, anchors, group) for span in spans]
            sizes = [cast(code.abs(), wide) for code in codes]
        if starts is not None:
            numerator = _read_documents(codes[0], cast(rows[0], dtype), starts) / spans[0].lengths.unsqueeze(-1)
            usage = _document_sums(sizes[0], starts) / spans[0].lengths.unsqueeze(-1)
            return [numerator, self._mass(sizes[0], usage, spans[0].lengths)]
        with no_autocast(x):
            cells = (
                _total(cast(code.mT @ cast(row, dtype), wide) for code, row in zip(codes, rows, strict=True)) / count
            )
        if values is None:
            weights = _total(code.sum(dim=1, dtype=wide).unsqueeze(-1) for code in codes) / count
            cells = self._values(cast(cells, x.dtype), weights)
        usage = _total(size.sum(dim=1, keepdim=True) for size in sizes) / count
        parts: list[Tensor] = []
        with no_autocast(x):
            for span, code, size in zip(spans, codes, sizes, strict=True):
                parts += [cast(code @ cast(cells, dtype), wide), self._mass(size, usage, span.lengths)]
        return parts

    def _mass(self, sizes: Tensor, usage: Tensor, lengths: Tensor) -> Tensor:
        """The denominator over the token count, from |w_i| and the mean of |w_j|."""
        if self.options.normalization == "reader":
            return sizes.sum(dim=-1) / lengths
        return (sizes * usage).sum(dim=-1)

    @torch.no_grad()
    def diagnose(
        self, x: Tensor, attention_mask: Tensor | None = None, position_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        """The live tokens' oriented "codes" [tokens, M, 2K] and read "mass" [tokens], and the "anchors"."""
        spans, starts = self._locate(x, attention_mask, position_ids)
        live = live_tokens(torch.ones_like(x[..., 0]) if attention_mask is None else attention_mask, x)
        groups = [(self._group_anchors(group, x), group) for group in self._groups()]
        logits = join_tokens([torch.cat([self._logits(span, *group) for group in groups], dim=-1) for span in spans])
        logits = logits[live].mT
        mass = join_tokens([mass for _, mass in self._read(spans, starts)])[live]
        return {"codes": torch.cat([logits, -logits], -1).softmax(-1), "anchors": self.anchors.detach(), "mass": mass}


def _total(terms: Iterator[Tensor]) -> Tensor:
    return sum(terms, next(terms))


def _document_sums(x: Tensor, starts: Tensor) -> Tensor:
    """For each token of x [B, T, F], the sum over its document."""
    documents = starts.cumsum(dim=1).unsqueeze(-1).expand(x.shape)
    return x.new_zeros(x.shape[0], x.shape[1] + 1, x.shape[2]).scatter_add(1, documents, x).gather(1, documents)


def _read_documents(code: Tensor, values: Tensor, starts: Tensor) -> Tensor:
    """Σ_j (w_i · w_j) value_j within each packed document: a scan each way, less the token that both counted."""
    code, values = code.unsqueeze(1), values.unsqueeze(1)
    earlier, _, _ = causal_scan(code, code, values, starts=starts)
    mirrored = code.flip(2)
    later, _, _ = causal_scan(mirrored, mirrored, values.flip(2), starts=starts.roll(-1, dims=1).flip(1))
    own = cast(code, earlier.dtype).square().sum(dim=-1, keepdim=True) * values
    return (earlier + later.flip(2) - own).squeeze(1)
