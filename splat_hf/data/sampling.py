"""Draw passages from all over data that is too long to read whole."""

import random
from collections.abc import Iterator, Sized
from itertools import accumulate, islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from .rows import Row, Rows
from .tokens import cut, documents, interleave


class Passage(NamedTuple):
    """Consecutive texts or chats of one of `Rows.parts`, each with whether a document ends there."""

    part: int
    number: int
    items: list[tuple[str | Row, bool]]


class Passages:
    """`rows` in passages of about `characters`. Of a stream, which may be endless, only the first `streamed` count."""

    def __init__(self, rows: Rows, characters: int, streamed: int) -> None:
        self.rows, self.characters = rows, characters
        self.sizes = [
            list(
                islice(
                    map(_size, self._read(index)),
                    None if isinstance(part, Path | Sized) else streamed // characters + 1,
                )
            )
            for index, part in enumerate(rows.parts)
        ]

    def __iter__(self) -> Iterator[Passage]:
        return (passage for part in range(len(self.sizes)) for passage in self._read(part))

    def draw(self, characters: int, generator: random.Random) -> list[Passage]:
        """Different passages that hold about `characters` together: a random one from each file in turn."""
        places = in_turns(
            [[(part, number) for number in range(len(sizes))] for part, sizes in enumerate(self.sizes)], generator
        )
        totals = accumulate((self.sizes[part][number] for part, number in places), initial=0)
        drawn: dict[tuple[int, int], Any] = dict.fromkeys(places[: len(list(takewhile(characters.__gt__, totals)))])
        for part, last in dict(sorted(drawn)).items():
            drawn |= {passage[:2]: passage for passage in islice(self._read(part), last + 1) if passage[:2] in drawn}
        return list(drawn.values())

    def _read(self, part: int) -> Iterator[Passage]:
        passage, size = Passage(part, 0, []), 0
        for document in documents(self.rows, self.rows.parts[part]):
            for item, _, ends in [(document, 0, True)] if isinstance(document, dict) else cut(document):
                if size >= self.characters:
                    yield passage
                    passage, size = Passage(part, passage.number + 1, []), 0
                passage.items.append((item, ends))
                size += len(text_of(item))
        yield passage


def in_turns(groups: list[list[Any]], generator: random.Random) -> list[Any]:
    """Every item, in a random order in which the groups take turns."""
    return list(interleave(generator.sample(group, len(group)) for group in generator.sample(groups, len(groups))))


def text_of(item: str | Row) -> str:
    return item if isinstance(item, str) else item["text"]


def _size(passage: Passage) -> int:
    return sum(len(text_of(item)) for item, _ in passage.items)
