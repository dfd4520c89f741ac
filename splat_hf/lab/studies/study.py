"""What a study is: arms to compare, and the measures that a run of one arm returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

MOST_STEPS = 10**7


class Arm(NamedTuple):
    label: str
    fields: Mapping[str, Any]  # of SplatConfig
    against: str | None = None  # its nearest rival
    address_warmup: bool = False
    sees_previous: bool = False  # whether each input embedding also holds the token before it


class Measure(NamedTuple):
    label: str
    digits: int = 3
    compared: bool = True  # whether tables give its paired difference, and plots draw it


@dataclass(frozen=True)
class Settings:
    """Runs are comparable only under equal settings."""

    steps: int = 1500
    learning_rate: float = 3e-3
    validation: bool = False
    teacher: str | None = None

    def __post_init__(self) -> None:
        if not (1 <= self.steps <= MOST_STEPS and self.learning_rate > 0):
            raise ValueError(f"--steps and --learning-rate must be positive, and --steps at most {MOST_STEPS:,}.")


Run = Callable[[Arm, int], dict[str, float]]


@dataclass(frozen=True)
class Study:
    """`prepare(texts, settings)` does the work that all runs share, and returns `run(arm, seed)`."""

    name: str
    arms: Mapping[str, Arm]
    measures: Mapping[str, Measure]
    defaults: Settings
    prepare: Callable[[list[str], Settings], Run]
