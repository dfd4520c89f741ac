"""Turn rows into a stream of tokens. A tokenizer takes some 200 bytes a character, so it is only ever given pieces."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from .chats import render_chat
from .rows import Row, Rows, is_running

PIECE_CHARACTERS = 4096
TOKENIZER_BATCH = 64
# Tokens do not reach across the start of a space between two words, and seldom across that of any other gap.
LAST_GAP = re.compile(r".*\S(?= \S)|.*\S(?=\s)", re.DOTALL)


class Piece(NamedTuple):
    """Some tokens of a document. `answers` says, for a chat only, which of them are the assistant's."""

    tokens: list[int]
    starts: bool
    ends: bool
    answers: list[bool] | None


def batched(items: Iterable[Any], size: int = TOKENIZER_BATCH) -> Iterator[list[Any]]:
    """Lists of `size` items; the last may be shorter."""
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def interleave(streams: Iterable[Iterable[Any]]) -> Iterator[Any]:
    """An item from each stream in turn, until all have ended."""
    waiting = deque(map(iter, streams))
    while waiting:
        for item in islice(stream := waiting.popleft(), 1):
            waiting.append(stream)
            yield item


def opening_tokens(tokenizer: Any) -> list[int]:
    """The beginning-of-text token, if this tokenizer puts one before a text."""
    return [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]


def cut(texts: Iterable[str]) -> Iterator[tuple[str, int, bool]]:
    """The joined `texts` in short pieces, cut between words: each with its offset, and whether it is the last."""
    waiting, offset = "", 0
    for text in texts:
        waiting, start = waiting + text, 0
        while len(waiting) - start > PIECE_CHARACTERS:
            gap = LAST_GAP.match(waiting, start, start + PIECE_CHARACTERS)
            end = gap.end() if gap else start + PIECE_CHARACTERS
            yield waiting[start:end], offset + start, False
            start = end
        waiting, offset = waiting[start:], offset + start
    if waiting:
        yield waiting, offset, True


def clip(text: str, tokenizer: Any, length: int) -> str:
    """Enough of `text` for the tokenizer to truncate it to the same `length` tokens."""
    if len(text) <= PIECE_CHARACTERS:
        return text
    step = -1 if tokenizer.truncation_side == "left" else 1
    kept = []
    for piece, _, _ in list(cut([text]))[::step]:
        kept.append(piece)
        if (length := length - len(tokenizer(piece, add_special_tokens=False, verbose=False).input_ids)) < 0:
            break
    return "".join(kept[::step])


def documents(rows: Rows, part: Any) -> Iterator[Iterable[str] | Row]:
    """Each document of one of `rows.parts`, as a chat or as its texts. A row is one document, and so is a text file."""
    if is_running(part):
        yield (row["text"] for row in rows.read(part))
    else:
        yield from (row if "messages" in row else [row["text"]] for row in rows.read(part))


def token_pieces(source: Rows | Iterable[Iterable[str] | Row], tokenizer: Any, chats: bool = True) -> Iterator[Piece]:
    """The tokens of rows or of `documents`, with no marks added. With `chats`, those go through the chat template."""
    if isinstance(rows := source, Rows):
        source = (document for part in rows.parts for document in documents(rows, part))

    def texts() -> Iterator[tuple[str, int, bool, list[range] | None]]:
        for document in source:
            answers = None
            if isinstance(document, dict):
                text, answers = render_chat(document, tokenizer) if chats else (document["text"], None)
                document = [text]
            yield from ((*piece, answers) for piece in cut(document))

    for batch in batched(texts()):
        offsets = any(answers for *_, answers in batch)
        encoded = tokenizer(
            [text for text, *_ in batch], add_special_tokens=False, verbose=False, return_offsets_mapping=offsets
        )
        for index, (_, offset, ends, answers) in enumerate(batch):
            last = [offset + end - 1 for _, end in encoded.offset_mapping[index]] if answers else []
            marks = [any(place in answer for answer in answers) for place in last] if answers else None
            yield Piece(encoded.input_ids[index], not offset, ends, marks)


def causal_pieces(source: Rows | Iterable[Iterable[str] | Row], tokenizer: Any) -> Iterator[Piece]:
    """`token_pieces` as a causal model reads them, with the marks around each document. A chat has its template's."""
    opening, closing = opening_tokens(tokenizer), [tokenizer.eos_token_id] * (tokenizer.eos_token_id is not None)
    for piece in token_pieces(source, tokenizer):
        marked = opening * piece.starts + piece.tokens + closing * piece.ends
        yield piece._replace(tokens=marked) if piece.answers is None else piece
