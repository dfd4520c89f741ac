"""The rows that a run trains on and is scored on, and their classes."""

import re
from functools import partial

from ..data.rows import Rows, read_texts
from .arguments import Recipe

__all__ = ["Rows", "class_names", "read_texts", "recipe_rows"]

MOST_CLASSES = 100_000


def recipe_rows(recipe: Recipe) -> tuple[Rows, Rows | None]:
    """The training rows, and the held-out ones if the recipe names any."""
    read = partial(
        Rows,
        column=recipe.text_column,
        pair_column=recipe.pair_column,
        label_column=recipe.label_column,
        labelled=recipe.labelled,
        streaming=recipe.streaming,
    )
    rows = read(recipe.data, split=recipe.split)
    if not (recipe.eval_data or recipe.eval_split):
        return rows, None
    held_out = read(recipe.eval_data or recipe.data, split=recipe.eval_split or "validation")
    if not recipe.eval_data and set(held_out.stamps) & set(rows.stamps):
        raise ValueError(f"{rows.source} has no separate split {recipe.eval_split!r}. Give --eval_data.")
    return rows, held_out


def class_names(rows: Rows) -> list[str]:
    """The distinct labels, ignoring letter case: in the dataset's own order if it has one, else sorted."""
    declared = [rows.classes(part) for part in rows.parts]
    if declared[0] and all(names == declared[0] for names in declared):
        return list(declared[0])
    spellings: dict[str, str] = {}
    for row in rows:
        for label in row["label"] if isinstance(row["label"], list) else [row["label"]]:
            spellings.setdefault(label.casefold(), label)
        if len(spellings) > MOST_CLASSES:
            raise ValueError(f"{rows.source} has over {MOST_CLASSES:,} classes, the limit. Check the label column.")
    if fractions := [name for name in spellings if re.fullmatch(r"[+-]?\d*[.,]\d+", name)]:
        raise ValueError(f"{rows.source} has labels such as {fractions[0]}, which are scores: use the regression task.")
    numeric = all(re.fullmatch(r"[+-]?\d+", name) for name in spellings)
    return sorted(spellings.values(), key=lambda name: int(name) if numeric else name.casefold())
