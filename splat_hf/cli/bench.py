"""`splat-hf bench`"""

import sys
from pathlib import Path

from ..flags import Parser
from ..lab.bench import report
from ..lab.bench.measure import describe_machine
from ..lab.bench.plan import OPTIONS, Plan, choose_device, flag
from ..lab.bench.run import run


def main(argv: list[str]) -> None:
    parser = Parser("splat-hf bench", description="Measure speed and memory beside softmax attention.")
    add = parser.add_argument
    for name, option in OPTIONS.items():
        add(flag(name), **option.argument())
    add("--results", type=Path, metavar="FILE", help="add the results to this JSON file; without it none is written")
    add("--plot", metavar="FILE", help="draw the results as a png, svg or pdf")
    add("--report", action="store_true", help="measure nothing, and print --results, or a clone's published ones")
    choices = vars(parser.parse_args(argv))
    path, plot, stored = (choices.pop(name) for name in ("results", "plot", "report"))

    if plot:  # matplotlib is needed only for this
        from ..evaluation.plots import check_plot_path
        from ..lab.bench.plot import plot_speed

        check_plot_path(plot)
    if stored:
        if inert := [name for name, value in choices.items() if value is not None and name != "device"]:
            raise ValueError(f"{flag(inert[0])} has no effect with --report, which measures nothing.")
        kind = (choices["device"] or choose_device(None).type).partition(":")[0]
        results = report.read_results(path or Path("benchmarks", "results", f"{kind}.json"))
        print(report.describe(results), report.markdown_tables(results["rows"]), sep="\n\n")
    else:
        plan, failures = Plan(**choices), []
        results = report.open_results(path, describe_machine(plan.device))
        print(f"Measuring on {results['machine']['hardware']}{f', into {path}' if path else ''}.", file=sys.stderr)
        for rows in run(plan):
            print(report.markdown_tables(rows), end="\n\n", flush=True)
            report.merge(results, rows)
            if path:
                report.write_results(results, path)
            failures += [f"{row['rival']}: {row['failed']}" for row in rows if "failed" in row]
        print(report.describe(results))
        if failures:
            raise ValueError(f"{len(failures)} case(s) failed, and have no time. {failures[0]}")
    if plot:
        plot_speed(results, plot)
