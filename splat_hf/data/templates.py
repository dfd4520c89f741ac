"""A tokenizer's chat template, with the settings of one row."""

from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from .turns import Turn

STAND_IN = "\ue000"  # from Unicode's private area, so that it shares no first or last character with an answer
QUESTION = {"role": "user", "content": STAND_IN}
ANSWER = {"role": "assistant", "content": STAND_IN}


class Template:
    """Renders turns. `where` is the row that an error names."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, settings: dict[str, Any], where: str) -> None:
        self.tokenizer = tokenizer
        self.settings = settings
        self.where = where
        # A template for images may take only a list of parts, and leave out any content that is a string.
        self.takes_strings = STAND_IN in self._apply([QUESTION], settings)

    def render(self, turns: list[Turn], **settings: Any) -> str:
        """The text of these turns. `settings` override the row's."""
        if not self.takes_strings:
            turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
        return self._apply(turns, self.settings | {"add_generation_prompt": False} | settings)

    def _apply(self, turns: list[Turn], settings: dict[str, Any]) -> str:
        try:
            return self.tokenizer.apply_chat_template(turns, **settings | {"tokenize": False})
        except (TemplateError, TypeError, ValueError) as error:
            raise ValueError(f"{self.where}: the chat template refuses this chat: {error}") from None
