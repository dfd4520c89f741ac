"""Find the checkpoint that a run can go on from."""

import json
from pathlib import Path


def is_complete(checkpoint: Path) -> bool:
    """Trainer writes its state last, so a run killed while saving leaves none, or half of one."""
    try:
        json.loads((checkpoint / "trainer_state.json").read_bytes())
    except (OSError, ValueError):
        return False
    return True


def checkpoints(folder: Path) -> list[Path]:
    """Trainer's `checkpoint-N` folders, complete or not, the newest first."""
    found = [path for path in folder.glob("checkpoint-*") if path.name.partition("-")[2].isdecimal()]
    return sorted(found, key=lambda path: -int(path.name.partition("-")[2]))


def latest_checkpoint(folder: Path) -> str | None:
    """The newest complete checkpoint in `folder`."""
    return next((str(path) for path in checkpoints(folder) if is_complete(path)), None)
