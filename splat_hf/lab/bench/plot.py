"""Draw stored benchmark results: tokens a second, and conversations a gigabyte, against length."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from ...evaluation.plots import save_figure
from .measure import BASELINE
from .report import Results, Row, by_table, conversations, throughput

# What is drawn of each case, in this order.
_HEADLINES = {
    "model": ("prefill", "decode"),
    "encoder": ("prefill",),
    "bidirectional": ("train",),
    "causal": ("train",),
}
_MEASURES = {"tokens a second": throughput, "conversations a gigabyte": conversations}
_COLOURS = {"splat": "#0072b2", "splat, compiled": "#009e73", "splat, Triton": "#009e73", "fla-core": "#cc79a7"}
_LOSS = "#d55e00"


def plot_speed(results: Results, path: str | Path) -> Figure:
    """A panel for each headline table, or else for whatever there is, and one for each model's cache in each dtype."""
    timed = [row for row in results["rows"] if "seconds" in row]
    if not timed:
        raise ValueError("The results hold no timing to draw.")
    panels: dict[tuple[str, str], tuple[str, list[Row]]] = {}
    for key, rows in by_table([row for row in timed if row["task"] in _HEADLINES[row["case"]]] or timed).items():
        panels[key] = "tokens a second", rows
        if held := [row for row in rows if "cache_bytes" in row]:
            panels.setdefault((key[0], f"cache, {held[0]['dtype']}"), ("conversations a gigabyte", held))
    keys = sorted(panels, key=lambda key: list(_HEADLINES).index(panels[key][1][0]["case"]))
    columns = min(len(keys), 2 if len(keys) == 4 else 3)
    lines = math.ceil(len(keys) / columns)
    figure = Figure(figsize=(max(4.8 * columns, 7), 0.4 + 3.5 * lines), layout="constrained")
    for index, key in enumerate(keys):
        measure, rows = panels[key]
        axes = figure.add_subplot(lines, columns, index + 1, ylabel=measure)
        axes.set_title("\n".join(key), fontsize="medium", parse_math=False)
        _draw(axes, rows, _MEASURES[measure])
    machine = results["machine"]
    figure.supxlabel(
        f"Labels: the ratio to SDPA, orange where it is below 1. {machine['hardware']}, threads: {machine['threads']}.",
        fontsize="small",
    )
    save_figure(figure, path)
    return figure


def _draw(axes: Any, rows: list[Row], measure: Callable[[Row], float]) -> None:
    for rival in dict.fromkeys(row["rival"] for row in rows):
        points = [(row["length"], measure(row)) for row in rows if row["rival"] == rival]
        line = "-" if rival in _COLOURS else "--" if rival == BASELINE else ":"
        axes.plot(*zip(*points, strict=True), f"o{line}", markersize=4, label=rival, color=_COLOURS.get(rival, "0.35"))
    for base in (row for row in rows if row["rival"] == BASELINE):
        # The highest point's label goes above and the others below, so that close points keep theirs apart.
        ours = sorted((row for row in rows if row["length"] == base["length"] and row is not base), key=measure)
        for row in ours:
            ratio = measure(row) / measure(base)
            above = row is ours[-1] if len(ours) > 1 else ratio >= 1
            axes.annotate(
                f"{ratio:.2f}×",
                (row["length"], measure(row)),
                xytext=(0, 6 if above else -13),
                textcoords="offset points",
                ha="center",
                fontsize="small",
                color=_LOSS if ratio < 1 else _COLOURS.get(row["rival"], "0.35"),
            )
    axes.set(xscale="log", yscale="log", xlabel="tokens in the prompt" if rows[0]["task"] == "decode" else "tokens")
    lengths = sorted({row["length"] for row in rows})
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.set_xticks([], minor=True)
    axes.margins(x=0.08, y=0.15)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, fontsize="small")
