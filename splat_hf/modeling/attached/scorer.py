"""What decides which tokens keep a slot. Shapes: B batch, H key/value heads, T tokens, D head width."""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers import initialization as init

from ...ops.precision import no_autocast, state_dtype

HIDDEN = 32


class Scorer(nn.Module):
    """A linear map plus a small MLP, from a token's keys and values in all the layer's heads to one score a head.

    Conversion fits these tensors. They are buffers, since a choice among tokens gives them no gradient.
    """

    center: Tensor
    spread: Tensor
    inner: Tensor
    outer: Tensor
    slope: Tensor  # how much a score gains for each token that it arrives later

    def __init__(self, heads: int, head_dim: int) -> None:
        super().__init__()
        size = 2 * heads * head_dim
        shapes = {"center": [size], "spread": [size], "inner": [size, HIDDEN + heads], "outer": [HIDDEN, heads]}
        for name, shape in (shapes | {"slope": [heads, 1]}).items():
            self.register_buffer(name, torch.empty(shape))

    def reset_parameters(self) -> None:
        for name, tensor in self.named_buffers():
            init.constant_(tensor, float(name == "spread"))

    def features(self, key: Tensor, value: Tensor) -> Tensor:
        """[B, T, 2·H·D], standardised, of unrotated keys and values [B, H, T, D]."""
        both = torch.cat([key.transpose(1, 2), value.transpose(1, 2)], dim=2).flatten(2).to(state_dtype(key))
        return ((both - self.center) / self.spread).clamp_(-6, 6)

    def worth(self, features: Tensor) -> Tensor:
        with no_autocast(features):
            inner = features @ self.inner.to(features.dtype)
            return (inner[..., HIDDEN:] + silu(inner[..., :HIDDEN]) @ self.outer.to(features.dtype)).mT

    def forward(self, key: Tensor, value: Tensor, rank: Tensor) -> Tensor:
        """The scores [B, H, T] of tokens with these ranks [B, H, T] in their documents; negative for no token."""
        worth = self.worth(self.features(key.detach(), value.detach()))
        return worth + self.slope * rank.to(worth.dtype)
