"""Copies the code that a checkpoint needs in order to run into its folder."""

import json
import os
import re
from pathlib import Path


def code_files() -> dict[str, str]:
    """The public classes' module and everything that it imports, as flat siblings: each file's name and text."""
    here, files = Path(__file__), {}
    flat = here.parent.name != "export"
    root = here.parent if flat else here.parents[1]
    pending = [root / ("modeling_public.py" if flat else "modeling/public.py")]

    def name(file: Path) -> str:
        return "_".join(file.relative_to(root).with_suffix("").parts)

    while pending:
        file = pending.pop()

        def flatten(match: re.Match[str], file: Path = file) -> str:
            pending.append(file.parents[len(match[1]) - 1].joinpath(*match[2].split(".")).with_suffix(".py"))
            return f"from .{name(pending[-1])} import"

        if f"{name(file)}.py" not in files:
            files[f"{name(file)}.py"] = re.sub(r"from (\.+)([\w.]+) import", flatten, file.read_text("utf-8"))
    return files


def check_folder(folder: str | os.PathLike[str]) -> None:
    """Refuse to overwrite someone's own `modeling.py` or `cache.py`. Those of an earlier checkpoint may go."""
    config = Path(folder, "config.json")
    if config.is_file() and json.loads(config.read_bytes()).get("model_type") == "splat":
        return
    for name, text in code_files().items():
        if (existing := Path(folder, name)).exists() and existing.read_bytes() != text.encode():
            raise ValueError(f"Saving would overwrite {existing} with the checkpoint's code. Choose another folder.")


def copy_code(folder: str | os.PathLike[str]) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, text in code_files().items():
        Path(folder, name).write_bytes(text.encode())
