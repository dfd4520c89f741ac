"""What may be shown on the Hub: text that stays text, with no token and no local path."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from ..modeling.privacy import ignore_private_files, is_local

UPLOADED_ID = "REPO_ID_OR_FOLDER"
HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
ABSOLUTE_PATH = re.compile(r"(?<![\w:/.<)\]-])(?:~|[A-Za-z]:)?(?:/[^\s/|`'\"]+)+/(?=[^\s/])")
# An underscore inside a word is no markup; an @ or :// would become a link.
MARKUP = re.compile(r"[\\`*\[\]<>|&#!~$@]|:(?=//)|(?<![^\W_])_|_(?![^\W_])")


def escape(text: object) -> str:
    """`text` as one line of Markdown that shows as it is written."""
    return re.sub(MARKUP, lambda match: f"&#{ord(match[0])};", " ".join(str(text).split()))


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table whose cells are escaped."""
    lines = ["| " + " | ".join(escape(cell) for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def public(value: Any) -> Any:
    """A JSON-like value with its tokens removed, and each local path cut down to its last part."""
    if isinstance(value, Mapping):
        return {str(key): public(item) for key, item in value.items() if key not in ("token", "hub_token")}
    if isinstance(value, list | tuple):
        return [public(item) for item in value]
    if isinstance(value, str | os.PathLike):
        text = TOKEN.sub("<token>", os.fspath(value))
        return (PureWindowsPath(text).name or ".") if not isinstance(value, str) or is_local(text) else text
    return value


def keep_private(folder: str | os.PathLike) -> None:
    """Cut local paths out of a saved config, and keep Trainer's private files out of any upload of `folder`."""

    def clean(settings: dict[str, Any]) -> dict[str, Any]:
        paths = ("_name_or_path", "name_or_path", "base_model_name_or_path")
        return {key: value for key, value in settings.items() if key not in paths or not is_local(str(value))}

    for file in (Path(folder, "config.json"), Path(folder, "tokenizer_config.json")):
        if file.is_file():
            text = file.read_text(encoding="utf-8")
            if (cleaned := json.loads(text, object_hook=clean)) != json.loads(text):
                file.write_text(json.dumps(cleaned, indent=2) + "\n", encoding="utf-8")
    ignore_private_files(folder)
