"""The bidirectional splat block (AbstractPhil): write values through a signed code, and read through the same code.

    out_i = Σ_j (w_i · w_j) value_j / mass_i

Shapes: B batch, T tokens, W hidden size, M codebooks, K anchors, F cells (K × the codebooks of one group).
"""

from collections.abc import Callable, Iterator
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
from .codebook import CodebookLayer, are_plain, check_input, join_tokens, optional_parameter, split_tokens

MASS_FLOOR = 1e-9
# Codebooks are taken in groups of this many cells. With several groups, backward makes each one's codes again.
GROUP_CELLS = 1024
# A learned rotation turns the whole address once per codebook, so it takes fewer codebooks at a time.
ROTATED_GROUP = 8
# Without gradients, addresses and codes of more numbers than this are made again for the read, rather than kept.
MOST_KEPT = 2**25

_Read = tuple[Tensor, Tensor]  # a numerator and a mass
_Coded = tuple[Tensor, Tensor, Tensor]  # a span's rows, its code, and the code's absolute values


class IdentityFrame(nn.Linear):
    """A linear map that starts as the identity."""

    def reset_parameters(self) -> None:
        initialization.copy_(self.weight, torch.eye(self.in_features, device=self.weight.device))

    reset_splat_parameters = reset_parameters


