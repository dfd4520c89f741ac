"""The argument parser of every command."""

import argparse
from typing import Any

NAMES = {"model", "teacher", "tokenizer", "config", "data", "eval_data", "split", "eval_split"}
NAMES |= {"column", "text_column", "pair_column", "label_column"}


class Parser(argparse.ArgumentParser):
    """Drops no input that is named. A repeated list gathers, a second name is refused, and the last setting wins."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register("action", None, _Keep)

    def parse_known_args(self, *args: Any, **kwargs: Any) -> Any:
        self.given: dict[str, Any] = {}
        return super().parse_known_args(*args, **kwargs)


class _Keep(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if self.nargs in ("+", "*"):
            values = parser.given.get(self.dest, []) + values
        elif self.dest in NAMES and parser.given.get(self.dest, values) != values:
            raise ValueError(f"{option_string} is given twice, but takes one value.")
        parser.given[self.dest] = values
        setattr(namespace, self.dest, values)
