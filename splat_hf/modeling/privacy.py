"""Keeps the Hub token and this machine's paths out of what is uploaded."""

import json
import os
import re
import sys
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from transformers.utils import logging
from transformers.utils.hub import ModelCard

logger = logging.get_logger(__name__)

# An upload: each name in the repository, with the file or the bytes that it gets.
Files = dict[str, Path | bytes]

PRIVATE_FILES = ("training_args.bin", "*.tfevents.*")  # Trainer's pickle and TensorBoard's logs name `output_dir`
SETTINGS_FILE = re.compile(r".*(config|trainer_state)\.json")
PATH_FIELD = re.compile(r".*_(path|file|dir|checkpoint)")
ROOTED = re.compile(r"~?[/\\]|\.\.?[/\\]|[A-Za-z]:[/\\]")


def is_local(name: str) -> bool:
    """Whether `name` is a path on this machine rather than a name on the Hub."""
    return os.path.exists(name) or bool(ROOTED.match(name))


def read_text(content: Path | bytes) -> str:
    return (content.read_bytes() if isinstance(content, Path) else content).decode("utf-8-sig")


def without_local_paths(files: Files) -> Files:
    """The upload as others may see it. The files on disk keep their paths, so a local adapter still finds its base."""
    public = {name: content for name, content in files.items() if not _is_private(name)}
    removed: set[str] = set()
    for name in filter(SETTINGS_FILE.fullmatch, public):
        settings, paths = _settings_without_paths(read_text(public[name]))
        if paths:
            public[name] = settings.encode()
            removed |= paths
        if paths and name == "adapter_config.json":
            logger.warning("The uploaded adapter names no base model, as that is a local folder. Upload the base too.")
    for name in public:
        if removed and PurePosixPath(name).name == "README.md":
            public[name] = _card_without(removed, read_text(public[name])).encode()
    return public


def _is_private(name: str) -> bool:
    return any(fnmatch(PurePosixPath(name).name, pattern) for pattern in PRIVATE_FILES)


def _settings_without_paths(text: str) -> tuple[str, set[str]]:
    """JSON with null in place of each local path, and those paths."""
    paths: set[str] = set()

    def blank(fields: dict[str, Any]) -> dict[str, Any]:
        for key, value in fields.items():
            if PATH_FIELD.fullmatch(key) and isinstance(value, str) and is_local(value):
                paths.add(value)
                fields[key] = None
        return fields

    return json.dumps(json.loads(text, object_hook=blank), indent=2) + "\n", paths


def _card_without(paths: set[str], text: str) -> str:
    """peft names an adapter's base in the metadata, both as `base_model` and in a tag."""
    if not any(path in text for path in paths):
        return text
    card = ModelCard(text)
    if str(card.data.get("base_model")) in paths:
        card.data["base_model"] = None
    private_tags = {f"base_model:adapter:{path}" for path in paths}
    card.data["tags"] = [tag for tag in card.data.get("tags") or [] if tag not in private_tags] or None
    text = str(card)
    for path in sorted(filter(ROOTED.match, paths), key=len, reverse=True):
        text = text.replace(path, PureWindowsPath(path).name)
    return text


def ignore_private_files(folder: str | os.PathLike[str]) -> None:
    """For a folder that is uploaded by hand: the Hub skips what a root .gitignore lists."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    ignore = Path(folder, ".gitignore")
    before = ignore.read_bytes() if ignore.is_file() else b""
    after = with_lines(before, "\n".join(PRIVATE_FILES).encode())
    if after != before:
        ignore.write_bytes(after)
    if re.fullmatch(r"checkpoint-\d+", Path(folder).name):  # the run's own folder holds such files too
        ignore_private_files(Path(folder).parent)


def with_lines(text: bytes, wanted: bytes) -> bytes:
    """`text`, followed by those of the `wanted` lines that it lacks."""
    lines = text.splitlines()
    missing = [line for line in wanted.splitlines() if line not in lines]
    return b"\n".join([*lines, *missing, b""]) if missing else text


class _Secret(str):
    """Survives a copy, but is pickled as None."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, memo: Any) -> "_Secret":
        return self


def keep_token_out_of_pickles() -> None:
    """Trainer pickles its arguments beside the weights. Make that pickle leave out `hub_token`."""
    if module := sys.modules.get("transformers.training_args"):  # importing it is slow, and loads peft
        module.TrainingArguments.__getstate__ = lambda args: (
            vars(args) | {"hub_token": args.hub_token and _Secret(args.hub_token)}
        )
