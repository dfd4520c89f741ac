"""Plan and run the benchmark. Each result is a row: one rival doing one task at one length."""

import dataclasses
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

import torch

from ...modeling.hosts.model import position_limit
from .layers import HEAD_DIM, layer_rivals
from .measure import TURN_CALLS, Entry, Rival, first_run, interleave, matmul_rate, triton_switch
from .models import load_teacher, model_rivals
from .report import Row

# The largest relative error that passes. It leaves room for rounding through all the layers of a model.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}


@dataclass(frozen=True)
class Plan:
    """What to measure. `docs/performance.md` describes each field as an option of `splat-hf bench`."""

    device: torch.device
    dtype: torch.dtype
    layer_lengths: Sequence[int]
    model_lengths: Sequence[int]
    softmax_limit: int
    train_limit: int
    matmul_size: int
    rounds: int = 7
    seconds: float = 6.0
    cases: Sequence[str] = ("bidirectional", "causal", "model")
    tasks: Sequence[str] = ("train", "prefill", "decode")
    width: int = 512
    batch: int = 1
    model: str | None = None

    def __post_init__(self) -> None:
        for name in ("softmax_limit", "train_limit", "matmul_size", "rounds", "batch", "width"):
            if getattr(self, name) < 1:
                raise ValueError(f"--{name.replace('_', '-')} is {getattr(self, name)}. Use at least 1.")
        if min(*self.layer_lengths, *self.model_lengths) < 2:
            raise ValueError("Each of --lengths must be at least 2.")
        if self.width % HEAD_DIM:
            raise ValueError(f"--width is {self.width}. Use a multiple of {HEAD_DIM}, the width of SDPA's heads.")
        if not self.seconds >= 0:
            raise ValueError(f"--seconds is {self.seconds}. Use 0 or more.")
        if not any(self.lengths(case, task) for case in self.cases for task in self.tasks):
            raise ValueError(
                "Nothing to measure: the bidirectional block does not decode, and models train on at most "
                f"--train-limit ({self.train_limit}) tokens."
            )

    def lengths(self, case: str, task: str) -> list[int]:
        if case == "model":
            return sorted({length for length in self.model_lengths if task != "train" or length <= self.train_limit})
        return [] if (case, task) == ("bidirectional", "decode") else sorted(set(self.layer_lengths))


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def make_plan(
    device: str | None = None, dtype: str | None = None, lengths: Sequence[int] | None = None, **choices: Any
) -> Plan:
    """The default plan for the device, with each choice that is not None in place of its default."""
    name = device or default_device()
    if name == "cpu":
        plan = Plan(torch.device(name), torch.float32, (256, 1024, 2048, 8192, 32768), (512, 8192), 8192, 512, 2048)
    elif name in ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]:
        if not torch.cuda.is_available():
            raise ValueError("--device is cuda, but PyTorch sees no GPU.")
        layers, models = (256, 1024, 2048, 8192, 32768, 131072), (512, 2048, 8192, 32768)
        plan = Plan(torch.device(name), torch.bfloat16, layers, models, 131072, 8192, 8192)
    else:
        raise ValueError(f"--device is {name}. Use cpu, or a CUDA device that PyTorch sees.")
    choices |= {"dtype": dtype and getattr(torch, dtype), "layer_lengths": lengths, "model_lengths": lengths}
    given = {field: value for field, value in choices.items() if value is not None}
    plan = dataclasses.replace(plan, **given)
    needs = {
        "model": ("model" in plan.cases, "`model` among --cases"),
        "train_limit": ("model" in plan.cases and "train" in plan.tasks, "the `model` case and the `train` task"),
        "width": (set(plan.cases) != {"model"}, "a block among --cases"),
    }
    for field, (active, cure) in needs.items():
        if field in given and not active:
            raise ValueError(f"--{field.replace('_', '-')} has no effect without {cure}.")
    return plan


class Subject(NamedTuple):
    """A case as it was built. Rows are comparable only under the same label."""

    case: str
    label: str
    rivals: list[Rival]


