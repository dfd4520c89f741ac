"""Find what the assistant writes in a rendered chat: each reply, from its generation prompt to its end marker.

Marks show where a reply's own texts lie. What the template puts around them is learnt from a chat of that reply alone.
So the whole chat is rendered a fixed number of times, however many turns it has.
"""

import re
from typing import NamedTuple

from .marks import Marker, Part, without_marks
from .templates import ANSWER, QUESTION, STAND_IN, Template
from .turns import Turn

LONGEST_TOKEN = 64  # characters


class Frame(NamedTuple):
    """What a template writes around the texts of one reply."""

    openings: list[str]  # what may stand before the first text, and is the assistant's to write
    rest: str  # what follows the last text, such as a call's arguments
    end_marker: str  # empty if the template leaves it to the next turn to end this one


def find_replies(template: Template, turns: list[Turn], text: str) -> tuple[str, list[range]]:
    """The characters of each scored reply in `text`, which gains a stop token if its last reply has no end."""
    marker = Marker()
    marked = [marker.mark(turn) if turn["weight"] else (turn, []) for turn in turns]
    whole = without_marks(template.render([turn for turn, _ in marked]))
    replies = [(turn, parts) for turn, parts in marked if turn["weight"]]
    if whole.text != text or not all(whole.span(parts) for _, parts in replies):
        raise ValueError(f"{template.where}: the assistant's turns cannot be found in what the chat template writes.")
    framer = _Framer(template)
    spans = []
    for turn, parts in replies:
        frame = framer.frame(turn, parts)
        own = whole.span(parts)
        opening = max((one for one in frame.openings if text.endswith(one, 0, own.start)), key=len, default="")
        end = _end(template, text, own.stop, frame)
        if end is None:
            text += _stop_token(template, turn)
            end = len(text)
        spans.append(range(own.start - len(opening), end))
    return text, spans


class _Framer:
    """Finds a reply's frame by comparing it with the template's plainest chat."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self.head, _, self.tail = template.render([QUESTION, ANSWER]).rpartition(STAND_IN)
        self.prompt = template.render([QUESTION], add_generation_prompt=True)
        self.has_prompt = self.prompt != template.render([QUESTION])

    def frame(self, turn: Turn, parts: list[Part]) -> Frame:
        alone = without_marks(self.template.render([QUESTION, turn]))
        own = alone.span(parts)
        before = alone.text[: own.start]
        after = alone.text[own.stop :]
        openings = [before[_shared(before, self.head) :]]
        # What stands between the generation prompt and the answer, such as `<think>`, is the assistant's to write.
        if self.has_prompt and before.startswith(self.prompt):
            openings.append(before.removeprefix(self.prompt))
        if after.endswith(self.tail):
            first_word = re.match(r"\s*\S+", self.tail)
            return Frame(openings, after.removesuffix(self.tail), first_word[0] if first_word else "")
        after = after.rstrip()  # a call may have an end marker of its own
        last_token = max((end for end in _token_ends(self.template, after) if end < len(after)), default=0)
        return Frame(openings, after[:last_token], after[last_token:])


def _end(template: Template, text: str, start: int, frame: Frame) -> int | None:
    """Where the reply ends whose last text stops at `start`, or None if nothing ends it."""
    if frame.end_marker and text.startswith(frame.rest + frame.end_marker, start):
        return start + len(frame.rest) + len(frame.end_marker)
    # The template ends only a last reply so, or lets the next turn's mark end one. Either way, the next token does.
    following = text[start : start + len(frame.rest) + LONGEST_TOKEN]
    agreed = _shared(following, frame.rest)
    ends = (end for end in _token_ends(template, following) if following[agreed:end].strip())
    return next((start + end for end in ends), None)


def _stop_token(template: Template, reply: Turn) -> str:
    """The special token that would open the turn after this reply, or else the end-of-text token."""
    follower = {"role": "tool" if reply.get("tool_calls") else "user", "content": STAND_IN}
    exchange = [QUESTION, reply | {"content": STAND_IN}]
    between = template.render([*exchange, follower]).split(STAND_IN)[-2]
    ended = template.render(exchange).split(STAND_IN)[-1]
    opening = between.removeprefix(ended.rstrip()).lstrip()
    tokenizer = template.tokenizer
    special = [token for token in tokenizer.get_added_vocab() if opening.startswith(token)]
    stop = max(special, key=len, default=tokenizer.eos_token)
    if not stop:
        raise ValueError(f"{template.where}: neither the chat template nor the tokenizer has a token to end an answer.")
    return stop


def _shared(first: str, second: str) -> int:
    """How many characters both start with."""
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def _token_ends(template: Template, text: str) -> list[int]:
    encoded = template.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return [end for _, end in encoded.offset_mapping]
