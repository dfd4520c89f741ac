"""The oracle of `slots.evictions`: the same contest, one token at a time."""

import heapq

import torch
from torch import Tensor

from .slots import NEVER


def naive_evictions(order: Tensor, first: int, length: int, places: int) -> Tensor:
    gone = torch.full_like(order, NEVER)
    for row, standings in enumerate(order.tolist()):
        held = sorted((standings[entry], entry) for entry in range(first))
        for query in range(length):
            heapq.heappush(held, (standings[first + query], first + query))
            if len(held) > places:
                gone[row, heapq.heappop(held)[1]] = query
    return gone
