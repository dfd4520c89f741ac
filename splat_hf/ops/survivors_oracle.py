"""The oracle of `survivors.boundaries_survived`: the same contest, one boundary and one eviction at a time."""

import torch
from torch import Tensor


def naive_boundaries_survived(levels: Tensor, left: Tensor, keep: Tensor, sinks: int) -> Tensor:
    survived = torch.full(levels.shape, left.shape[2])
    for row in range(levels.shape[0]):
        for head in range(levels.shape[1]):
            held: list[tuple[bool, int, int]] = []
            arrived = 0
            for boundary, count in enumerate(left[row, head].tolist()):
                held += [(token < sinks, int(levels[row, head, token]), token) for token in range(arrived, count)]
                arrived = count
                while len(held) > keep[head]:
                    lowest = min(held)
                    held.remove(lowest)
                    survived[row, head, lowest[2]] = boundary
    return survived
