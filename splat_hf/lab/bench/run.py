"""Run the benchmark. Each result is a row: one rival doing one task at one length."""

import statistics
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

import torch

from .layers import layer_rivals
from .measure import DECODED, TASKS, Entry, Rival, first_run, interleave, matmul_rate, triton_switch
from .models import model_label, model_rivals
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
    if case in plan.hosts:
        rivals = model_rivals(plan.model, plan.hosts[case], plan.device, plan.dtype, plan.compile)
        return Subject(case, model_label(plan.model, case), rivals)
    rivals = layer_rivals(case == "causal", plan.width, plan.device, plan.dtype, plan.device.type != "cpu")
    return Subject(case, f"{case.capitalize()} block, width {plan.width}", rivals)


def run(plan: Plan) -> Iterator[list[Row]]:
    """Yields the rows of one subject, task and batch size at a time, whose lengths and rivals were interleaved."""
    # All are built first, so that a checkpoint that cannot be loaded fails at once.
    subjects = [_subject(plan, case) for case in plan.cases if any(plan.lengths_of(case, task) for task in plan.tasks)]
    rate = matmul_rate(plan.device, plan.dtype, plan.matmul_size)
    for subject in subjects:
        for task in TASKS:  # in this order, so that decoding finds the prefill's cache
            if task in plan.tasks and plan.lengths_of(subject.case, task):
                for batch in plan.batches_of(task):
                    yield measure(plan, subject, task, batch, rate)


# Past its limit of recompilations, torch would run a compiled rival eagerly.
@torch._dynamo.config.patch(fail_on_recompile_limit_hit=True)
def measure(plan: Plan, subject: Subject, task: str, batch: int, rate: float) -> list[Row]:
    """A row that is `skipped` or `failed` says why, and has no time. The others' `seconds` are those of `tokens`."""
    shared = {"case": subject.case, "subject": subject.label, "dtype": str(plan.dtype).removeprefix("torch.")}
    shared |= {"task": task, "started": datetime.now(UTC).isoformat(timespec="milliseconds")}
    if plan.compile:
        torch.compiler.reset()  # each table has that limit to itself
    rows: dict[tuple[int, str], Row] = {}
    groups: dict[int, list[Entry]] = {}
    for length in plan.lengths_of(subject.case, task):
        tokens = batch * (length if task != "decode" else DECODED if subject.case == "model" else 1)
        sizes = {"batch": batch, "length": length, "tokens": tokens, "matmul_flops_per_second": rate}
        for rival in subject.rivals:
            if task not in rival.tasks:
                continue
            row = rows[length, rival.name] = {**shared, **sizes, "rival": rival.name}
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
    """Check and meter one workload into its row. Returns it only if its times may be reported."""
    if rival.quadratic and row["length"] > plan.softmax_limit:
        row["skipped"] = f"softmax is capped at {plan.softmax_limit:,} tokens by --softmax-limit"
        return None
    try:
        with triton_switch(rival.triton):
            entry = Entry(rival, rival.prepare(row["task"], row["length"], row["batch"]), [])
        measured = first_run(entry, plan.device, plan.peak_memory)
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
    return entry