class _Span(NamedTuple):
    """A run of tokens. Every field is [B or 1, tokens, ...]."""

    x: Tensor
    positions: Tensor
    lengths: Tensor  # the live tokens of each token's document
    live: Tensor | None
    starts: Any
    ends: Any  # true where the next token starts a document
    address: Any = None  # unit vectors, already turned unless the rotation is learned
    rows: Any = None  # what the tokens write: themselves, or their values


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

        Positions count live tokens, unless `position_ids` [B, T] gives them. A packed document starts wherever they
        do not follow on.
        """
        outputs = (self._output(*read, x) for read in self._read(self._locate(x, attention_mask, position_ids)))
        return self.dropout(join_tokens(outputs, x.shape[1]))

    def _output(self, numerator: Tensor, mass: Tensor, x: Tensor) -> Tensor:
        output = cast(divide_by_mass(numerator, mass, MASS_FLOOR), autocast_dtype(x))
        return output if self.output_bias is None else output + cast(self.output_bias, output.dtype)

    def _locate(self, x: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None) -> list[_Span]:
        """Cut x into spans that fit a cache."""
        check_input(x, self.options.hidden_size)
        (batch, length, _), wide = x.shape, state_dtype(x)
        live = live_tokens(attention_mask, x)
        starts = document_starts(position_ids, live, x)
        counts = x.new_ones(1, length, dtype=torch.long) if live is None else live.long()
        positions = (counts.cumsum(dim=1) - 1).clamp_min(0) if position_ids is None else position_ids
        lengths, ends = counts.sum(dim=1, keepdim=True).expand(-1, length), None
        if starts is not None:
            documents, ends = starts.cumsum(dim=1), starts.roll(-1, dims=1)
            sums = counts.new_zeros(batch, length + 1).scatter_add(1, documents, counts.expand(batch, -1))
            lengths = sums.gather(1, documents)
        columns = (x, positions.to(wide), lengths.clamp_min(1).to(wide), live, starts, ends)
        return [_Span(*span) for span in split_tokens(span_length(x, batch * self._widest(), 128), *columns)]

    def _widest(self) -> int:
        """The numbers in a token's address or in one group's code, whichever are more."""
        return max(self.options.hidden_size, min(self.options.num_codebooks * self.options.num_anchors, GROUP_CELLS))

    def _addressed(self, span: _Span, by_token: bool) -> _Span:
        """The span with its `address` and `rows`."""
        if span.address is not None:
            return span
        tokens, wide = zero_padding(span.x, span.live), state_dtype(span.x)
        address = cast(tokens if self.address_proj is None else self.address_proj(tokens), wide)
        if self.offset is not None:  # in units of the address's RMS, so padding stays zero and scale is irrelevant
            offset = cast(self.offset, wide) * self.options.hidden_size**-0.5
            address = address.addcmul(address.norm(dim=-1, keepdim=True), offset)
        if self.options.rotary and self.phase is None:
            address = rotate(address, span.positions.unsqueeze(-1) * self._frequencies(address))
        rows = cast(self._values(tokens) if by_token else tokens, matmul_dtype(tokens))
        return span._replace(address=unit_vectors(address), rows=rows)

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

    def _read(self, spans: list[_Span]) -> Iterator[_Read]:
        """Each span's numerator [B, T, W] and mass [B, T], summed over all codebooks."""
        length, cells = sum(span.x.shape[1] for span in spans), self.options.num_codebooks * self.options.num_anchors
        # Writing is linear, so the projections can act on the tokens or on the cells, whichever are fewer.
        exporting = torch.compiler.is_exporting()  # one graph serves every length
        by_token = exporting or spans[0].starts is not None or length <= cells
        by_token = by_token or not are_plain(self.v_proj, self.o_proj)
        if exporting or torch.is_grad_enabled() or len(spans[0].x) * length * self._widest() <= MOST_KEPT:
            spans = [self._addressed(span, by_token) for span in spans]
        groups = self._groups()
        totals: dict[int, _Read] = {}
        for group in groups:
            if len(groups) > 1 and torch.is_grad_enabled() and not exporting:
                parts: Any = checkpoint(
                    lambda group: list(self._read_group(spans, group, by_token)), group, use_reentrant=False
                )
            else:
                parts = self._read_group(spans, group, by_token)
            for index, (numerator, mass) in parts:
                if index in totals:
                    numerator, mass = numerator + totals[index][0], mass + totals[index][1]
                totals[index] = numerator, mass
        return (totals.pop(index) for index in range(len(spans)))

    def _read_group(self, spans: list[_Span], group: slice, by_token: bool) -> Iterator[tuple[int, _Read]]:
        """One group's parts of the reads, each with the index of its span."""
        anchors = self._group_anchors(group, spans[0].x)

        def coded(index: int) -> _Coded:
            span = self._addressed(spans[index], by_token)
            with no_autocast(span.x):
                code = self._code(span, anchors, group)
            return span.rows, code, cast(code.abs(), state_dtype(code))

        kept = [] if spans[0].address is None else [coded(index) for index in range(len(spans))]
        lookup = (lambda index: kept[index]) if kept else coded
        return (
            self._read_rows(spans, lookup, by_token) if spans[0].starts is None else self._read_documents(spans, lookup)
        )

    def _read_rows(
        self, spans: list[_Span], coded: Callable[[int], _Coded], by_token: bool
    ) -> Iterator[tuple[int, _Read]]:
        """When each row is one document: write all spans, then read each. Sums are divided by the token count."""
        x, count = spans[0].x, spans[0].lengths[:, :1, None]
        cells = weights = usage = torch.zeros_like(count)
        for index in range(len(spans)):
            rows, code, sizes = coded(index)
            with no_autocast(x):
                cells = cells + code.mT @ rows
            weights, usage = weights + code.sum(dim=1, dtype=count.dtype)[..., None], usage + sizes.sum(1, keepdim=True)
        cells = cells / count if by_token else self._values(cast(cells / count, x.dtype), weights / count)
        for index, span in enumerate(spans):
            _, code, sizes = coded(index)
            with no_autocast(x):
                numerator = cast(code @ cast(cells, code.dtype), count.dtype)
            yield index, (numerator, self._mass(sizes, (sizes * usage).sum(dim=-1)) / span.lengths)

    def _read_documents(self, spans: list[_Span], coded: Callable[[int], _Coded]) -> Iterator[tuple[int, _Read]]:
        """Within packed documents: a scan each way, of which each counts half of a token's own write."""
        for backwards in (False, True):
            memory = usage = None
            for index in range(len(spans))[:: -1 if backwards else 1]:
                span = spans[index]
                rows, code, sizes = ((x.flip(1) if backwards else x).unsqueeze(1) for x in coded(index))
                starts = span.ends.flip(1) if backwards else span.starts
                numerator, _, memory = causal_scan(code, code, rows, starts=starts, state=memory)
                with no_autocast(sizes):
                    _, agreement, usage = causal_scan(sizes, sizes, sizes[..., :0], starts=starts, state=usage)
                own = sizes.square().sum(dim=-1) / 2
                read = numerator - own.unsqueeze(-1) * rows, self._mass(sizes / 2, agreement - own)
                numerator, mass = (x[:, 0].flip(1) if backwards else x[:, 0] for x in read)
                yield index, (numerator / span.lengths.unsqueeze(-1), mass / span.lengths)

    def _mass(self, sizes: Tensor, agreement: Tensor) -> Tensor:
        """The denominator, from |w_i| and |w_i| · Σ_j |w_j|."""
        return sizes.sum(dim=-1) if self.options.normalization == "reader" else agreement

    @torch.no_grad()
    def diagnose(
        self, x: Tensor, attention_mask: Tensor | None = None, position_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        """The live tokens' oriented "codes" [tokens, M, 2K] and read "mass" [tokens], and the "anchors"."""
        spans = [self._addressed(span, False) for span in self._locate(x, attention_mask, position_ids)]
        live = live_tokens(torch.ones_like(x[..., 0]) if attention_mask is None else attention_mask, x)
        groups = [(self._group_anchors(group, x), group) for group in self._groups()]
        logits = torch.cat([torch.cat([self._logits(span, *group) for group in groups], dim=-1) for span in spans], 1)
        logits = logits[live].mT
        mass = torch.cat([mass for _, mass in self._read(spans)], dim=1)[live]
        return {"codes": torch.cat([logits, -logits], -1).softmax(-1), "anchors": self.anchors.detach(), "mass": mass}
