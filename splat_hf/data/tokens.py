"""Turn rows into a stream of tokens. A tokenizer takes some 200 bytes a character, so it is only ever given pieces."""

import re
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from .chats import chat_text, render_chat
from .rows import Row, Rows, is_running

PIECE_CHARACTERS = 4096
TOKENIZER_BATCH = 64
# Tokens do not reach across the start of a space between two words, and seldom across that of any other gap.
LAST_GAP = re.compile(r".*\S(?= \S)|.*\S(?=\s)", re.DOTALL)

Documents = Rows | Iterable[Iterable[str] | Row]


class Piece(NamedTuple):
    """Some tokens of a document. `answers` says, for a chat only, which of them are scored, and `where` its row."""

    tokens: list[int]
    starts: bool
    ends: bool
    answers: list[bool] | None
    where: str = ""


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


def token_pieces(source: Documents, tokenizer: Any, chats: bool = True, training: bool = False) -> Iterator[Piece]:
    """The tokens of rows or of `documents`, with no marks added. With `chats`, those go through the chat template.

    In `training` only a chat's answers are scored, and otherwise all of it.
    """
    if isinstance(rows := source, Rows):
        source = (document for part in rows.parts for document in documents(rows, part))
    passages = (passage for document in source for passage in _passages(document, tokenizer, chats, training))
    for batch in batched(passages):
        encoded = tokenizer(
            [passage.text for passage in batch],
            add_special_tokens=False,
            verbose=False,
            return_offsets_mapping=any(passage.answers for passage in batch),
        )
        for index, passage in enumerate(batch):
            scored = None
            if passage.answers:
                last_characters = [passage.offset + end - 1 for _, end in encoded.offset_mapping[index]]
                scored = [_is_inside(place, passage.answers) for place in last_characters]
            yield Piece(encoded.input_ids[index], not passage.offset, passage.ends, scored, passage.where)


def causal_pieces(source: Documents, tokenizer: Any, training: bool = False) -> Iterator[Piece]:
    """`token_pieces` as a causal model reads them, with the marks around each document. A chat has its template's."""
    opening, closing = opening_tokens(tokenizer), [tokenizer.eos_token_id] * (tokenizer.eos_token_id is not None)
    for piece in token_pieces(source, tokenizer, training=training):
        marked = opening * piece.starts + piece.tokens + closing * piece.ends
        yield piece._replace(tokens=marked) if piece.answers is None else piece


class _Passage(NamedTuple):
    """The text of a `Piece`. `answers` are the scored characters of its whole chat, in order."""

    text: str
    offset: int
    ends: bool
    answers: list[range] | None = None
    where: str = ""


def _passages(document: Iterable[str] | Row, tokenizer: Any, chats: bool, training: bool) -> Iterator[_Passage]:
    if not isinstance(document, dict):
        return (_Passage(*piece) for piece in cut(document))
    if not chats:
        return (_Passage(*piece) for piece in cut([document["text"]]))
    if training:
        text, answers = render_chat(document, tokenizer)
    else:
        text = chat_text(document, tokenizer)
        answers = [range(len(text))]
    return (_Passage(*piece, answers, document["where"]) for piece in cut([text]))


def _is_inside(place: int, spans: list[range]) -> bool:
    started = bisect_right(spans, place, key=lambda span: span.start)
    return started > 0 and place in spans[started - 1]
