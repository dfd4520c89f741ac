"""The tokens on which a model is measured."""

from collections.abc import Iterator
from itertools import islice, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.rows import Rows
from ..data.tokens import causal_pieces, documents

MAX_TOKENS = 2**27
MOST_STRETCHES = 16  # more would leave each too short to be a context


def draw_tokens(rows: Rows, tokenizer: Any, count: int, multiple: int = 1) -> Tensor:
    """Up to `count` tokens, cut to a `multiple`: an equal stretch from the start of each of `rows.parts`, or all of it.

    Of very many files, the stretches start at evenly spaced ones and run on into the next.
    """
    if count > MAX_TOKENS:
        raise ValueError(f"At most {MAX_TOKENS:,} tokens are read, and this asks for {count:,}. Use fewer windows.")

    def stretch(indices: np.ndarray) -> Iterator[int]:
        texts = (document for index in indices for document in documents(rows, rows.parts[index]))
        return (token for piece in causal_pieces(texts, tokenizer) for token in piece.tokens)

    turns = zip_longest(*map(stretch, np.array_split(np.arange(len(rows.parts)), min(len(rows.parts), MOST_STRETCHES))))
    tagged = ((owner, token) for turn in turns for owner, token in enumerate(turn) if token is not None)
    drawn = np.fromiter(islice(tagged, count), dtype=(np.int32, 2))
    owners, tokens = drawn[: len(drawn) // multiple * multiple].T
    return torch.from_numpy(tokens[owners.argsort(kind="stable")]).long()
