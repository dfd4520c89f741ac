"""The inputs on which a conversion is trained and judged, of any kind."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Batch = dict[str, Tensor]

HELD_OUT_SEQUENCES = 4
LEAST_SEQUENCES = HELD_OUT_SEQUENCES + 2
SHUFFLED = 256  # batches or images held in memory for shuffling


@dataclass
class Calibration:
    """Training and held-out inputs, which share nothing.

    Args:
        batches: `batches(tokens, seed)` is an endless stream of batches of about that many tokens.
        held_out: batches for the report. A decoder's are the consecutive sequences of one stretch of text.
        length: the tokens in a row. For images and audio it is 0 until the model has read one.
        long_batches: with `max_length`, `long_batches(seed)` is an endless stream of rows beyond the teacher's `limit`.
    """

    batches: Callable[[int, int], Iterator[Batch]]
    held_out: list[Batch]
    preprocessor: Any
    length: int
    long_batches: Callable[[int], Iterator[Batch]] | None = None
    limit: int | None = None
