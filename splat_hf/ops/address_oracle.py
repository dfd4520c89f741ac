"""The address as its formula reads, with autograd's own gradients."""

import torch
from torch import Tensor
from torch.nn.functional import normalize


def naive_oriented_code(x: Tensor, anchors: Tensor, temperature: float | Tensor) -> Tensor:
    """Oracle of `oriented_code`."""
    cosines = torch.einsum("bhtd,hkd->bhtk", normalize(x, dim=-1), normalize(anchors, dim=-1))
    logits = cosines / (temperature.reshape(-1, 1, 1) if isinstance(temperature, Tensor) else temperature)
    return torch.cat([logits, -logits], dim=-1).softmax(dim=-1)
