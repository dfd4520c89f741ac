"""A long input goes through the host's feed-forward in pieces.

Once attention is linear, that module's wide activations are most of a forward pass's memory. It maps each token by
itself, so its class is exchanged for a subclass that splits the input. Its keys and its hooks stay as they are.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

PIECE_TOKENS, DEVICE_PIECE_TOKENS = 2048, 16384


class _InPieces(nn.Module):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        whole = super().forward
        size = PIECE_TOKENS if x.is_cpu else DEVICE_PIECE_TOKENS
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or args or kwargs or x.shape[-2] < 2 * size:
            return whole(x, *args, **kwargs)
        return torch.cat([whole(piece) for piece in x.split(size, dim=-2)], dim=-2)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (type(self).__bases__[1],), self.__getstate__()


@functools.cache
def _in_pieces(kind: type) -> Any:
    return type(kind.__name__, (_InPieces, kind), {})


def _blank(kind: type) -> nn.Module:
    return object.__new__(_in_pieces(kind))


def feed_in_pieces(model: nn.Module) -> None:
    """Only a module of plain projections qualifies: a mixture of experts splits its tokens already."""
    for name, module in model.named_modules():
        weighted = (part for part in module.children() if next(part.parameters(), None) is not None)
        if name.endswith(".mlp") and all(type(part).__name__ in ("Linear", "Conv1D") for part in weighted):
            module.__class__ = _in_pieces(type(module))  # type: ignore[arg-type]
