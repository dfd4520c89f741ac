"""A host's rotary embedding, at any position. Features i and i + R/2 form a plane, and those beyond R stay."""

from typing import NamedTuple

import torch
from torch import Tensor

from .precision import cast

Angles = tuple[Tensor, Tensor]  # the cos and the sin that `turn` takes


class Rotary(NamedTuple):
    frequencies: Tensor  # [R]: each plane's angle for a position, negated in the first half
    scale: float  # what the host multiplies the rotated features of queries and of keys by
    stretched: Tensor | None = None  # [R]: what the host uses now, if it changes its frequencies with the length

    def angles(self, positions: Tensor) -> Angles:
        """The angles that turn a vector forward by positions [...]."""
        angles = positions.unsqueeze(-1) * self.frequencies
        return angles.cos(), angles.sin()

    def host_angles(self, positions: Tensor) -> Angles:
        """The angles by which the host has turned the vectors at these positions."""
        if self.stretched is None:
            return self.angles(positions)
        return Rotary(self.stretched, self.scale).angles(positions)

    def undoing(self, angles: Angles) -> Angles:
        """The angles that take both this rotation and the host's scale off a vector."""
        cos, sin = angles
        return (cos, -sin) if self.scale == 1 else (cos / self.scale, sin / -self.scale)

    def moving(self, positions: Tensor, targets: Tensor) -> Angles:
        """The angles that turn a host's vector as if it stood at `targets`.

        The host's own angles are undone as it rounded them, so a large position leaves no error behind.
        """
        host_cos, host_sin = self.host_angles(positions)
        cos, sin = self.angles(targets)
        return cos * host_cos + sin * host_sin, sin * host_cos - cos * host_sin


def turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate x [..., D] by cos and sin [..., R], where sin is negated in its first half."""
    width = cos.shape[-1]
    if width < x.shape[-1]:
        return torch.cat([turn(x[..., :width], cos, sin), x[..., width:]], dim=-1)
    return cast(torch.addcmul(x * cos, x.roll(width // 2, dims=-1), sin), x.dtype)
