"""Print results for people or for programs."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print right-aligned columns. Numbers get four significant digits, and None a dash."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for name in header:
        table.add_column(name, justify="right", overflow="fold")
    for row in rows:
        table.add_row(
            *("-" if cell is None else f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row)
        )
    Console(markup=False, highlight=False).print(table)


def print_scores(results: Mapping[str, Mapping[str, Any]]) -> None:
    """Print a column for each model, and a row for each of its scores."""
    columns = [dict(_named_scores(scores)) for scores in results.values()]
    print_table(["measure", *results], [[name, *(column[name] for column in columns)] for name in columns[0]])


def _named_scores(scores: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, score in scores.items():
        if name == "perplexity":
            yield from ((f"perplexity at {length} tokens", value) for length, value in score.items())
        elif name == "position":
            for (before, last), value in zip(pairwise([1, *score]), score.values(), strict=True):
                yield f"perplexity of tokens {before + 1} to {last}", value
        elif isinstance(score, Mapping):
            for length, by_depth in score.items():
                label = f"{name.replace('_', ' of ')} at {length} tokens"
                yield from ((f"{label}, depth {depth:g}", share) for depth, share in by_depth.items())
        else:
            yield name, score


def finite(value: Any) -> Any:
    """Nested mappings with None for NaN and infinity, which JSON cannot hold."""
    if isinstance(value, Mapping):
        return {key: finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
