"""The hidden folder in which a conversion keeps its progress until the checkpoint is whole."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

FOLDER = ".partial"
# The settings and, once the checkpoint is staged, the report. It lies outside the folder so that it can be removed
# last and in one step: while it exists, the same command finishes the job.
RECORD = ".partial.json"


class Workspace:
    """Lives inside `output`, which holds no config.json, and so no checkpoint, before `publish`.

    Args:
        settings: everything that decides the result. Progress is resumed only under the same settings.
    """

    def __init__(self, output: Path, settings: dict[str, Any]) -> None:
        self.output, self.folder = output, output / FOLDER
        self.settings = json.loads(json.dumps(settings))
        self.layers, self.staging = self.folder / "layers.safetensors", self.folder / "staging"
        self.samples = self.folder / "samples.json"

    @contextmanager
    def claimed(self) -> Iterator[Any]:
        """Keep other conversions out, and clear up after `publish`. The system releases the lock of a killed process.

        Yields the report of an earlier run that was killed while it published, or else None.
        """
        check_output(self.output)
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.folder / "lock").acquire(blocking=False)
        except Timeout:
            raise ValueError(f"Another conversion is writing to {self.output}. Choose another folder.") from None
        with lock:
            check_output(self.output)  # another may have finished meanwhile
            report = _staged_report(self.output)
            if report is not None or self.layers.exists() or self.samples.exists():
                self._check_settings()
            self._record(report)
            yield report
        shutil.rmtree(self.folder)
        (self.output / RECORD).unlink()

    def _check_settings(self) -> None:
        earlier = _read_record(self.output).get("settings", {})
        for name in self.settings | earlier:
            if earlier.get(name) != self.settings.get(name):
                raise ValueError(
                    f"{self.output} holds an unfinished conversion with another {name} ({earlier.get(name)}, and now "
                    f"{self.settings.get(name)}). Restore that to resume it, or delete the folder to start again."
                )

    def _record(self, report: Any) -> None:
        draft = self.folder / "record.draft"
        draft.write_text(json.dumps({"settings": self.settings, "report": report}), encoding="utf-8")
        draft.replace(self.output / RECORD)

    def restore(self) -> tuple[int, Any, dict[str, Tensor]] | None:
        """What `save` was last given, if it was ever called."""
        if not self.layers.exists():
            return None
        with safe_open(self.layers, "pt") as file:
            stages, options = json.loads(file.metadata()["progress"])
        return stages, options, load_file(self.layers)

    def save(self, stages: int, options: Any, tensors: dict[str, Tensor]) -> None:
        """Keep the number of finished stages, the options that they chose (as JSON) and the tensors they trained."""
        self.folder.mkdir(parents=True, exist_ok=True)
        draft = self.layers.with_suffix(".draft")
        save_file(tensors, draft, {"progress": json.dumps([stages, options])})
        draft.replace(self.layers)

    def restore_samples(self) -> list[list[int]]:
        """The rows of tokens that the teacher has sampled so far."""
        return json.loads(self.samples.read_bytes()) if self.samples.exists() else []

    def save_samples(self, rows: list[list[int]]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        draft = self.samples.with_suffix(".draft")
        draft.write_text(json.dumps(rows), encoding="utf-8")
        draft.replace(self.samples)

    def publish(self, report: Any) -> None:
        """Move the staged checkpoint, or what is left of it, into place. config.json goes last."""
        self._record(report)
        for file in sorted(self.staging.glob("*"), key=lambda file: file.name == "config.json"):
            file.replace(self.output / file.name)


def _read_record(output: Path) -> dict[str, Any]:
    return json.loads((output / RECORD).read_bytes()) if (output / RECORD).exists() else {}


def _staged_report(output: Path) -> Any:
    """The report, if a whole checkpoint was staged and is still there."""
    kept = any((folder / "config.json").exists() for folder in (output / FOLDER / "staging", output))
    return _read_record(output).get("report") if kept else None


def check_output(output: Path) -> None:
    used = output.is_file() or {file.name for file in output.glob("*")} - {FOLDER, RECORD}
    if used and _staged_report(output) is None:
        raise ValueError(f"{output} exists and is not an empty folder. Choose another, or empty it.")
