"""Turn existing checkpoints, and the reference's blocks, into splat ones."""

from .api import convert
from .reference import from_reference

__all__ = ["convert", "from_reference"]
