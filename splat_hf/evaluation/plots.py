"""Figures for `eval` and `inspect`. The file's suffix chooses the format (png, svg or pdf)."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def check_plot_path(path: str | None) -> None:
    """Refuse an unknown format before any measuring is done."""
    if path and Path(path).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"Cannot draw {path}: the name must end in .png, .svg or .pdf.")


def plot_recall(recall: Mapping[str, Mapping[int, Sequence[float]]], depths: Sequence[float], path: str | Path) -> None:
    """One depth × length heat map a model. `recall[name][length]` holds the share of keys found at each depth."""
    figure = Figure(figsize=(1 + 4 * len(recall), 3.6), layout="constrained")
    panels = figure.subplots(1, len(recall), squeeze=False)[0]
    for axes, (name, by_length) in zip(panels, recall.items(), strict=True):
        grid = [[float(shares[row]) for shares in by_length.values()] for row in range(len(depths))]
        image = axes.imshow(grid, vmin=0, vmax=1, cmap="cividis", aspect="auto")
        for row, shares in enumerate(grid):
            for column, share in enumerate(shares):
                axes.text(column, row, f"{share:.0%}", ha="center", va="center", color="k" if share > 0.5 else "w")
        axes.set_xticks(range(len(by_length)), [f"{length:,}" for length in by_length])
        axes.set_yticks(range(len(depths)), [f"{depth:.0%}" for depth in depths])
        axes.set(xlabel="prompt length (tokens)", ylabel="depth of the key")
        axes.set_title(name, parse_math=False)
    figure.colorbar(image, ax=panels, label="keys found")
    save_figure(figure, path)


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
