"""Figures for `eval` and `inspect`. The file's suffix chooses the format (png, svg or pdf)."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def check_plot_path(path: str | None) -> None:
    """Refuse an unknown format before any measuring is done."""
    if path and Path(path).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"Cannot draw {path}: the name must end in .png, .svg or .pdf.")


def plot_scores(results: Mapping[str, Mapping[str, Any]], path: str | Path) -> None:
    """A row of panels for perplexity by position, and one for each kind of needle, with a heat map a model."""
    measures = [name for name in results["model"] if name.startswith(("position", "recall"))]
    figure = Figure(figsize=(1 + 4 * len(results), 3.6 * len(measures)), layout="constrained")
    for row, measure in zip(figure.subfigures(len(measures), squeeze=False)[:, 0], measures, strict=True):
        if measure == "position":
            axes = row.subplots()
            for role, scores in results.items():
                axes.plot(list(scores[measure]), list(scores[measure].values()), marker="o", label=role)
            axes.set(xlabel="last position of the band (tokens)", ylabel="perplexity", yscale="log")
            axes.legend()
            continue
        panels = row.subplots(1, len(results), squeeze=False)[0]
        for axes, (role, scores) in zip(panels, results.items(), strict=True):
            image = _heat_map(axes, scores[measure])
            axes.set_title(f"{role}: {measure.replace('_', ' of ')}")
        row.colorbar(image, ax=panels, label="keys found")
    save_figure(figure, path)


def _heat_map(axes: Any, recall: Mapping[int, Mapping[float, float]]) -> Any:
    depths = list(next(iter(recall.values())))
    grid = [[by_depth[depth] for by_depth in recall.values()] for depth in depths]
    for row, shares in enumerate(grid):
        for column, share in enumerate(shares):
            axes.text(column, row, f"{share:.0%}", ha="center", va="center", color="k" if share > 0.5 else "w")
    axes.set_xticks(range(len(recall)), [f"{length:,}" for length in recall])
    axes.set_yticks(range(len(depths)), [f"{depth:.0%}" for depth in depths])
    axes.set(xlabel="prompt length (tokens)", ylabel="depth of the key")
    return axes.imshow(grid, vmin=0, vmax=1, cmap="cividis", aspect="auto")


def plot_layers(layers: Mapping[int, Mapping[str, float]], path: str | Path) -> None:
    """One bar chart a measure. `layers[index][measure]` may be missing for some layers."""
    measures = list(dict.fromkeys(measure for values in layers.values() for measure in values))
    figure = Figure(figsize=(8, 0.5 + 1.6 * len(measures)), layout="constrained")
    panels = figure.subplots(len(measures), 1, sharex=True, squeeze=False)[:, 0]
    for axes, measure in zip(panels, measures, strict=True):
        values = {index: values[measure] for index, values in layers.items() if measure in values}
        axes.bar(list(values), list(values.values()))
        axes.set_title(measure.replace("_", " "), loc="left", fontsize="medium")
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    panels[-1].set_xlabel("layer")
    save_figure(figure, path)


def save_figure(figure: Figure, path: str | Path) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)
