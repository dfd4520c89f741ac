"""Read a row as a chat, as TRL and OpenAI write them, and check its turns."""

import json
import re
from typing import Any

from .cells import is_accepted, is_blank, parse_cell
from .files import column_key

ROLES = ("system", "user", "assistant", "tool")
OTHER_NAMES = {"developer": "system", "function": "tool"}
SHAREGPT_NAMES = {"human": "user", "gpt": "assistant"}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
TURN_KEYS = ("role", "content", "from", "value", "weight", "label", "tool_calls", "function_call", *REASONING_KEYS)
SPELLINGS = {column_key(key): key for key in TURN_KEYS}
BESIDE_TURNS = ("system", "tools", "functions", "chat_template_kwargs")  # columns that go to the template
WRITTEN_TURNS = re.compile(
    r"""\s*\[\s*\{(?=.*["'](role|from)["']:\s*["'](system|user|human)["'])""", re.DOTALL | re.IGNORECASE
)

Chat = dict[str, Any]
Turn = dict[str, Any]


def read_chat(cells: dict[str, Any], where: str, stripped: bool = False) -> Chat:
    """A row with "messages", or with "prompt" and "completion". Each turn's "weight" says whether it is scored.

    `stripped` cells have lost the spaces around them, so one is put back where no template keeps them apart.
    """
    cells = {name: _number_as_text(cell) for name, cell in cells.items()}
    try:
        turns = _turns(cells, where)
        settings = _settings(cells, where)
    except (TypeError, KeyError, AttributeError, json.JSONDecodeError, RecursionError):
        raise ValueError(f'{where}: expected turns such as [{{"role": "user", "content": "..."}}], of text.') from None
    _check_turns(turns, where)
    return {
        "text": "\n".join(turn["content"] for turn in turns),
        "messages": turns,
        "settings": settings,
        "plain": _has_plain_prompt(cells) and isinstance(cells.get("completion"), str),
        "stripped": stripped,
        "where": where,
    }


def has_written_turns(cell: Any) -> bool:
    """Whether this is a list of turns as a table's cell holds one."""
    return isinstance(cell, str) and bool(WRITTEN_TURNS.match(cell))


def _has_plain_prompt(cells: dict[str, Any]) -> bool:
    return isinstance(cells.get("prompt"), str) and not has_written_turns(cells["prompt"])


def _number_as_text(cell: Any) -> Any:
    if isinstance(cell, int | float):
        return None if is_blank(cell) else str(cell)
    return cell


def _turns(cells: dict[str, Any], where: str) -> list[Turn]:
    turns = []
    for column, speaker in (("prompt", "user"), ("completion", "assistant"), ("messages", None)):
        cell = cells.get(column, [])
        is_text = speaker and isinstance(cell, str) and not has_written_turns(cells.get("prompt"))
        given = [{"role": speaker, "content": cell}] if is_text else parse_cell(cell, where)
        turns += [_turn(turn, where, scored=column != "prompt") for turn in given]
    if cells.get("system") and all(turn["role"] != "system" for turn in turns):
        turns.insert(0, _turn({"role": "system", "content": cells["system"]}, where, scored=False))
    return turns


def _settings(cells: dict[str, Any], where: str) -> dict[str, Any]:
    """What the template is given beside the turns."""
    tools = parse_cell(cells.get("tools"), where)
    if not tools:
        functions = parse_cell(cells.get("functions"), where) or ()
        tools = [{"type": "function", "function": function} for function in functions]
    settings = parse_cell(cells.get("chat_template_kwargs"), where) or {}
    return {name: value for name, value in settings.items() if value is not None} | {"tools": tools or None}


def _turn(given: Turn, where: str, scored: bool) -> Turn:
    turn = {name: value for name, value in given.items() if value is not None}  # Arrow fills absent fields with None
    for name in turn:
        spelling = SPELLINGS.get(column_key(name), name)
        if spelling != name:
            raise ValueError(f"{where}: expected turns with the key {spelling!r}, and found {name!r}. Rename it.")
    if "role" not in turn:  # ShareGPT's form
        turn |= {"role": SHAREGPT_NAMES.get(turn["from"], turn["from"]), "content": turn["value"]}
    if "function_call" in turn:  # OpenAI's older form of a tool call
        turn["tool_calls"] = [{"type": "function", "function": turn.pop("function_call")}]
    if turn.get("tool_calls"):
        turn["tool_calls"] = list(map(_call, turn["tool_calls"]))
        turn.setdefault("content", "")
    if "content" not in turn:
        raise ValueError(f"{where}: expected turns with a 'content', and one has only {list(turn)!r:.100}.")
    content = _number_as_text(turn["content"])
    turn["content"] = content if isinstance(content, str) else "".join(part["text"] for part in content)
    role = turn["role"].strip().lower()
    turn["role"] = OTHER_NAMES.get(role, role)
    is_answer = scored and turn["role"] == "assistant"
    turn["weight"] = is_answer and all(is_accepted(turn.get(name), name, where) for name in ("weight", "label"))
    return turn


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    function["name"] = str(function["name"])
    if isinstance(function.get("arguments"), str):  # OpenAI writes JSON text, and templates take a mapping
        function["arguments"] = json.loads(function["arguments"] or "{}")
    return call


def _check_turns(turns: list[Turn], where: str) -> None:
    for number, turn in enumerate(turns, 1):
        if turn["role"] not in ROLES:
            raise ValueError(f"{where}: unknown role {turn['role']!r:.40}. Use {', '.join(ROLES)}.")
        if turn["weight"] and not (turn["content"].strip() or turn.get("tool_calls")):
            raise ValueError(f'{where}: the assistant says nothing in turn {number}. Remove it or give it "weight": 0.')
    if not any(turn["weight"] for turn in turns):
        raise ValueError(f"{where}: the assistant says nothing, so there is nothing to score.")
