"""What a benchmark measures: the options of `splat-hf bench`, with their defaults and limits."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from ...evaluation.loading import is_encoder
from ...modeling.hosts.families import position_limit
from .calls import DECODE_ROOM
from .layers import HEAD_DIM
from .measure import TASKS
from .models import default_config, host_config

BLOCKS, MODELS = ("bidirectional", "causal"), ("model", "encoder")
CASES = BLOCKS + MODELS
# Each case's lengths, and those that a GPU adds.
LENGTHS = {
    **dict.fromkeys(BLOCKS, ((256, 1024, 2048, 8192, 32768), (131072,))),
    "model": ((512, 8192), (2048, 32768)),
    "encoder": ((32, 512, 2048, 8192), ()),
}
MOST_TOKENS, MOST_ROWS = 2**22, 2**12  # in a batch
NUMBERS, SWITCH = {"nargs": "+", "type": int}, {"action": "store_true", "default": None}


class Option(NamedTuple):
    meaning: str
    cpu: Any = None  # the default
    gpu: Any = None  # the default on a GPU, where it differs
    most: int | None = None  # the limit of a whole number
    parsing: Mapping[str, Any] = {}  # for argparse

    def argument(self) -> dict[str, Any]:
        """The keywords of `add_argument`, which leave the value None unless it is given."""
        defaults = f"; by default {self.cpu}" * bool(self.cpu) + f", or {self.gpu} on a GPU" * bool(self.gpu)
        return {"help": self.meaning + defaults, **({"type": int} if self.most else {}), **self.parsing}


OPTIONS = {
    "cases": Option("`model` is a decoder; by default all", parsing={"nargs": "+", "choices": CASES}),
    "tasks": Option("by default all", parsing={"nargs": "+", "choices": TASKS}),
    "lengths": Option("tokens in a row; by default a set that suits the device", parsing=NUMBERS),
    "model": Option("a decoder or an encoder, converted or not; by default random weights in two known shapes"),
    "width": Option("the blocks' hidden size", 512, most=2**14),
    "batch": Option("rows in a batch", 1, most=MOST_ROWS),
    "decode_batch": Option("rows that are decoded at once, with a table each; by default --batch", parsing=NUMBERS),
    "compile": Option("add compiled rivals, the teacher too, to decoding and to an encoder's prefill", parsing=SWITCH),
    "peak_memory": Option("measure a model's peak memory on a CPU too, which takes a further pass", parsing=SWITCH),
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
    """One attribute for each of `OPTIONS`: the given choice, or else the default for the device.

    `hosts` holds the config of each whole model's teacher, by its case.
    """

    def __init__(self, **choices: Any) -> None:
        super().__init__(**dict.fromkeys(OPTIONS) | choices)
        self.cases, self.tasks = choices.get("cases") or CASES, choices.get("tasks") or TASKS
        self.device = choose_device(choices.get("device"))
        self.hosts = {case: default_config(case, max(self.lengths or [0])) for case in MODELS if case in self.cases}
        if self.hosts and self.model is not None:  # it stands for both cases, and is measured as what it is
            host = host_config(self.model)
            self.hosts = {"encoder" if is_encoder(host) else "model": host}
        self.cases = [case for case in BLOCKS if case in self.cases] + list(self.hosts)
        self._refuse_inert()
        for name, option in OPTIONS.items():
            if getattr(self, name) is None:
                setattr(self, name, option.gpu if option.gpu and self.device.type == "cuda" else option.cpu)
            if option.most and not 1 <= getattr(self, name) <= option.most:
                raise ValueError(f"{flag(name)} is {getattr(self, name)}. Use from 1 to {option.most:,}.")
        self.dtype: Any = getattr(torch, self.dtype)
        self._check_sizes()

    def _refuse_inert(self) -> None:
        decodes = {"causal", "model"} & set(self.cases) if "decode" in self.tasks else set()
        encodes = "encoder" in self.cases and "prefill" in self.tasks
        for name, active, cure in (
            ("model", self.hosts, "`model` or `encoder` among --cases"),
            ("peak_memory", self.hosts, "`model` or `encoder` among --cases"),
            ("train_limit", self.hosts and "train" in self.tasks, "a whole model and the `train` task"),
            ("width", set(self.cases) & set(BLOCKS), "a block among --cases"),
            ("decode_batch", decodes, "a case that decodes and the `decode` task"),
            ("compile", "model" in decodes or encodes, "a decoder's `decode` task or an encoder's `prefill`"),
        ):
            if getattr(self, name) is not None and not active:
                raise ValueError(f"{flag(name)} has no effect without {cure}.")

    def _check_sizes(self) -> None:
        if not all(1 <= rows <= MOST_ROWS for rows in self.batches_of("decode")):
            raise ValueError(f"Each of --decode-batch must be from 1 to {MOST_ROWS:,}.")
        shapes = [
            (length, max(self.batches_of(task)))
            for case in self.cases
            for task in self.tasks
            for length in self.lengths_of(case, task)
        ]
        if not shapes:
            raise ValueError(
                "Nothing to measure: encoders and the bidirectional block do not decode, and models train on at most "
                f"--train-limit ({self.train_limit}) tokens."
            )
        if any(length < 2 or length * rows > MOST_TOKENS for length, rows in shapes):
            raise ValueError(f"Each of --lengths must be at least 2, and times its batch at most {MOST_TOKENS:,}.")
        if self.width % HEAD_DIM:
            raise ValueError(f"--width is {self.width}. Use a multiple of {HEAD_DIM}, the width of SDPA's heads.")
        if not self.seconds >= 0:
            raise ValueError(f"--seconds is {self.seconds}. Use 0 or more.")

    def batches_of(self, task: str) -> list[int]:
        return sorted(set(self.decode_batch)) if task == "decode" and self.decode_batch else [self.batch]

    def lengths_of(self, case: str, task: str) -> list[int]:
        """A default length is cut to fit a table of learned positions, and a given one that does not fit is refused."""
        if task == "decode" and case in ("bidirectional", "encoder"):
            return []
        usual, further = LENGTHS[case]
        lengths = set(self.lengths or usual + further * (self.device.type == "cuda"))
        if case in self.hosts and task == "train":
            lengths = {length for length in lengths if length <= self.train_limit}
        if case in self.hosts and (limit := position_limit(self.hosts[case])) is not None:
            longest = limit - DECODE_ROOM * (task == "decode")
            if self.lengths and max(lengths, default=0) > longest:
                raise ValueError(f"{self.model} has {limit} learned positions. Use --lengths of at most {longest}.")
            lengths = {min(length, longest) for length in lengths}
        return sorted(lengths)


def choose_device(name: str | None) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in (None, "cpu", *gpus, *["cuda"] * len(gpus)):
        raise ValueError(f"--device is {name}. Use cpu, or a CUDA device that PyTorch sees.")
    return torch.device(name or ("cuda" if gpus else "cpu"))
