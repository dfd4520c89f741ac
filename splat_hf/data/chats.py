"""Chats as TRL and OpenAI write them: check their turns, render them, and find what the assistant says."""

import ast
import json
import re
from bisect import bisect_left
from typing import Any

from jinja2 import TemplateError

ROLES = ("system", "user", "assistant", "tool")
OTHER_NAMES = {"developer": "system", "function": "tool"}
SHAREGPT_NAMES = {"human": "user", "gpt": "assistant"}
STAND_IN = "\ue000"  # from Unicode's private area, so that it shares no first or last character with an answer
BESIDE_TURNS = ("system", "tools", "functions", "chat_template_kwargs")  # columns that go to the template
WRITTEN_TURNS = re.compile(r"""\s*\[\s*\{(?=.*["'](role|from)["']:\s*["'](system|user|human)["'])""", re.DOTALL)

Chat = dict[str, Any]


def read_chat(cells: dict[str, Any], where: str, stripped: bool = False) -> Chat:
    """A row with "messages", or with "prompt" and "completion". Each turn's "weight" says whether it is scored.

    `stripped` cells have lost the spaces around them, so one is put back where no template keeps them apart.
    """
    cells = {name: str(cell) if isinstance(cell, int | float) else cell for name, cell in cells.items()}
    written = has_written_turns(cells.get("prompt"))
    plain = isinstance(cells.get("prompt"), str) and isinstance(cells.get("completion"), str) and not written
    turns = []
    try:
        for part, speaker in (("prompt", "user"), ("completion", "assistant"), ("messages", None)):
            given = cells.get(part, [])
            if isinstance(given, str):
                given = [{"role": speaker, "content": given}] if speaker and not written else _parsed(given)
            turns += [_turn(turn, scored=part != "prompt") for turn in given]
        if cells.get("system") and all(turn["role"] != "system" for turn in turns):
            turns.insert(0, _turn({"role": "system", "content": cells["system"]}, scored=False))
        tools, settings = (_parsed(cells.get(name)) for name in ("tools", "chat_template_kwargs"))
        tools = tools or [{"type": "function", "function": one} for one in _parsed(cells.get("functions")) or ()]
        settings = {name: value for name, value in (settings or {}).items() if value is not None}
    except (TypeError, KeyError, AttributeError, ValueError, SyntaxError, RecursionError, MemoryError):
        raise ValueError(f'{where}: expected turns such as [{{"role": "user", "content": "..."}}], of text.') from None
    if unknown := [turn["role"] for turn in turns if turn["role"] not in ROLES]:
        raise ValueError(f"{where}: unknown role {unknown[0]!r:.40}. Use {', '.join(ROLES)}.")
    if not any(turn["weight"] and (turn["content"].strip() or turn.get("tool_calls")) for turn in turns):
        raise ValueError(f"{where}: the assistant says nothing, so there is nothing to score.")
    text = "\n".join(turn["content"] for turn in turns)
    return {
        "text": text,
        "messages": turns,
        "settings": settings | {"tools": tools or None},
        "plain": plain,
        "stripped": stripped,
        "where": where,
    }


def has_written_turns(cell: Any) -> bool:
    """Whether this is a list of turns as a table's cell holds one."""
    return isinstance(cell, str) and bool(WRITTEN_TURNS.match(cell))


def _parsed(cell: Any) -> Any:
    """A cell's value, which may be written as JSON or, as pandas writes it, as Python."""
    try:
        return json.loads(cell or "null") if isinstance(cell, str) else cell
    except json.JSONDecodeError:
        return ast.literal_eval(cell)


def _turn(given: dict[str, Any], scored: bool) -> dict[str, Any]:
    turn = {name: value for name, value in given.items() if value is not None}  # Arrow fills absent fields with None
    if "role" not in turn:  # ShareGPT's form
        turn |= {"role": SHAREGPT_NAMES.get(turn["from"], turn["from"]), "content": turn["value"]}
    content, role = turn.get("content", ""), turn["role"].strip().lower()
    if turn.keys().isdisjoint(("content", "tool_calls", "function_call")) and role == "user":
        raise KeyError("content")
    content = str(content) if isinstance(content, int | float) else content
    turn["content"] = content if isinstance(content, str) else "".join(part["text"] for part in content)
    turn["role"] = OTHER_NAMES.get(role, role)
    if "function_call" in turn:  # OpenAI's older form of a tool call
        turn["tool_calls"] = [{"type": "function", "function": turn.pop("function_call")}]
    turn["weight"] = scored and turn["role"] == "assistant" and bool(turn.get("weight", 1))
    for call in turn.get("tool_calls", ()):
        function = call.get("function", call)
        function["name"] = str(function["name"])
        if isinstance(function.get("arguments"), str):  # OpenAI writes JSON text, and templates take a mapping
            function["arguments"] = json.loads(function["arguments"] or "{}")
    return turn


