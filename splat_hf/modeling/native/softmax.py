"""Softmax attention with rotary heads and a KV cache, and what it shares with DeltaFormer.

Shapes: B batch, T new tokens, S cache slots (the new tokens included), H heads, D head width.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers.cache_utils import Cache

from ...configuration.blocks import check_heads, check_option
from ...ops.position import rotary_frequencies, rotate, zero_padding
from ...ops.precision import cast, span_length, state_dtype
from .codebook import check_input
from .placement import place


class RotaryHeads(nn.Module):
    """The four projections of multi-head attention, with rotary queries and keys."""

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        *,
        rope_theta: float = 10000.0,
        dropout: float = 0.0,
        layer_index: int = 0,
    ) -> None:
        super().__init__()
        self.hidden_size, self.num_attention_heads = hidden_size, num_attention_heads
        self.rope_theta, self.dropout, self.layer_index = rope_theta, dropout, layer_index
        for name in ("hidden_size", "num_attention_heads", "rope_theta", "dropout", "layer_index"):
            check_option(name, getattr(self, name))
        check_heads(hidden_size, num_attention_heads)
        self.q_proj = nn.Linear(hidden_size, hidden_size, bias=False)
        self.k_proj = nn.Linear(hidden_size, hidden_size, bias=False)
        self.v_proj = nn.Linear(hidden_size, hidden_size, bias=False)
        self.o_proj = nn.Linear(hidden_size, hidden_size, bias=False)

    def cache_layer(self, cache: Cache | None) -> Any:
        """This layer's part of `cache`, which a growing cache is given here."""
        while cache is not None and len(cache.layers) <= self.layer_index:
            cache.layers.append(cache.layer_class_to_replicate())
        return None if cache is None else cache.layers[self.layer_index]

    def split_heads(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [B, H, T, D]."""
        query, key, value = (
            project(x).unflatten(-1, (self.num_attention_heads, -1)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        frequencies = rotary_frequencies(query.shape[-1], self.rope_theta, x.device, state_dtype(x))
        angles = positions[:, None, :, None] * frequencies
        return rotate(query, angles), rotate(key, angles), value

    def merge_heads(self, heads: Tensor) -> Tensor:
        return nn.functional.dropout(self.o_proj(heads.transpose(1, 2).flatten(2)), self.dropout, self.training)


class SoftmaxAttention(RotaryHeads):
    """Scaled dot-product attention. Its arguments are `DeltaFormerAttention`'s, and `is_causal`."""

    def __init__(self, hidden_size: int, num_attention_heads: int, *, is_causal: bool = True, **options: Any) -> None:
        super().__init__(hidden_size, num_attention_heads, **options)
        self.is_causal = is_causal

    def forward(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        check_input(x, self.hidden_size)
        slots, positions, live, documents = place(x, attention_mask, position_ids, self.cache_layer(cache))
        query, key, value = self.split_heads(zero_padding(x, live), positions)
        if cache is not None:
            key, value = (cast(held, query.dtype) for held in cache.update(key, value, self.layer_index))
        (batch, length, _), size = x.shape, key.shape[2]
        if documents is None and length in (1, size):
            is_causal = self.is_causal and length > 1
            return self.merge_heads(scaled_dot_product_attention(query, key, value, is_causal=is_causal))

        def attend(rows: slice) -> Tensor:
            """A span of queries under its own mask. Every token sees at least itself, so no row of it is empty."""
            end = size - max(length - rows.stop, 0) if self.is_causal and rows.stop else size
            visible = (
                None if documents is None else documents[:, None, slots[rows], None] == documents[:, None, None, :end]
            )
            if self.is_causal:
                earlier = torch.arange(end, device=x.device) <= slots[rows, None]
                visible = earlier if visible is None else visible & earlier
            return scaled_dot_product_attention(query[:, :, rows], key[:, :, :end], value[:, :, :end], visible)

        if torch.compiler.is_exporting():
            return self.merge_heads(attend(slice(None)))
        span = span_length(x, batch * size, 256)
        if length > span and torch.is_grad_enabled():  # backward makes each mask again
            attend = functools.partial(checkpoint, attend, use_reentrant=False)
        return self.merge_heads(torch.cat([attend(slice(row, row + span)) for row in range(0, length, span)], dim=2))
