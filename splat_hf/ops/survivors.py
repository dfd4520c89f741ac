"""Which tokens a head keeps at each of a run of boundaries.

A token gets a level when it leaves the window, and the level never changes. So the tokens that survive a boundary are
the best of all that have left the window by then, and one sort serves every boundary.

Shapes: B rows, H heads, S boundaries, P candidates, which are in the order of their arrival.
"""

import torch
from torch import Tensor

HIGHEST = 2**29  # of levels


def level_of(score: Tensor) -> Tensor:
    """A score in 256ths, so that rounding seldom makes a prompt and a run of steps keep different tokens."""
    return (score * 256).nan_to_num(0).clamp(-HIGHEST, HIGHEST).int()


def boundaries_survived(levels: Tensor, left: Tensor, keep: Tensor, sinks: int) -> Tensor:
    """How many of the boundaries each candidate survives, [B, H, P]. Of two equal levels the older is evicted first.

    Args:
        levels: [B, H, P]. Those of candidates that never leave the window do not matter.
        left: [B, H, S], how many candidates have left the window at each boundary. It never falls.
        keep: [H], how many of those a head keeps.
        sinks: the first candidates, which stand above every level.
    """
    arrival = torch.arange(levels.shape[2], device=levels.device)
    standing = levels.masked_fill(arrival < sinks, HIGHEST + 1).long() * 2**32 + arrival
    best_first = standing.argsort(dim=2, descending=True)
    has_left = best_first.unsqueeze(2) < left.unsqueeze(3)
    place = has_left.cumsum(dim=3, dtype=torch.int32)
    survives = ~has_left | (place <= keep.view(-1, 1, 1))
    return torch.empty_like(best_first).scatter(2, best_first, survives.sum(dim=2))


def pack(chosen: Tensor, items: Tensor, starts: Tensor, size: int) -> Tensor:
    """List the chosen items of each head in order, from that head's start: [B, S, size], with 0 elsewhere.

    Args:
        chosen: bool [B, H, S, P].
        items: [B, H, P].
        starts: [H].
    """
    rows, _, boundaries, _ = chosen.shape
    # Places count from 1 here. What is not chosen goes to place 0, which is then cut off.
    places = (chosen.cumsum(dim=3) + starts.view(-1, 1, 1)) * chosen
    every_item = items.flatten(1).unsqueeze(1).expand(-1, boundaries, -1)
    packed = items.new_zeros(rows, boundaries, size + 1).scatter(2, places.transpose(1, 2).flatten(2), every_item)
    return packed[:, :, 1:].contiguous()
