"""Follow the texts of a chat through its template, by putting a numbered mark on either side of each."""

import re
from typing import Any, NamedTuple

from .turns import REASONING_KEYS, Turn

MARK = re.compile(r"~splat(\d+)~")
# Templates look for these tags, and trim the spaces beside them, so both stay outside the marks.
TAGS = re.compile(r"(</?think>|</?tool_response>)")


class Part(NamedTuple):
    """One text of a turn. `number` is that of the mark before it, and the mark after it has the next."""

    number: int
    kind: str  # "text", "reasoning" or "tool calls"
    text: str


class Rendered(NamedTuple):
    """What a template made of marked turns: the text without its marks, and where each mark first stood."""

    text: str
    places: dict[int, int]

    def span(self, parts: list[Part]) -> range:
        """The characters from the first of these parts to the last. It is empty if the template shows none."""
        numbers = [number for part in parts for number in (part.number, part.number + 1)]
        places = [self.places[number] for number in numbers if number in self.places]
        return range(min(places, default=0), max(places, default=0))


class Marker:
    """Marks the turns of one chat, with numbers that never repeat."""

    def __init__(self) -> None:
        self.parts: list[Part] = []

    def mark(self, turn: Turn) -> tuple[Turn, list[Part]]:
        """A copy of the turn with its texts marked, and those texts."""
        known = len(self.parts)
        marked = turn | {"content": self._content(turn)}
        for key in REASONING_KEYS:
            if isinstance(turn.get(key), str):
                marked[key] = self._wrap(turn[key], "reasoning")
        if turn.get("tool_calls"):
            marked["tool_calls"] = list(map(self._call, turn["tool_calls"]))
        return marked, self.parts[known:]

    def _content(self, turn: Turn) -> str:
        reasoning, closing, text = "", "", turn["content"]
        if turn["role"] == "assistant":
            reasoning, closing, text = text.rpartition("</think>")
        return self._between_tags(reasoning, "reasoning") + closing + self._between_tags(text, "text")

    def _between_tags(self, text: str, kind: str) -> str:
        return "".join(piece if TAGS.fullmatch(piece) else self._wrap(piece, kind) for piece in TAGS.split(text))

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        if "function" in call:
            return call | {"function": self._call(call["function"])}
        return call | {"name": self._wrap(call["name"], "tool calls")}

    def _wrap(self, text: str, kind: str) -> str:
        core = text.strip()
        if not core:
            return text
        number = 2 * len(self.parts)
        self.parts.append(Part(number, kind, core))
        return text.replace(core, f"~splat{number}~{core}~splat{number + 1}~", 1)


def without_marks(marked: str) -> Rendered:
    """Take the marks out of a template's output, and note their places."""
    places: dict[int, int] = {}
    removed = 0
    for mark in MARK.finditer(marked):
        places.setdefault(int(mark[1]), mark.start() - removed)
        removed += len(mark[0])
    return Rendered(MARK.sub("", marked), places)
