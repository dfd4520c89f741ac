"""Run the benchmark. Each result is a row: one rival doing one task at one length."""

import statistics
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

import torch

from .layers import layer_rivals
from .measure import TASKS, TURN_CALLS, Entry, Rival, first_run, interleave, matmul_rate, triton_switch
from .models import model_rivals
from .plan import Plan
from .report import Row

# The largest relative error that passes. It leaves room for rounding through all the layers of a model.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}


class Subject(NamedTuple):
    """A case as it was built. Rows are comparable only under the same label."""

    case: str
    label: str
    rivals: list[Rival]


def _subject(plan: Plan, case: str) -> Subject:
    if case == "model":
        longest = max(length for task in plan.tasks for length in [0, *plan.lengths_of(case, task)])
        steps = 1 + plan.rounds * TURN_CALLS if "decode" in plan.tasks else 0
        label, rivals = model_rivals(plan.model, plan.batch, plan.device, plan.dtype, longest, steps)
    else:
        label = f"{case.capitalize()} block, width {plan.width}"
        rivals = layer_rivals(
            case == "causal", plan.width, plan.batch, plan.device, plan.dtype, plan.device.type != "cpu"
        )
    return Subject(case, label + (f", batch {plan.batch}" if plan.batch > 1 else ""), rivals)


def run(plan: Plan) -> Iterator[list[Row]]:
    """Yields the rows of one subject and task at a time, all of whose lengths and rivals were interleaved."""
    subjects = [_subject(plan, case) for case in dict.fromkeys(plan.cases)]  # so a wrong model name fails at once
    rate = matmul_rate(plan.device, plan.dtype, plan.matmul_size)
    for subject in subjects:
        for task in TASKS:  # in this order, so that decoding finds the prefill's cache
            if task in plan.tasks and plan.lengths_of(subject.case, task):
                yield measure(plan, subject, task, rate)


def measure(plan: Plan, subject: Subject, task: str, rate: float) -> list[Row]:
    """A row that is `skipped` or `failed` says why, and has no time."""
    shared = {"case": subject.case, "subject": subject.label, "task": task, "matmul_flops_per_second": rate}
    shared["started"] = datetime.now(UTC).isoformat(timespec="milliseconds")
    rows: dict[tuple[int, str], Row] = {}
    groups: dict[int, list[Entry]] = {}
    for length in plan.lengths_of(subject.case, task):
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
    return Entry(rival, workload, [])
