"""Draw stored benchmark results: time per token against length."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from ...evaluation.plots import save_figure
from .measure import TASKS
from .report import BASELINE, Results, Row, by_table, per_token, speedup

_HEADLINES = {"bidirectional": ("train",), "causal": ("train",), "model": ("prefill", "decode")}
_COLOURS = ("#0072b2", "#009e73", "#cc79a7", "#e69f00")
_LOSS = "#d55e00"


def plot_speed(results: Results, path: str | Path) -> Figure:
    """One panel for each block's training, and for each model's prefill and decoding; else for whatever there is."""
    tables = by_table([row for row in results["rows"] if "seconds" in row])
    panels = {key: rows for key, rows in tables.items() if key[1] in _HEADLINES[rows[0]["case"]]} or tables
    if not panels:
        raise ValueError("The results hold no timing to draw.")
    columns, lines = min(len(panels), 2), (len(panels) + 1) // 2
    figure = Figure(figsize=(max(5.2 * columns, 7), 0.4 + 3.5 * lines), layout="constrained")
    for index, ((subject, task), rows) in enumerate(panels.items()):
        axes = figure.add_subplot(lines, columns, index + 1)
        axes.set_title(f"{subject}\n{TASKS[task]}", fontsize="medium", parse_math=False)
        _draw(axes, rows, task)
    machine = results["machine"]
    figure.supxlabel(
        f"Labels: speed over SDPA, orange where it is slower. {machine['hardware']}, "
        f"{machine['dtype']}, threads: {machine['threads']}.",
        fontsize="small",
    )
    save_figure(figure, path)
    return figure


def _draw(axes: Any, rows: list[Row], task: str) -> None:
    rivals = [rival for rival in dict.fromkeys(row["rival"] for row in rows) if rival != BASELINE]
    styles = {rival: {"color": _COLOURS[index % len(_COLOURS)]} for index, rival in enumerate(rivals)}
    for rival, style in ({BASELINE: {"color": "0.35", "linestyle": "--"}} | styles).items():
        points = [row for row in rows if row["rival"] == rival]
        times = [1e6 * per_token(row) for row in points]
        if points:
            axes.plot([row["length"] for row in points], times, marker="o", markersize=4, label=rival, **style)
    for length in sorted({row["length"] for row in rows}):
        # The slowest point's label goes above and the others below, so that close points keep theirs apart.
        ours = sorted((row for row in rows if row["length"] == length and row["rival"] != BASELINE), key=per_token)
        for rank, row in enumerate(ours):
            if (ratio := speedup(row, rows)) is not None:
                above = rank == len(ours) - 1 if len(ours) > 1 else ratio < 1
                axes.annotate(
                    f"{ratio:.2f}×",
                    (length, 1e6 * per_token(row)),
                    xytext=(0, 6 if above else -13),
                    textcoords="offset points",
                    ha="center",
                    fontsize="small",
                    color=_LOSS if ratio < 1 else styles[row["rival"]]["color"],
                )
    axes.set(xscale="log", yscale="log", ylabel="µs a token")
    axes.set_xlabel("tokens before the step" if task == "decode" else "tokens")
    lengths = sorted({row["length"] for row in rows})
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.set_xticks([], minor=True)
    axes.margins(x=0.08, y=0.15)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5, 7)))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, fontsize="small")
