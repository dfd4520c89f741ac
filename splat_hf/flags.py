"""The argument parser of every command."""

import argparse
from typing import Any


class Parser(argparse.ArgumentParser):
    """Drops no value of a repeated flag: one that takes a list gathers them, and any other refuses a second."""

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
        elif parser.given.get(self.dest, values) != values:
            raise ValueError(f"{option_string} is given twice, but takes one value.")
        parser.given[self.dest] = values
        setattr(namespace, self.dest, values)
