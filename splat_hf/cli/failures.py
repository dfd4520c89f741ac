"""Put a failure that the user can mend into one line."""

import io
import os
import re
import traceback
from pathlib import Path

from safetensors import SafetensorError

# safetensors, tokenizers and torch report a failed write in errors of their own, and by these words alone.
FULL_DISK = re.compile(r"No space left on device|Disk quota exceeded|File too large|inline_container.*unexpected pos")


def explain(error: Exception) -> str | None:
    """The line to print for `error`, or None if it is a fault of the program, whose traceback is worth having."""
    text = " ".join(str(error).split())
    if FULL_DISK.search(text):
        file = getattr(error, "filename", None) or _file_in_use(error, "")
        return f"Cannot write {file}: the disk is full, or the file is too large for it."
    if isinstance(error, SafetensorError):
        return f"Cannot use {_file_in_use(error, '.safetensors')}, which may be cut short: {text}"
    return text if isinstance(error, ValueError | OSError) else None


def _file_in_use(error: BaseException, ending: str) -> str:
    """Neither a failed write nor safetensors names its file, so it is the latest one that the failing call holds."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        for value in reversed(list(frame.f_locals.values())):
            name = getattr(value, "name", None) if isinstance(value, io.IOBase) else value
            is_path = isinstance(name, str | Path) and os.sep in str(name) and os.path.isdir(os.path.dirname(name))
            if is_path and str(name).endswith(ending):
                return str(name)
    return "a file"
