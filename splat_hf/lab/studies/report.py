"""A study's table and plot, with each arm set against its rival seed by seed."""

import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from scipy import stats

from ...evaluation.plots import save_figure
from ...export.hub import table
from .results import Row
from .study import Study

LEGEND = (
    "Each figure is the mean over seeds. In brackets: the difference from the arm under *Against*, on the seeds that "
    "both have. A ≈ marks one within the noise: its 95% paired t interval holds zero."
)


def by_seed(rows: Sequence[Row], arm: str | None, measure: str) -> dict[int, float]:
    """A run that diverged has NaN."""
    values = {row["seed"]: row["measures"][measure] for row in rows if row["arm"] == arm}
    return {seed: math.nan if value is None else value for seed, value in values.items()}


def paired_difference(ours: Mapping[int, float], theirs: Mapping[int, float]) -> tuple[float, bool] | None:
    """The mean difference over the shared seeds, and whether it is beyond the noise. One seed never is."""
    gaps = [ours[seed] - theirs[seed] for seed in ours if seed in theirs]
    if not gaps or not all(map(math.isfinite, gaps)):
        return None
    mean = statistics.fmean(gaps)
    return mean, len(gaps) > 1 and bool(abs(mean) > stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps))


def markdown_table(study: Study, rows: Sequence[Row]) -> str:
    lines = []
    for name, arm in study.arms.items():
        if not (seeds := {row["seed"] for row in rows if row["arm"] == name}):
            continue
        cells = [name, arm.label, arm.against or "", str(len(seeds))]
        for key, measure in study.measures.items():
            values = by_seed(rows, name, key)
            cells.append(f"{statistics.fmean(values.values()):,.{measure.digits}f}")
            if measure.compared and (gap := paired_difference(values, by_seed(rows, arm.against, key))):
                cells[-1] += f" ({'' if gap[1] else '≈ '}{gap[0]:+.{measure.digits}f})"
        lines.append(cells)
    return table(["Arm", "What", "Against", "Seeds", *(measure.label for measure in study.measures.values())], lines)


def plot_study(study: Study, rows: Sequence[Row], path: str | Path) -> None:
    """One panel a measure: a dot for each seed, and a stroke at their mean."""
    arms = [name for name in study.arms if any(row["arm"] == name for row in rows)]
    measures = {key: measure for key, measure in study.measures.items() if measure.compared}
    figure = Figure(figsize=(3.2 + 2.1 * len(measures), 1.2 + 0.32 * len(arms)), layout="constrained")
    panels = figure.subplots(1, len(measures), sharey=True, squeeze=False)[0]
    for axes, (key, measure) in zip(panels, measures.items(), strict=True):
        for place, name in enumerate(arms):
            values = list(by_seed(rows, name, key).values())
            colour = "#0072b2" if "linear_attention" in study.arms[name].fields["layer_types"] else "0.35"
            axes.plot(values, [place] * len(values), "o", markersize=4, alpha=0.55, color=colour)
            axes.plot(statistics.fmean(values), place, "|", markersize=14, markeredgewidth=2, color=colour)
        axes.set_title(measure.label, fontsize="medium")
        axes.locator_params(axis="x", nbins=3)
        axes.grid(alpha=0.25)
    panels[0].set_yticks(range(len(arms)), [study.arms[name].label for name in arms])
    panels[0].invert_yaxis()
    figure.supxlabel("A dot is one seed, and a stroke their mean. Blue arms hold splat layers.", fontsize="small")
    save_figure(figure, path)
