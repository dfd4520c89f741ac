"""What a decoder layer needs for a training pass whose budget is scaled to its rows."""

from itertools import pairwise
from typing import Any

from ...ops.layout import RowFacts


class ScaledPass:
    """Stands in for the layer's cache in such a pass. `cache` is the one that the host made by itself, if any."""

    step = None

    def __init__(self, cache: Any) -> None:
        self.cache = cache


def longest_document(facts: RowFacts | None, length: int) -> int:
    """Its live tokens, among rows of `length`. A trace has no facts, and takes each row for one document."""
    if facts is None:
        return length
    starts = facts.starts or [[]]
    ends = facts.live_counts or [length] * len(starts)
    by_row = zip(starts * (len(ends) // len(starts)), ends, strict=True)
    return max(end - first for own, last in by_row for first, end in pairwise([0, *own, last]))
