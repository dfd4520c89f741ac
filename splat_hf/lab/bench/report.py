"""Store, merge and tabulate the benchmark's rows."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...export.hub import escape, table
from .measure import TASKS

Row = dict[str, Any]
Results = dict[str, Any]  # {"machine": ..., "rows": [Row, ...]}

BASELINE = "SDPA"
# Linear time is judged by the time per token at the longest length, over that at this one.
GROWTH_FROM = 2048
_ROW_KEYS = {"case", "subject", "task", "length", "tokens", "rival", "started"}


def read_results(path: Path) -> Results:
    if not path.exists():
        raise ValueError(f"There are no stored results in {path}. Name their file with --results.")
    try:
        results = json.loads(path.read_bytes())
        valid = "hardware" in results["machine"] and all(row.keys() >= _ROW_KEYS for row in results["rows"])
    except (ValueError, KeyError, TypeError, AttributeError):
        valid = False
    if not valid:
        raise ValueError(f"{path} does not hold the results of `splat-hf bench`. Name another file with --results.")
    return results


def open_results(path: Path | None, machine: dict[str, Any]) -> Results:
    """The results to add to: those in the file, provided that they come from the same machine and versions."""
    if path is None or not path.exists():
        return {"machine": machine, "rows": []}
    results = read_results(path)
    for name, value in machine.items():
        if results["machine"].get(name) != value:
            raise ValueError(
                f"{path} was measured with {name} {results['machine'].get(name)}, and this run has {value}. "
                "Name another file with --results, or delete that one."
            )
    return results


def merge(results: Results, rows: Sequence[Row]) -> None:
    """All rivals of a length are replaced together, so that no ratio between rivals spans two runs."""
    replaced = {(row["subject"], row["task"], row["length"]) for row in rows}
    kept = [row for row in results["rows"] if (row["subject"], row["task"], row["length"]) not in replaced]
    tasks = list(TASKS)
    results["rows"] = sorted([*kept, *rows], key=lambda row: (row["subject"], tasks.index(row["task"]), row["length"]))


def write_results(results: Results, path: Path) -> None:
    """One row a line. The file is replaced in one step, so an interruption leaves the old one."""
    rows = ",\n".join(json.dumps(row) for row in results["rows"])
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".partial")
    draft.write_text(f'{{"machine": {json.dumps(results["machine"])},\n"rows": [\n{rows}\n]}}\n', encoding="utf-8")
    draft.replace(path)


def by_table(rows: Sequence[Row]) -> dict[tuple[str, str], list[Row]]:
    """The rows of each subject and task."""
    tables: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        tables.setdefault((row["subject"], row["task"]), []).append(row)
    return tables


def per_token(row: Row) -> float:
    return row["seconds"] / row["tokens"]


def speedup(row: Row, rows: Sequence[Row]) -> float | None:
    """SDPA's time over this row's, where both were timed. Below 1 the row loses."""
    for other in rows:
        if (other["rival"], other["length"]) == (BASELINE, row["length"]) and "seconds" in other and "seconds" in row:
            return other["seconds"] / row["seconds"]
    return None


def growth(rows: Sequence[Row]) -> dict[str, tuple[int, float]]:
    """Each rival's longest length, and its time per token there over that at `GROWTH_FROM` in the same run."""
    timed = [row for row in rows if "seconds" in row]
    bases = {(row["rival"], row["started"]): row for row in timed if row["length"] == GROWTH_FROM}
    return {
        row["rival"]: (row["length"], per_token(row) / per_token(bases[row["rival"], row["started"]]))
        for row in sorted(timed, key=lambda row: row["length"])
        if row["length"] > GROWTH_FROM and (row["rival"], row["started"]) in bases
    }


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _cells(row: Row, rows: Sequence[Row]) -> dict[str, str]:
    # The floor is the time that the row's FLOPs would take in one large matmul.
    ratio, floor = speedup(row, rows), (row.get("flops") or 0) / row["matmul_flops_per_second"]
    cells = {
        "tokens": f"{row['length']:,}",
        "rival": row["rival"],
        "µs a token": _number(1e6 * per_token(row)),
        "speed over SDPA": "-" if ratio is None else f"{ratio:.2f}×",
        "share of floor": f"{floor / row['seconds']:.0%}" if floor else "-",
        "peak MiB": _number(row["peak_bytes"] / 2**20),
    }
    if "cache_bytes" in row:
        cells["cache MiB"] = _number(row["cache_bytes"] / 2**20)
    return cells | {"error": f"{row['error']:.0e}", "calls": str(row["calls"])}


def markdown_tables(rows: Sequence[Row]) -> str:
    """One table for each subject and task, followed by what was not timed and why."""
    parts = []
    for (subject, task), group in by_table(rows).items():
        parts.append(f"### {escape(subject)}: {TASKS[task]}")
        if lines := [_cells(row, group) for row in group if "seconds" in row]:
            parts.append(table(list(lines[0]), [list(line.values()) for line in lines]))
        notes = [
            f"{rival}: a token at {length:,} costs {ratio:.2f}× one at {GROWTH_FROM:,}."
            for rival, (length, ratio) in growth(group).items()
        ]
        for row in group:
            for outcome in row.keys() & {"skipped", "failed"}:
                notes.append(f"{row['rival']} at {row['length']:,} tokens, {outcome}: {row[outcome]}.")
        if notes:
            parts.append("\n".join(f"- {escape(note)}" for note in notes))
    return "\n\n".join(parts)


def describe(results: Results) -> str:
    """The hardware, the versions and the measured matmul rate, in one line."""
    machine = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    rates = sorted({round(row["matmul_flops_per_second"] / 1e9) for row in results["rows"]})
    span = " to ".join(f"{rate:,}" for rate in dict.fromkeys(rates[:1] + rates[-1:]))
    threads = f"{machine['threads']} thread{'s' * (machine['threads'] > 1)}"
    return f"{machine['hardware']}, {threads}, {machine['dtype']}; {versions}. A large matmul ran at {span} GFLOP/s."
