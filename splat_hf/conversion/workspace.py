"""The hidden folder in which a conversion keeps its progress until the checkpoint is whole."""

import json
import shutil
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

FOLDER = ".partial"


class Workspace:
    """Lives inside `output`, which holds no config.json, and so no checkpoint, before `publish`.

    Args:
        settings: everything that decides the result. Progress is resumed only under the same settings.
    """

    def __init__(self, output: Path, settings: dict[str, Any]) -> None:
        self.output, self.folder = output, output / FOLDER
        self.settings = json.loads(json.dumps(settings))
        self.layers, self.staging = self.folder / "layers.safetensors", self.folder / "staging"
        check_output(output)
        if self.layers.exists():
            earlier = json.loads(self._metadata()["settings"])
            if changed := [name for name, value in self.settings.items() if earlier.get(name) != value]:
                raise ValueError(
                    f"{output} holds an unfinished conversion with another {changed[0]} ({earlier.get(changed[0])}). "
                    f"Repeat its command to resume it, or delete {self.folder} to start again."
                )

    def _metadata(self) -> dict[str, str]:
        with safe_open(self.layers, "pt") as file:
            return file.metadata()

    def restore(self) -> tuple[int, list[int], dict[str, Tensor]] | None:
        """The number of finished stages, the softmax layers and the splat parameters, if any were saved."""
        if not self.layers.exists():
            return None
        return *json.loads(self._metadata()["progress"]), load_file(self.layers)  # type: ignore[return-value]

    def save(self, stages: int, softmax_layers: list[int], parameters: dict[str, Tensor]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        metadata = {"settings": json.dumps(self.settings), "progress": json.dumps([stages, softmax_layers])}
        draft = self.layers.with_suffix(".draft")
        save_file(parameters, draft, metadata)
        draft.replace(self.layers)

    def publish(self) -> None:
        """Move the staged checkpoint into place, config.json last."""
        for file in sorted(self.staging.iterdir(), key=lambda file: file.name == "config.json"):
            file.replace(self.output / file.name)
        shutil.rmtree(self.folder)


def check_output(output: Path) -> None:
    if output.exists() and (not output.is_dir() or any(file.name != FOLDER for file in output.iterdir())):
        raise ValueError(f"{output} exists and is not an empty folder. Choose another, or empty it.")
