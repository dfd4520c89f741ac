"""`splat-hf bench`"""

import argparse
import sys
from pathlib import Path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="splat-hf bench",
        description="Measure speed and memory beside softmax attention, and add the results to a JSON file.",
    )
    add = parser.add_argument
    add("--cases", nargs="+", choices=("bidirectional", "causal", "model"), help="by default all")
    add("--tasks", nargs="+", choices=("train", "prefill", "decode"), help="by default all")
    add("--lengths", nargs="+", type=int, metavar="TOKENS", help="by default a set that suits the device")
    add("--model", help="a decoder or a converted one; by default random weights in SmolLM2-135M's shape")
    add("--width", type=int, help="the blocks' hidden size; by default 512")
    add("--batch", type=int, help="by default 1")
    add(
        "--softmax-limit",
        type=int,
        metavar="TOKENS",
        help="the longest input for rivals with a softmax layer; by default 8192, or 131072 on a GPU",
    )
    add(
        "--train-limit",
        type=int,
        metavar="TOKENS",
        help="the longest input on which whole models train; by default 512, or 8192 on a GPU",
    )
    add("--rounds", type=int, help="turns for each rival; by default 7")
    add("--seconds", type=float, help="a length gets no further round after this long; by default 6")
    add(
        "--matmul-size",
        type=int,
        help="the side of the matrices that measure the floor; by default 2048, or 8192 on a GPU",
    )
    add("--device", help="cpu or cuda; by default cuda, if there is one")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="by default float32 on a CPU, else bfloat16")
    add("--results", type=Path, metavar="FILE", help="by default benchmarks/results/cpu.json or cuda.json")
    add("--plot", metavar="FILE", help="draw all stored results as a png, svg or pdf")
    add("--report", action="store_true", help="measure nothing, and print the stored results as Markdown")
    return parser


def main(argv: list[str]) -> None:
    choices = vars(_parser().parse_args(argv))
    path, plot, report = (choices.pop(name) for name in ("results", "plot", "report"))

    from ..conversion import convert
    from ..lab.bench import report as bench_report
    from ..lab.bench.measure import describe_machine
    from ..lab.bench.run import build_subjects, default_device, make_plan, run

    if plot:  # matplotlib is needed only for this
        from ..evaluation.plots import check_plot_path
        from ..lab.bench.plot import plot_speed

        check_plot_path(plot)
    if report and (inert := [name for name, value in choices.items() if value is not None and name != "device"]):
        raise ValueError(f"--{inert[0].replace('_', '-')} has no effect with --report, which measures nothing.")
    device = choices["device"] or default_device()
    path = path or Path("benchmarks", "results", f"{device.partition(':')[0]}.json")
    failures = []
    if report:
        if not path.exists():
            raise ValueError(f"There are no stored results in {path}. Name their file with --results.")
        results = bench_report.read_results(path)
        print(bench_report.describe(results), bench_report.markdown_tables(results["rows"]), sep="\n\n")
    else:
        plan = make_plan(**choices)
        results = bench_report.open_results(path, describe_machine(plan.device, plan.dtype))
        print(f"Measuring on {results['machine']['hardware']}, into {path}.", file=sys.stderr)
        for rows in run(plan, build_subjects(plan, convert)):
            print(bench_report.markdown_tables(rows), end="\n\n", flush=True)
            bench_report.merge(results, rows)
            bench_report.write_results(results, path)
            failures += [row for row in rows if "failed" in row]
        print(bench_report.describe(results))
    if failures:
        first = failures[0]
        raise ValueError(f"{len(failures)} case(s) failed and were not timed. {first['rival']}: {first['failed']}")
    if plot:
        plot_speed(results, plot)
