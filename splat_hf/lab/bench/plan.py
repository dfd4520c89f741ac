"""What a benchmark measures: the options of `splat-hf bench`, with their defaults and limits."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from .layers import HEAD_DIM
from .measure import TASKS

CASES = ("bidirectional", "causal", "model")
# By kind of device: the blocks' lengths, and the models'.
LENGTHS = {
    "cpu": ((256, 1024, 2048, 8192, 32768), (512, 8192)),
    "cuda": ((256, 1024, 2048, 8192, 32768, 131072), (512, 2048, 8192, 32768)),
}
MOST_TOKENS = 2**22  # in a batch


class Option(NamedTuple):
    meaning: str
    cpu: Any = None  # the default
    gpu: Any = None  # the default on a GPU, where it differs
    most: int | None = None  # the limit of a whole number
    parsing: Mapping[str, Any] = {}  # for argparse

    def argument(self) -> dict[str, Any]:
        """The keywords of `add_argument`, which leave the value None unless it is given."""
        defaults = f"; by default {self.cpu}" * bool(self.cpu) + f", or {self.gpu} on a GPU" * bool(self.gpu)
        return {"help": self.meaning + defaults, "type": int if self.most else str, **self.parsing}


OPTIONS = {
    "cases": Option("by default all", parsing={"nargs": "+", "choices": CASES}),
    "tasks": Option("by default all", parsing={"nargs": "+", "choices": TASKS}),
    "lengths": Option("tokens in a row; by default a set that suits the device", parsing={"nargs": "+", "type": int}),
    "model": Option("a decoder or a converted one; by default random weights in SmolLM2-135M's shape"),
    "width": Option("the blocks' hidden size", 512, most=2**14),
    "batch": Option("rows in a batch", 1, most=2**12),
    "softmax_limit": Option("the longest input for rivals with a softmax layer", 8192, 131072, MOST_TOKENS),
    "train_limit": Option("the longest input on which whole models train", 512, 8192, MOST_TOKENS),
    "rounds": Option("turns for each rival", 7, most=10_000),
    "seconds": Option("a length gets no further round after this long", 6, parsing={"type": float}),
    "matmul_size": Option("the side of the matrices that measure the floor", 2048, 8192, 2**15),
    "device": Option("cpu or cuda; by default cuda, if there is one"),
    "dtype": Option("of all tensors", "float32", "bfloat16", parsing={"choices": ("float32", "bfloat16", "float16")}),
}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


class Plan(SimpleNamespace):
    """One attribute for each of `OPTIONS`: the given choice, or else the default for the device."""

    def __init__(self, **choices: Any) -> None:
        super().__init__(**dict.fromkeys(OPTIONS) | choices)
        self.cases, self.tasks = choices.get("cases") or CASES, choices.get("tasks") or TASKS
        self.device = choose_device(choices.get("device"))
        for name, active, cure in (
            ("model", "model" in self.cases, "`model` among --cases"),
            ("train_limit", "model" in self.cases and "train" in self.tasks, "the `model` case and the `train` task"),
            ("width", set(self.cases) != {"model"}, "a block among --cases"),
        ):
            if getattr(self, name) is not None and not active:
                raise ValueError(f"{flag(name)} has no effect without {cure}.")
        for name, option in OPTIONS.items():
            if getattr(self, name) is None:
                setattr(self, name, option.gpu if option.gpu and self.device.type == "cuda" else option.cpu)
            if option.most and not 1 <= getattr(self, name) <= option.most:
                raise ValueError(f"{flag(name)} is {getattr(self, name)}. Use from 1 to {option.most:,}.")
        self.dtype: Any = getattr(torch, self.dtype)
        lengths = [length for case in self.cases for task in self.tasks for length in self.lengths_of(case, task)]
        if not lengths:
            raise ValueError(
                "Nothing to measure: the bidirectional block does not decode, and models train on at most "
                f"--train-limit ({self.train_limit}) tokens."
            )
        if min(lengths) < 2 or max(lengths) * self.batch > MOST_TOKENS:
            raise ValueError(f"Each of --lengths must be at least 2, and times --batch at most {MOST_TOKENS:,}.")
        if self.width % HEAD_DIM:
            raise ValueError(f"--width is {self.width}. Use a multiple of {HEAD_DIM}, the width of SDPA's heads.")
        if not self.seconds >= 0:
            raise ValueError(f"--seconds is {self.seconds}. Use 0 or more.")

    def lengths_of(self, case: str, task: str) -> list[int]:
        lengths = sorted(set(self.lengths or LENGTHS[self.device.type][case == "model"]))
        if (case, task) == ("model", "train"):
            return [length for length in lengths if length <= self.train_limit]
        return [] if (case, task) == ("bidirectional", "decode") else lengths


def choose_device(name: str | None) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in (None, "cpu", *gpus, *["cuda"] * len(gpus)):
        raise ValueError(f"--device is {name}. Use cpu, or a CUDA device that PyTorch sees.")
    return torch.device(name or ("cuda" if gpus else "cpu"))
