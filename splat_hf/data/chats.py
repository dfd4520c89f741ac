"""Turn a chat into the text that a model reads, and make sure that the template leaves no part of it out."""

import logging
from functools import cache

from transformers import PreTrainedTokenizerBase

from .marks import Marker, Part, Rendered, without_marks
from .replies import find_replies
from .templates import ANSWER, QUESTION, STAND_IN, Template
from .turns import Chat, Turn

logger = logging.getLogger(__name__)


def render_chat(chat: Chat, tokenizer: PreTrainedTokenizerBase) -> tuple[str, list[range]]:
    """The chat as it is trained on, and the characters of each scored answer with its end marker."""
    if not tokenizer.chat_template:
        return _joined(chat, tokenizer)
    template = Template(tokenizer, chat["settings"], chat["where"])
    text = template.render(chat["messages"])
    if loss := _left_out(template, chat["messages"]):
        raise ValueError(
            f"{chat['where']}: the chat template leaves {loss}, so it would not be trained on. "
            "Take it out of the data, or give --tokenizer one whose template keeps it."
        )
    return find_replies(template, chat["messages"], text)


def chat_text(chat: Chat, tokenizer: PreTrainedTokenizerBase) -> str:
    """The chat as a model is calibrated or measured on it. No answer is learnt, so a loss is only a warning."""
    if not tokenizer.chat_template:
        return _joined(chat, tokenizer)[0]
    template = Template(tokenizer, chat["settings"], chat["where"])
    if loss := _left_out(template, chat["messages"]):
        _warn_once(loss.partition(" (")[0])
    return template.render(chat["messages"])


def turn_marks(tokenizer: PreTrainedTokenizerBase) -> list[list[int]] | None:
    """The template's tokens before a chat's first question, before an answer, and before the next question."""
    if not tokenizer.chat_template:
        return None
    template = Template(tokenizer, {}, "A question, an answer and a question")
    marks = template.render([QUESTION, ANSWER, QUESTION]).split(STAND_IN)[:3]
    return tokenizer(marks, add_special_tokens=False).input_ids if len(marks) == 3 and all(marks) else None


def _joined(chat: Chat, tokenizer: PreTrainedTokenizerBase) -> tuple[str, list[range]]:
    """A prompt and its completion, for a tokenizer that has no template."""
    if not chat["plain"] or chat["settings"]["tools"]:
        raise ValueError(f"{chat['where']} is a chat, but the tokenizer has no chat template. Use an Instruct model's.")
    *asked, answer = chat["messages"]
    opening = tokenizer.bos_token if tokenizer("a").input_ids[0] == tokenizer.bos_token_id else ""
    prompt = opening + "\n".join(turn["content"] for turn in asked)
    completion = " " * chat["stripped"] + answer["content"] + (tokenizer.eos_token or "")
    return prompt + completion, [range(len(prompt), len(prompt + completion))]


def _left_out(template: Template, turns: list[Turn]) -> str | None:
    """The first part of the chat that the template does not show, in words."""
    marker = Marker()
    marked = [marker.mark(turn) for turn in turns]
    whole = without_marks(template.render([turn for turn, _ in marked]))
    for number, (turn, parts) in enumerate(marked, 1):
        for part in parts:
            if not _is_kept(whole, part, scored=turn["weight"]):
                owner = "" if part.kind == "tool calls" else f"the {turn['role']}'s "
                return f"{owner}{part.kind} out (turn {number})"
    if template.settings["tools"] and template.render(turns, tools=None) == template.render(turns):
        return "the list of tools out"
    return None


def _is_kept(whole: Rendered, part: Part, scored: bool) -> bool:
    if not scored:
        # A model is not shown its earlier reasoning in use either, and a template may take switches out of a prompt.
        return part.kind == "reasoning" or part.number in whole.places
    span = whole.span([part])
    return bool(span) and _letters(whole.text[span.start : span.stop]) >= _letters(part.text)


def _letters(text: str) -> int:
    """A length that a template's changes to spaces and quotes do not shorten."""
    return sum(map(str.isalnum, text))


@cache
def _warn_once(loss: str) -> None:
    logger.warning("The chat template leaves %s of some chats.", loss)
