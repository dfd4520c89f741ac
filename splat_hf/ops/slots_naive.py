"""The oracle of `slots.evictions`: the same contest, one token at a time."""

import torch
from torch import Tensor


def naive_evictions(standing: Tensor, arrival: Tensor, length: int) -> Tensor:
    evicted = []
    for standings, arrivals in zip(standing.tolist(), arrival.tolist(), strict=True):
        gone: list[int] = []
        for query in range(length):
            waiting = (entry for entry, first in enumerate(arrivals) if first <= query and entry not in gone)
            gone.append(min(waiting, key=standings.__getitem__))
        evicted.append(gone)
    return torch.tensor(evicted)
