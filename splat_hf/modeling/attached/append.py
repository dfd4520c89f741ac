"""`append`, the first of a decoder layer's two functions: it takes tokens that cross no boundary.

It is an ordinary key/value cache. Each token is written after its head's others, and its query reads them all. It is a
function of tensors alone, so a compiled step holds nothing else.

Shapes: B rows, H key/value heads, Hq query heads, N entries of a row, T tokens, D head width.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.attend import Read, merge
from ...ops.layout import upload
from ...ops.segments import DistanceBias, Partition, read_segments
from .layer import HostCall
from .state import Segments
from .tokens import Tokens


class Target(NamedTuple):
    """A state's entries, and where T tokens go in them. The tensors lie on the tokens' device."""

    keys: Tensor  # [B·N, D]: the rows end to end
    values: Tensor  # [B·N, D]
    positions: Tensor  # [B·N]
    parts: Partition
    places: Tensor  # [B·H·T]: the entry of each token in each head
    lengths: Tensor  # int32 [B, H]: the entries that each segment uses with the new ones
    shift: Tensor | None  # [B], or None if the host's rotation stands

    @classmethod
    def of(cls, state: Segments, length: int, shifted: bool) -> "Target":
        """The state must have room for `length` more tokens in each segment."""
        device = state.keys.device
        places = upload(state.parts.starts + state.held, device)
        if torch.compiler.is_compiling() or length > 1:
            places = places.unsqueeze(2) + torch.arange(length, device=device)
        lengths = upload((state.held + length).int(), device)
        shift = state.shift if shifted else None
        width = state.keys.shape[2]
        entries = state.keys.view(-1, width), state.values.view(-1, width), state.positions.view(-1)
        return cls(*entries, state.parts, places.flatten(), lengths, shift)

    def moved_on(self) -> "Target":
        """The target of the next single token."""
        return Target(self.keys, self.values, self.positions, self.parts, self.places + 1, self.lengths + 1, self.shift)


def append(target: Target, tokens: Tokens, call: HostCall) -> Read:
    """Write the tokens into the target, in place, and return their queries' exact read, [B, Hq, T, ·]."""
    query, key = tokens.shifted(target.shift, call.rotary)
    rows, heads, length, width = key.shape
    positions = tokens.given_positions()

    def positions_by_head() -> Tensor:
        return positions.int().unsqueeze(1).expand(rows, heads, length).flatten()

    target.keys.index_copy_(0, target.places, key.reshape(-1, width))
    target.values.index_copy_(0, target.places, tokens.value.reshape(-1, width))
    target.positions.index_copy_(0, target.places, tokens.once(("positions", heads), positions_by_head))

    keys = target.keys.view(rows, -1, width)
    values = target.values.view(rows, -1, width)
    bias = None if call.bias is None else DistanceBias(call.bias, target.positions.view(rows, -1), positions)
    near = read_segments(query, keys, values, target.parts, target.lengths, call.softmax, bias)
    return near if tokens.extra is None else merge(near, tokens.extra)