def build_subjects(plan: Plan, convert: Callable[..., Any]) -> list[Subject]:
    """Everything is built before anything is timed, so that a wrong model name fails at once."""
    accelerated, subjects = plan.device.type == "cuda", []
    for case in dict.fromkeys(plan.cases):
        if case == "model":
            teacher, name, options = load_teacher(plan.model, plan.device, plan.dtype)
            _check_positions(plan, teacher.config)
            rivals = model_rivals(teacher, convert, options, plan.batch, accelerated)
            label = f"Converted model: {name}" + (f", window {options['window']}" if options else "")
        else:
            rivals = layer_rivals(case == "causal", plan.width, plan.batch, plan.device, plan.dtype, accelerated)
            label = f"{case.capitalize()} block, width {plan.width}"
        subjects.append(Subject(case, label + (f", batch {plan.batch}" if plan.batch > 1 else ""), rivals))
    return subjects


def _check_positions(plan: Plan, config: Any) -> None:
    limit = position_limit(config)
    room = 1 + plan.rounds * TURN_CALLS if "decode" in plan.tasks else 0
    if limit is not None and max(plan.model_lengths) + room > limit:
        raise ValueError(f"{plan.model} has {limit} learned positions. Use --lengths of at most {limit - room}.")


def run(plan: Plan, subjects: Sequence[Subject]) -> Iterator[list[Row]]:
    """Yields the rows of one subject and task at a time, all of whose lengths and rivals were interleaved."""
    rate = matmul_rate(plan.device, plan.dtype, plan.matmul_size)
    for subject in subjects:
        for task in Plan.tasks:  # in this order, so that decoding finds the prefill's cache
            if task in plan.tasks and plan.lengths(subject.case, task):
                yield measure(plan, subject, task, rate)


def measure(plan: Plan, subject: Subject, task: str, rate: float) -> list[Row]:
    """A row that is `skipped` or `failed` says why, and has no time."""
    shared = {"case": subject.case, "subject": subject.label, "task": task, "matmul_flops_per_second": rate}
    shared["started"] = datetime.now(UTC).isoformat(timespec="milliseconds")
    rows: dict[tuple[int, str], Row] = {}
    groups: dict[int, list[Entry]] = {}
    for length in plan.lengths(subject.case, task):
        for rival in subject.rivals:
            if task not in rival.tasks:
                continue
            tokens = plan.batch * (1 if task == "decode" else length)
            row = rows[length, rival.name] = shared | {"length": length, "tokens": tokens, "rival": rival.name}
            if entry := _admit(plan, rival, row):
                groups.setdefault(length, []).append(entry)
                if rival.floor_of is not None:
                    row["flops"] = rows[length, rival.floor_of].get("flops")
    interleave(list(groups.values()), plan.rounds, plan.seconds, plan.device)
    for length, group in groups.items():
        for entry in group:
            times = {"seconds": statistics.median(entry.seconds), "calls": len(entry.seconds)}
            rows[length, entry.rival.name] |= times | {"fastest": min(entry.seconds), "slowest": max(entry.seconds)}
    return list(rows.values())


def _admit(plan: Plan, rival: Rival, row: Row) -> Entry | None:
    """Check and meter one workload into its row. Returns it only if it may be timed."""
    if rival.quadratic and row["length"] > plan.softmax_limit:
        row["skipped"] = f"softmax is capped at {plan.softmax_limit:,} tokens"
        return None
    try:
        with triton_switch(rival.triton):
            workload = rival.prepare(row["task"], row["length"])
        measured = first_run(rival, workload, plan.device)
    except torch.OutOfMemoryError:
        row["skipped"] = "out of memory"
        return None
    except Exception as error:  # one kernel that does not compile must not cost the other rivals their run
        row["failed"] = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        return None
    if not measured["error"] <= TOLERANCE[plan.dtype]:
        row["failed"] = f"wrong result: its relative error is {measured['error']:.2g}"
        return None
    row |= measured
    return Entry(rival, workload)
