"""Store, merge and tabulate the benchmark's rows."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...export.hub import escape, table
from .measure import BASELINE, TASKS

Row = dict[str, Any]
Results = dict[str, Any]  # {"machine": ..., "rows": [Row, ...]}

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
    if dtype := results["machine"].pop("dtype", None):  # release 0.2.0 kept one dtype a file, and batches in labels
        for row in results["rows"]:
            row["subject"], _, batch = row["subject"].partition(", batch ")
            row |= {"dtype": dtype, "batch": int(batch or 1)}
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
    replaced = set(map(_place, rows))
    results["rows"] = sorted([*(row for row in results["rows"] if _place(row) not in replaced), *rows], key=_place)


def _place(row: Row) -> tuple[Any, ...]:
    return row["subject"], row["dtype"], list(TASKS).index(row["task"]), row["batch"], row["length"]


def write_results(results: Results, path: Path) -> None:
    """One row a line. The file is replaced in one step, so an interruption leaves the old one."""
    rows = ",\n".join(json.dumps(row) for row in results["rows"])
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".partial")
    draft.write_text(f'{{"machine": {json.dumps(results["machine"])},\n"rows": [\n{rows}\n]}}\n', encoding="utf-8")
    draft.replace(path)


def by_table(rows: Sequence[Row]) -> dict[tuple[str, str], list[Row]]:
    """The rows of each subject, task, dtype and batch size, under the subject and a caption that names the rest."""
    tables: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        caption = f"{TASKS[row['task']]}, {row['dtype']}" + f", {row['batch']} rows" * (row["batch"] > 1)
        tables.setdefault((row["subject"], caption), []).append(row)
    return tables


def throughput(row: Row) -> float:
    """Tokens a second, over all rows of the batch."""
    return row["tokens"] / row["seconds"]


def conversations(row: Row) -> float:
    """How many caches of this row's length fit in a gigabyte."""
    return 1e9 * row["batch"] / row["cache_bytes"]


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
        row["rival"]: (row["length"], throughput(bases[row["rival"], row["started"]]) / throughput(row))
        for row in sorted(timed, key=lambda row: row["length"])
        if row["length"] > GROWTH_FROM and (row["rival"], row["started"]) in bases
    }


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _cells(row: Row, rows: Sequence[Row]) -> dict[str, str | None]:
    # The floor is the time that the row's FLOPs would take in one large matmul.
    ratio, floor = speedup(row, rows), (row.get("flops") or 0) / row["matmul_flops_per_second"]
    return {
        "tokens": f"{row['length']:,}",
        "rival": row["rival"],
        "tokens a second": _number(throughput(row)),
        "speed over SDPA": None if ratio is None else f"{ratio:.2f}×",
        "conversations a GB": _number(conversations(row)) if "cache_bytes" in row else None,
        "cache MiB": _number(row["cache_bytes"] / 2**20) if "cache_bytes" in row else None,
        "share of floor": f"{floor / row['seconds']:.0%}" if floor else None,
        "peak MiB": _number(row["peak_bytes"] / 2**20) if "peak_bytes" in row else None,
        "seconds to compile": _number(row["compile_seconds"]) if "compile_seconds" in row else None,
        "new graphs": str(row["graphs"]) if "graphs" in row else None,
        "error": f"{row['error']:.0e}",
        "calls": str(row["calls"]),
    }


def markdown_tables(rows: Sequence[Row]) -> str:
    """Each table, without its empty columns, followed by what was not timed and why."""
    parts = []
    for (subject, caption), group in by_table(rows).items():
        parts.append(f"### {escape(subject)}: {escape(caption)}")
        if lines := [_cells(row, group) for row in group if "seconds" in row]:
            header = [name for name in lines[0] if any(line[name] for line in lines)]
            parts.append(table(header, [[line[name] or "-" for name in header] for line in lines]))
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
    """The hardware, the versions and each dtype's measured matmul rate, in one line."""
    machine = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    rates: dict[str, set[int]] = {}
    for row in results["rows"]:
        rates.setdefault(row["dtype"], set()).add(round(row["matmul_flops_per_second"] / 1e9))
    spans = ", ".join(
        " to ".join(f"{rate:,}" for rate in sorted({min(found), max(found)})) + f" GFLOP/s in {dtype}"
        for dtype, found in rates.items()
    )
    threads = f"{machine['threads']} thread{'s' * (machine['threads'] > 1)}"
    return f"{machine['hardware']}, {threads}; {versions}. The fastest large matmul ran at {spans}."
