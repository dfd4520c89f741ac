"""DeltaFormer as a layer, with padding, packed documents and cached decoding."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache

from ...ops.deltaformer import deltaformer_solve
from ...ops.position import zero_padding
from .codebook import check_input, refuse_open_length
from .placement import place
from .softmax import RotaryHeads


class DeltaFormerAttention(RotaryHeads):
    """Causal rotary attention in which a token first erases from its value what the earlier tokens predict.

    How much it erases is β, a learned sigmoid per head. Time is quadratic in the length and memory linear.

    Args:
        hidden_size: the width of input and output.
        num_attention_heads: `hidden_size` must be a multiple of twice this.
        rope_theta: the base of the rotary frequencies.
        dropout: on the output.
        layer_index: this layer's place in a `Cache`.

    >>> DeltaFormerAttention(32, num_attention_heads=4)(torch.randn(2, 9, 32)).shape
    torch.Size([2, 9, 32])
    """

    def __init__(self, hidden_size: int, num_attention_heads: int, **options: Any) -> None:
        super().__init__(hidden_size, num_attention_heads, **options)
        self.beta_proj = nn.Linear(hidden_size, num_attention_heads)

    def forward(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """Attend over x [B, T, hidden_size], and over the earlier tokens in `cache`.

        `attention_mask` [B, cached + T] marks the live tokens with 1. Positions count live tokens, unless
        `position_ids` [B, T] gives them. A packed document starts wherever they do not follow on.
        """
        check_input(x, self.hidden_size)
        refuse_open_length(x, "deltaformer_attention")
        past = self.cache_layer(cache)
        slots, positions, live, documents = place(x, attention_mask, position_ids, past)
        x = zero_padding(x, live)
        query, key, value = self.split_heads(x, positions)
        keys, cached = key, 0
        if past is not None and past.is_initialized and past.keys.numel():
            cached = past.keys.shape[2]
            keys = torch.cat([past.keys.to(key), key], dim=2)
            value = torch.cat([past.values.to(value), value], dim=2)
        if documents is not None:  # a static cache's buffer reaches beyond the tokens that it holds
            unwritten = torch.arange(cached, device=x.device) >= slots[0]
            documents = torch.cat([documents[:, :cached].masked_fill(unwritten, -1), documents[:, slots]], dim=1)
        output, solved = deltaformer_solve(query, keys, value, self.beta_proj(x).sigmoid().mT, documents)
        if cache is not None:
            cache.update(key, solved, self.layer_index)
        return self.merge_heads(output)
