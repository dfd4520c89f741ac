"""Show a conversion's report as a table, a plot and a model card."""

import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ..export.card import write_card
from ..export.hub import table

PLOT, RESULTS = "conversion.png", "conversion.json"


def _cells(row: dict[str, Any]) -> dict[str, str]:
    cells = {f"perplexity at {length}": f"{value:.2f}" for length, value in row.get("perplexity", {}).items()}
    if passkey := row.get("passkey"):
        cells[f"pass keys at {passkey['length']}"] = f"{passkey['found']} of {passkey['trials']}"
    cells |= {f"cache bytes at {length}": f"{size:,}" for length, size in row.get("cache_bytes", {}).items()}
    for kind in ("token", "pooled"):
        cells |= {f"{kind} cosine, {name}": f"{value:.4f}" for name, value in row.get(f"{kind}_cosine", {}).items()}
    return cells


def report_table(report: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    rows = {name: _cells(row) for name, row in report["rows"].items()}
    return ["held-out", *rows["teacher"]], [[name, *cells.values()] for name, cells in rows.items()]


def layer_summary(report: dict[str, Any]) -> str:
    kept = ", ".join(map(str, report["softmax_layers"])) or "none"
    shares = ", ".join(f"{index}: {share:.0%}" for index, share in report["shares"].items())
    return f"Softmax layers: {kept}.\n\nShare of each layer's output that its splat branch carries: {shares}."


def report_text(report: dict[str, Any]) -> str:
    header, rows = report_table(report)
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = ["  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in (header, *rows)]
    return "\n".join([layer_summary(report), "", *lines])


def draw_report(report: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    quality, layers = figure.subplots(1, 2)
    measure = "perplexity" if "perplexity" in report["rows"]["teacher"] else "token_cosine"
    width = 0.8 / len(report["rows"])
    for place, (name, row) in enumerate(report["rows"].items()):
        places = [column - 0.4 + (place + 0.5) * width for column in range(len(row[measure]))]
        quality.bar(places, list(row[measure].values()), width, label=name)
    columns = [f"{name} tokens" if measure == "perplexity" else name for name in report["rows"]["teacher"][measure]]
    quality.set_xticks(range(len(columns)), columns)
    quality.set_ylabel("perplexity (lower is better)" if measure == "perplexity" else "cosine to the teacher")
    layers.bar(list(report["shares"]), list(report["shares"].values()), color="C1")
    layers.plot(report["softmax_layers"], [0] * len(report["softmax_layers"]), "C0^", clip_on=False)
    layers.set(xlabel="layer (▲ keeps softmax)", ylabel="share carried by the splat branch", ylim=(0, 1))
    layers.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    figure.legend(loc="outside upper center", ncols=len(report["rows"]), frameon=False)
    figure.savefig(path, dpi=110)


def save_report(report: dict[str, Any], folder: Path, model: Any, source: str, recipe: dict[str, Any]) -> None:
    (folder / RESULTS).write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    draw_report(report, folder / PLOT)
    results = (
        f"{table(*report_table(report))}\n\nMeasured on a few held-out sequences from the calibration data, so these "
        f"figures compare the rows and are not a benchmark.\n\n{layer_summary(report)}\n\n![Results]({PLOT})"
    )
    write_card(folder, base_model=source, recipe=recipe, sections={"Results": results}, model=model)
