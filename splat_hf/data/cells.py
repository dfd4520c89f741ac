"""What one cell of a row holds: nothing, a yes or a no, or a list that was written out as text."""

import ast
import json
import re
from typing import Any

QUOTED = r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+\""""
# With every quoted text reduced to `S`: an array's name, two items with no comma between them, or items left out.
NUMPY_SIGNS = re.compile(r"array\(|[S}\]\d]\s+[S{\[\d]|\.\.\.")
PRINTED_BY_NUMPY = (
    "a cell holds a list as NumPy prints it, which is how `to_csv` of datasets and pandas writes one. "
    "That form has no commas and shortens long lists. Save the data as JSONL, with `Dataset.to_json`."
)
VERDICTS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def is_blank(cell: Any) -> bool:
    """Whether the cell is absent, only spaces, or NaN, which is how pandas leaves a cell empty."""
    return cell is None or (isinstance(cell, str) and not cell.strip()) or cell != cell


def is_accepted(cell: Any, name: str, where: str) -> bool:
    """Whether a `label` or a `weight` lets its answer be trained on. An empty one does."""
    if is_blank(cell):
        return True
    spelling = str(cell).strip().lower()
    if spelling not in VERDICTS:
        raise ValueError(
            f"{where}: {name!r} says whether to train on an answer, so it must be true, false, 1 or 0, "
            f"not {cell!r:.40}. If it means something else, rename it."
        )
    return VERDICTS[spelling]


def parse_cell(cell: Any, where: str) -> Any:
    """The list or mapping in a cell, which a table holds as JSON or as Python prints it."""
    if not isinstance(cell, str):
        return cell
    if is_blank(cell):
        return None
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    # This comes first because Python would read NumPy's ['a' 'b'] as ['ab'].
    if cell.lstrip().startswith(("[", "{")) and NUMPY_SIGNS.search(re.sub(QUOTED, "S", cell)):
        raise ValueError(f"{where}: {PRINTED_BY_NUMPY}")
    try:
        return ast.literal_eval(cell.strip())
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"{where}: expected a list or an object, as JSON, and found {cell!r:.40}.") from None
