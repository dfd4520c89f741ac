"""Rows that hold several documents, cut into rounds in which each row has at most one.

Shapes: B rows, T tokens, Hq query heads, D head width.
"""

from itertools import pairwise, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.layout import take, upload
from .state import HOST


class Document(NamedTuple):
    """A run of a row's compacted tokens."""

    first: int
    length: int
    restarts: bool  # whether it begins here, and does not continue the row's state


class Round(NamedTuple):
    tokens: Tensor | None  # [B, ·]: each row's tokens, and then filler. None if the round takes the call as it is
    live_counts: list[int]
    restarts: Tensor  # bool [B], on the host


class Rounds(NamedTuple):
    each: list[Round]
    places: Tensor | None  # [B, T]: where each token stands once the rounds are put end to end

    def joined(self, outputs: list[Tensor]) -> Tensor:
        """The rounds' outputs [B, Hq, ·, D] in the order of the call's tokens."""
        return outputs[0] if self.places is None else take(torch.cat(outputs, dim=2), self.places)


def rounds_of(starts: list[list[int]], live_counts: list[int], length: int, device: torch.device) -> Rounds:
    """`starts` lists the tokens at which a document starts: for each row, or once for all."""
    by_row = starts * (len(live_counts) // len(starts))
    documents = [_documents(own, count) for own, count in zip(by_row, live_counts, strict=True)]
    by_round = list(zip_longest(*documents, fillvalue=Document(0, 0, restarts=False)))
    restarts = [torch.tensor([document.restarts for document in group], device=HOST) for group in by_round]
    if len(by_round) == 1:
        return Rounds([Round(None, live_counts, restarts[0])], None)

    rounds = []
    places = torch.zeros(len(live_counts), length, dtype=torch.long, device=HOST)
    taken = 0
    for group, own_restarts in zip(by_round, restarts, strict=True):
        token = torch.arange(max(document.length for document in group), device=HOST)
        index = torch.stack([(document.first + token).clamp_max(length - 1) for document in group])
        rounds.append(Round(upload(index, device), [document.length for document in group], own_restarts))
        for row, document in enumerate(group):
            places[row, document.first : document.first + document.length] = taken + token[: document.length]
        taken += len(token)
    return Rounds(rounds, upload(places, device))


def _documents(starts: list[int], live_count: int) -> list[Document]:
    firsts = sorted({0, *starts})
    return [Document(first, end - first, first in starts) for first, end in pairwise([*firsts, live_count])]
