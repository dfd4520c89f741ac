"""Find what a `--data` value names: files, or a data set."""

import glob
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .files import COMPRESSIONS, SUFFIXES, is_text, unpacked

logger = logging.getLogger(__name__)

SPLITS = dict.fromkeys(("train", "training"), "train") | {"test": "test"}
SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation")
SHARD_WORDS = {"of", "part", "shard", "set", "split", "data"}
NOTICES = ("readme", "license", "licence", "dataset_info", "dataset_infos")
HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]+))?")


def open_source(source: str, split: str, streaming: bool, suffixes: Sequence[str] = SUFFIXES) -> list[Any]:
    """The paths of the files behind `source`, or else its one `datasets` object."""
    path = Path(source).expanduser()
    if path.is_file():
        if unpacked(path).suffix not in suffixes:
            raise ValueError(f"Cannot read {source}: the name must end in {_endings(suffixes)}.")
        return [path]
    if source and path.is_dir():
        if not ((path / "dataset_dict.json").exists() or (path / "state.json").exists()):
            return _folder_files(path, split, suffixes)
        from datasets import load_from_disk

        saved = load_from_disk(str(path))
        if isinstance(saved, dict) and split not in saved:
            raise ValueError(f"{source} has no split {split!r}. Splits: {list(saved)}.")
        return [saved[split] if isinstance(saved, dict) else saved]
    named_as_file = path.suffix.lower() in (*SUFFIXES, *suffixes, *COMPRESSIONS, ".zip", ".xlsx")
    if named_as_file or not (name := HUB_NAME.fullmatch(source)) or path.parent.is_dir():
        raise FileNotFoundError(f"No such file or folder: {source}. (A Hub dataset is written owner/name.)")
    from datasets import load_dataset

    return [load_dataset(*name.groups(), split=split, streaming=streaming)]


def _endings(suffixes: Sequence[str]) -> str:
    return f"one of {', '.join(suffixes)}" + f", and then perhaps {', '.join(COMPRESSIONS)}" * (".txt" in suffixes)


def _is_table(name: Path) -> bool:
    """Tables are named for their split. Texts, images and recordings may have titles."""
    return unpacked(name).suffix in SUFFIXES and not is_text(name)


def _folder_files(folder: Path, split: str, suffixes: Sequence[str]) -> list[Path]:
    # Unlike Path.rglob, glob follows links to folders, and leaves hidden files out.
    found = [Path(name) for name in sorted(glob.glob("**/*", root_dir=folder, recursive=True))]
    found = [name for name in found if (folder / name).is_file() and unpacked(name).stem not in NOTICES]
    found = [name for name in found if not any(part.startswith("__") for part in name.parts)]
    readable = [name for name in found if unpacked(name).suffix in suffixes]
    if not readable:
        raise FileNotFoundError(f"{folder} holds no file whose name ends in {_endings(suffixes)}.")
    if tables := any(map(_is_table, readable)):  # Markdown beside tables describes them
        readable = [name for name in readable if unpacked(name).suffix != ".md"]
    wanted = SPLITS.get(split, split)
    splits = _splits(folder, readable, SPLITS | {split.lower(): wanted})
    names = [name for name in readable if splits[name] == wanted]
    # Files of no split are the training data, unless others claim it. A book called Train makes no such claim.
    if wanted == "train" and (not names or (not tables and {*splits.values()} <= {"train", None})):
        names = [name for name in readable if splits[name] in ("train", None)]
    if not names:
        shown = list(map(str, readable[:10]))
        raise ValueError(f"{folder} has no file named for the split {split!r}. Name a split or one file of {shown}.")
    if unread := sorted(map(str, set(found) - set(names))):
        logger.warning("%s: %d file(s) are not read for the split %r: %s", folder, len(unread), split, unread[:10])
    if len(set(map(is_text, names))) > 1:
        raise ValueError(f"{folder} mixes .txt files with tables. Name each file, or keep one kind in a folder.")
    return [folder / name for name in names]


def _splits(folder: Path, names: list[Path], known: dict[str, str]) -> dict[Path, str | None]:
    """The split of each file. A word such as `test` names one if it stands alone (`test-01`), if another file differs
    by that word only (`wiki.train`, `wiki.test`), or if all files have such a word. In a title it names none."""

    def claim(name: Path) -> tuple[str | None, str]:
        # The outermost part that names just one split decides: `train_test/test.csv`, `train/test_pilot.txt`.
        for part in unpacked(name).with_suffix("").parts:
            words = re.findall(r"[^\W\d_]+", part)
            rest = " ".join(word for word in words if word not in known and word not in SHARD_WORDS)
            if len(named := {known[word] for word in words if word in known}) == 1:
                return named.pop(), rest
        return None, rest

    claims = {name: claim(name) for name in names}
    rivals: dict[str, set[str | None]] = {}
    for split, rest in claims.values():
        rivals.setdefault(rest, set()).add(split)
    everywhere = all(split and (_is_table(name) or " " not in str(name)) for name, (split, _) in claims.items())
    splits = {}
    for name, (split, rest) in claims.items():
        splits[name] = split if everywhere or not rest or len(rivals[rest]) > 1 else None
        if split not in (splits[name], "train") and _is_table(name):
            raise ValueError(f"{folder / name} may or may not be the {split} split. Rename it, or name each file.")
    return splits