def render_chat(chat: Chat, tokenizer: Any) -> tuple[str, list[range]]:
    """The chat in the tokenizer's template, and the characters of each scored answer with its end marker.

    Few templates mark the answers, so each is found as what changes when another is put in its place.
    """
    turns, where = chat["messages"], chat["where"]
    if not tokenizer.chat_template:
        if not chat["plain"]:
            raise ValueError(f"{where} is a chat, but the tokenizer has no chat template. Use an Instruct model's.")
        opening = tokenizer.bos_token if tokenizer("a").input_ids[0] == tokenizer.bos_token_id else ""
        prompt = opening + "\n".join(turn["content"] for turn in turns[:-1])
        completion = " " * chat["stripped"] + turns[-1]["content"] + (tokenizer.eos_token or "")
        return prompt + completion, [range(len(prompt), len(prompt + completion))]

    def render(turns: list[dict[str, Any]], prompting: bool = False) -> str:
        try:
            return _templated(tokenizer, turns, chat["settings"] | {"add_generation_prompt": prompting})
        except (TemplateError, TypeError, ValueError) as error:
            raise ValueError(f"{where}: the chat template refuses this chat: {error}") from None

    text, answers = render(turns), [range(0)]
    for index, turn in enumerate(turns):
        if not turn["weight"]:
            continue
        swapped, calls = [*turns[:index], {"role": "assistant", "content": STAND_IN}], turn.get("tool_calls", ())
        head, shown, tail = render(swapped).rpartition(STAND_IN)
        if not shown:
            raise ValueError(f"{where}: the chat template leaves the assistant's text out. Use another template.")
        marker = re.match(r"\s*\S+|\s*", tail)[0]  # type: ignore[index]
        # A template may refuse a tool's result that follows no call, so a call is first sought as it ends a chat.
        ending = render(turns[: index + 1]) if calls else ""
        said = ending[_shared(ending, head) :].rstrip()
        if said and (start := text.find(said, answers[-1].stop)) >= 0:
            end, closed = start + len(said), bool(marker)
        else:
            other = render(swapped + turns[index + 1 :])
            start = _shared(text, other)
            end = len(text) - _shared(text[start:][::-1], other[start:][::-1])
            closed = bool(marker) and text.startswith(marker, end)
            end += len(marker) * closed
        if any(call.get("function", call)["name"] not in text[start:end] for call in calls):
            raise ValueError(
                f"{where}: the chat template leaves tool calls out. Use a tokenizer whose template has them."
            )
        if not closed and text[end:]:  # the template ends only a last answer so, or lets the next turn's mark end one
            following = tokenizer(text[end : end + 64], add_special_tokens=False, return_offsets_mapping=True)
            end += following.offset_mapping[0][1]
        # What stands between the generation prompt and the answer, such as `<think>`, is the assistant's to write.
        prompt = render(turns[:index], prompting=True) if index else text
        if len(prompt) < start and text.startswith(prompt) and prompt != render(turns[:index]):
            start = len(prompt)
        answers.append(range(start, end))
    return text, answers[1:]


def turn_marks(tokenizer: Any) -> list[list[int]] | None:
    """The template's tokens before a chat's first question, before an answer, and before the next question."""
    turns = [{"role": role, "content": STAND_IN} for role in ("user", "assistant", "user")]
    marks = _templated(tokenizer, turns, {}).split(STAND_IN)[:3] if tokenizer.chat_template else [""]
    return tokenizer(marks, add_special_tokens=False).input_ids if len(marks) == 3 and all(marks) else None


def _templated(tokenizer: Any, turns: list[dict[str, Any]], settings: dict[str, Any]) -> str:
    """A template for images may take only a list of parts, and leave out any content that is a string."""
    settings = settings | {"tokenize": False}
    if STAND_IN not in tokenizer.apply_chat_template([{"role": "user", "content": STAND_IN}], **settings):
        turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    return tokenizer.apply_chat_template(turns, **settings)


def _shared(first: str, second: str) -> int:
    """How many characters both start with."""
    return bisect_left(range(len(first)), True, key=lambda index: not second.startswith(first[: index + 1]))
