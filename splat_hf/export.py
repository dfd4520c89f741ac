"""Copies the code that a checkpoint needs in order to run into its folder."""

import os
from pathlib import Path

from transformers.dynamic_module_utils import get_relative_import_files


def code_files() -> list[Path]:
    """`modeling.py` and everything that it imports, directly or not."""
    entry = Path(__file__).with_name("modeling.py")
    return sorted({entry, *map(Path, get_relative_import_files(entry))})


def copy_code(folder: str | os.PathLike[str]) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    for file in code_files():
        (Path(folder) / file.name).write_bytes(file.read_bytes())
