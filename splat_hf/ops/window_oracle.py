"""An encoder's two reads, through length × length matrices."""

import torch
from torch import Tensor

from .attend import Read, Softmax, scores_of


def plain_window_attention(
    query: Tensor, key: Tensor, value: Tensor, window: int, sinks: int, softmax: Softmax, bias: Tensor | None = None
) -> Read:
    """Unpadded query, key and value [B, H, T, D]. `bias` [H, T, T] is added to the scores."""
    token = torch.arange(key.shape[2], device=key.device)
    visible = ((token - token[:, None]).abs() < window) | (token < sinks)
    scores = (scores_of(query, key, softmax) + (0 if bias is None else bias)).masked_fill(~visible, -torch.inf)
    return scores.softmax(dim=-1) @ value, scores.logsumexp(dim=-1, keepdim=True)


def plain_sum_beyond(query: Tensor, key: Tensor, value: Tensor, window: int) -> Tensor:
    token = torch.arange(key.shape[2], device=key.device)
    return (query @ key.mT * ((token - token[:, None]).abs() >= window)) @ value
