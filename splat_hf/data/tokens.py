"""Turn rows into a stream of tokens."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from .rows import Rows

PIECE_CHARACTERS = 4096
TOKENIZER_BATCH = 64


def batched(items: Iterable[Any], size: int = TOKENIZER_BATCH) -> Iterator[list[Any]]:
    """Lists of `size` items; the last may be shorter."""
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def opening_tokens(tokenizer: Any) -> list[int]:
    """The beginning-of-text token, if this tokenizer puts one before a text."""
    return [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]


def token_pieces(rows: Rows, tokenizer: Any) -> Iterator[tuple[list[int], bool]]:
    """The tokens of `rows` with no special ones, piece by piece, and whether a document ends with each piece.

    A row of a table is one document, and so is a whole .txt file.
    """

    def texts() -> Iterator[tuple[str, bool]]:
        for part in rows.parts():
            if not rows.running_text:
                yield from ((row["text"], True) for row in part)
                continue
            piece = ""
            for row in part:
                # Cut before a line that has text, since a run of blank lines may be one token.
                if len(piece) >= PIECE_CHARACTERS and row["text"].strip():
                    yield piece, False
                    piece = ""
                piece += row["text"]
            if piece:
                yield piece, True

    for batch in batched(texts()):
        encoded = tokenizer([text for text, _ in batch], add_special_tokens=False, verbose=False).input_ids
        yield from zip(encoded, (ends for _, ends in batch), strict=True)


def document_tokens(rows: Rows, tokenizer: Any) -> Iterator[tuple[int, bool]]:
    """Each token as a causal model reads it, with the marks around documents, and whether a document starts at it."""
    opening, closing = opening_tokens(tokenizer), [tokenizer.eos_token_id] * (tokenizer.eos_token_id is not None)
    starts = True
    for tokens, ends in token_pieces(rows, tokenizer):
        for token in opening * starts + tokens + closing * ends:
            yield token, starts
            starts = False
        starts = starts or ends
