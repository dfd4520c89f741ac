"""Run a study's arms into a file of one JSON line a run, from which an interrupted study continues."""

import dataclasses
import hashlib
import json
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ...evaluation.tables import finite
from ...export.hub import public
from ..bench.measure import describe_machine
from .study import Settings, Study

Row = dict[str, Any]
_ROW_KEYS = {"study", "arm", "fields", "seed", "settings", "data", "measures", "seconds", "machine"}


def read_rows(path: Path) -> list[Row]:
    rows = []
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
            valid = not rows or rows[-1].keys() >= _ROW_KEYS
        except (ValueError, AttributeError):
            valid = False
        if not valid:
            raise ValueError(f"{path}, line {number} is not a run of `splat-hf study`. Name another with --results.")
    return rows


def matching(rows: Sequence[Row], study: Study, settings: Settings) -> list[Row]:
    """The runs with these settings, of arms as they are defined today."""
    rows = [row for row in rows if (row["study"], row["settings"]) == (study.name, _recorded(settings))]
    return [row for row in rows if row["arm"] in study.arms and row["fields"] == study.arms[row["arm"]].fields]


def digest_of(texts: list[str], teacher: str | None) -> str:
    """Of the data and the teacher, whose recorded name is only the last part of a local path."""
    source = str(Path(teacher).resolve()) if teacher and Path(teacher).exists() else teacher
    return hashlib.sha256(json.dumps([source, texts]).encode()).hexdigest()[:12]


def _recorded(settings: Settings) -> dict[str, Any]:
    return public(dataclasses.asdict(settings))


def run_missing(
    study: Study, texts: list[str], settings: Settings, arms: Sequence[str], seeds: Sequence[int], path: Path | None
) -> Iterator[Row]:
    """Train each arm and seed that the file, if any, lacks, and append it. Several processes may share one file."""
    digest = digest_of(texts, settings.teacher)

    def stored() -> list[Row]:
        return read_rows(path) if path else []

    if any(row["data"] != digest for row in stored() if row["study"] == study.name):
        raise ValueError(f"{path} holds runs on other data, or of another teacher. Name another file with --results.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    shared = {"settings": _recorded(settings), "data": digest, "machine": describe_machine(device)}
    run = None
    for seed in dict.fromkeys(seeds):
        for arm in dict.fromkeys(arms):
            if any((row["arm"], row["seed"]) == (arm, seed) for row in matching(stored(), study, settings)):
                continue
            run = run or study.prepare(texts, settings)
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
            with open(path or os.devnull, "a", encoding="utf-8") as file:  # an unwritable one fails before training
                start, row = time.process_time(), {"study": study.name, "arm": arm, "seed": seed}
                row["measures"] = finite(run(study.arms[arm], seed))
                row |= {"seconds": round(time.process_time() - start, 1), "fields": study.arms[arm].fields} | shared
                file.write(json.dumps(row) + "\n")
            yield row
