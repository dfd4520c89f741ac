"""Copies the code that a checkpoint needs in order to run into its folder."""

import json
import os
from pathlib import Path

from transformers.dynamic_module_utils import get_relative_import_files


def code_files() -> list[Path]:
    """`modeling.py` and everything that it imports, directly or not."""
    entry = Path(__file__).with_name("modeling.py")
    return sorted({entry, *map(Path, get_relative_import_files(entry))})


def check_folder(folder: str | os.PathLike[str]) -> None:
    """Refuse to overwrite someone's own `modeling.py` or `cache.py`. Those of an earlier checkpoint may go."""
    config = Path(folder, "config.json")
    if config.is_file() and json.loads(config.read_bytes()).get("model_type") == "splat":
        return
    for file in code_files():
        if (existing := Path(folder, file.name)).exists() and existing.read_bytes() != file.read_bytes():
            raise ValueError(f"Saving would overwrite {existing} with the checkpoint's code. Choose another folder.")


def copy_code(folder: str | os.PathLike[str]) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    for file in code_files():
        (Path(folder) / file.name).write_bytes(file.read_bytes())
