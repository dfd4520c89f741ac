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
    if "cache_bytes" in row:
        cells["cache MB"] = f"{row['cache_bytes'] / 1e6:.4g}"
    for kind in ("token", "pooled"):
        cells |= {f"{kind} cosine, {name}": f"{value:.4f}" for name, value in row.get(f"{kind}_cosine", {}).items()}
    if "answer_perplexity" in row:
        cells["perplexity of the teacher's answers"] = f"{row['answer_perplexity']:.2f}"
    return cells


def report_table(report: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    rows = {name: _cells(row) for name, row in report["rows"].items()}
    return ["held-out", *rows["teacher"]], [[name, *cells.values()] for name, cells in rows.items()]


def layer_summary(report: dict[str, Any]) -> str:
    kept = report["softmax_layers"]
    lines = [f"Layers that keep softmax, by index: {kept}." if kept else "No layer keeps softmax."]
    if report["slots"]:
        slots = "; ".join(f"{index}: {' '.join(map(str, heads))}" for index, heads in report["slots"].items())
        lines.append(f"Slots of each layer's KV heads: {slots}.")
    if exact_tokens := report.get("exact_tokens"):
        lines.append(
            f"An input of up to {exact_tokens:,} tokens gets the host's own attention. That is turned off for these "
            "figures, which measure the splat layers that longer inputs use."
        )
    shares = ", ".join(f"{index}: {share:.0%}" for index, share in report["shares"].items())
    return "\n\n".join([*lines, f"Share of each layer's output that its splat branch carries: {shares}."])


def report_text(report: dict[str, Any]) -> str:
    header, rows = report_table(report)
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = ["  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in (header, *rows)]
    return "\n".join([layer_summary(report), "", *lines])


def draw_report(report: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    quality, layers = figure.subplots(1, 2)
    for name, row in report["rows"].items():
        if "perplexity" not in row:
            quality.plot(list(row["token_cosine"]), list(row["token_cosine"].values()), "o", label=name)
            quality.set_ylabel("cosine to the teacher")
            continue
        points, longest = [*(x for x in report["budgets"] if x["model"] == name), row], list(row["perplexity"])[-1]
        sizes, values = [x["cache_bytes"] / 1e6 for x in points], [x["perplexity"][longest] for x in points]
        quality.semilogx(sizes, values, "o-", label=name)
        quality.set(xlabel="cache (MB)", ylabel=f"perplexity at {longest} tokens")
    if report["slots"]:
        for index, heads in report["slots"].items():
            layers.plot([int(index)] * len(heads), heads, "C1.")
        layers.set_yscale("symlog", linthresh=10)
        layers.set(ylabel="slots of each KV head", ylim=(0, None))
    else:
        layers.bar(list(report["shares"]), list(report["shares"].values()), color="C1")
        layers.set(ylabel="share carried by the splat branch", ylim=(0, 1))
    for index in report["softmax_layers"]:
        layers.plot(index, 0, "C0^", clip_on=False)
    layers.set_xlabel("layer (▲ keeps softmax)" if report["softmax_layers"] else "layer")
    layers.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    quality.legend(frameon=False)
    figure.savefig(path, dpi=110)


def save_report(report: dict[str, Any], folder: Path, model: Any, source: str, recipe: dict[str, Any]) -> None:
    (folder / RESULTS).write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    draw_report(report, folder / PLOT)
    results = (
        f"{table(*report_table(report))}\n\nMeasured on a few held-out sequences from the calibration data, so these "
        f"figures compare the rows and are not a benchmark.\n\n{layer_summary(report)}\n\n![Results]({PLOT})"
    )
    write_card(folder, base_model=source, recipe=recipe, sections={"Results": results}, model=model)
