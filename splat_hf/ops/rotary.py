"""A host's rotary embedding, at any position. Features i and i + R/2 form a plane, and those beyond R stay."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rotary(NamedTuple):
    frequencies: Tensor  # [R]: each plane's angle for a position, negated in the first half
    scale: float  # what the host multiplies the rotated features of queries and of keys by

    def angles(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The arguments of `turn` for positions [...]."""
        angles = positions.unsqueeze(-1) * self.frequencies
        return angles.cos(), angles.sin()

    def query_angles(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Queries carry the keys' scale too, so that a stored key is a pure rotation of the host's."""
        cos, sin = self.angles(positions)
        return cos * self.scale**2, sin * self.scale**2


def turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate x [..., D] by cos and sin [..., R], where sin is negated in its first half."""
    width = cos.shape[-1]
    if width < x.shape[-1]:
        return torch.cat([turn(x[..., :width], cos, sin), x[..., width:]], dim=-1)
    return torch.addcmul(x * cos, x.roll(width // 2, dims=-1), sin).to(x.dtype)
