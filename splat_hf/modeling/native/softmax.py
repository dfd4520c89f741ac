"""Softmax attention with rotary heads and a KV cache, and what it shares with DeltaFormer.

Shapes: B batch, T new tokens, S cache slots (the new tokens included), H heads, D head width.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers.cache_utils import Cache

from ...configuration.blocks import require_count, require_fraction, require_positive
from ...ops.position import check_mask, document_starts, rotary_frequencies, rotate, zero_padding
from ...ops.precision import state_dtype
from .codebook import check_input


class Placement(NamedTuple):
    """Where a call's tokens go, and what they may see."""

    slots: Tensor  # [T]
    positions: Tensor  # [B or 1, T]
    live: Tensor | None  # [B, T]
    documents: Tensor | None  # [B, S]: each slot's document, -1 if hidden. None if all are live and in one document.


def place(x: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, cache_layer: Any) -> Placement:
    """Locate x [B, T, ·] after the tokens that `cache_layer` holds. Column s of the mask is about slot s."""
    batch, length, _ = x.shape
    seen, size, is_static = 0, length, False
    if cache_layer is not None:
        seen, size = cache_layer.get_seq_length(), cache_layer.get_mask_sizes(length)[0]
        is_static = cache_layer.is_compileable
    slots = torch.arange(length, device=x.device) + seen
    if attention_mask is None and position_ids is None and not is_static:
        return Placement(slots, slots.unsqueeze(0), None, None)
    columns = torch.arange(size, device=x.device)
    filled = (columns <= slots[-1]).expand(batch, -1)
    if attention_mask is not None:
        check_mask(attention_mask, x)
        if attention_mask.shape[1] != size and not is_static:
            raise ValueError(
                f"attention_mask has {attention_mask.shape[1]} columns for {seen} cached and {length} new tokens. "
                "Pass one column for each of them."
            )
        filled = filled & pad(attention_mask != 0, (0, size - attention_mask.shape[1]))
    live, ranks = filled[:, slots], filled.cumsum(dim=1) - 1
    starts = document_starts(position_ids, live, x)
    if position_ids is None or starts is None:
        return Placement(slots, ranks[:, slots].clamp_min(0), live, filled.long() - 1)
    # The cache does not record documents, but a token at position p continues the p live tokens before it.
    first = live.long().argmax(dim=1, keepdim=True)
    beginning = (ranks[:, slots] - position_ids).gather(1, first)
    documents = torch.zeros_like(ranks).index_copy(1, slots, starts.cumsum(dim=1))
    return Placement(slots, position_ids, live, torch.where(filled & (ranks >= beginning), documents, -1))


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
        require_count(self, "hidden_size", "num_attention_heads")
        require_positive(self, "rope_theta")
        require_fraction(self, "dropout")
        if hidden_size % (2 * num_attention_heads):
            raise ValueError(
                f"hidden_size={hidden_size} over num_attention_heads={num_attention_heads} is not an even number, "
                "which rotary heads need. Make hidden_size a multiple of twice num_attention_heads."
            )
        self.q_proj = nn.Linear(hidden_size, hidden_size, bias=False)
        self.k_proj = nn.Linear(hidden_size, hidden_size, bias=False)
        self.v_proj = nn.Linear(hidden_size, hidden_size, bias=False)
        self.o_proj = nn.Linear(hidden_size, hidden_size, bias=False)

    def cache_layer(self, cache: Cache | None) -> Any:
        """This layer's part of `cache`, or None before a growing cache has one."""
        return cache.layers[self.layer_index] if cache is not None and self.layer_index < len(cache.layers) else None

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
            key, value = cache.update(key, value, self.layer_index)
        if documents is None and x.shape[1] in (1, key.shape[2]):
            is_causal = self.is_causal and x.shape[1] > 1
            return self.merge_heads(scaled_dot_product_attention(query, key, value, is_causal=is_causal))
        # Every token sees at least itself, so no row of the mask is empty.
        visible = None if documents is None else documents[:, None, slots, None] == documents[:, None, None, :]
        if self.is_causal:
            earlier = torch.arange(key.shape[2], device=x.device) <= slots.unsqueeze(-1)
            visible = earlier if visible is None else visible & earlier
        return self.merge_heads(scaled_dot_product_attention(query, key, value, attn_mask=visible))
