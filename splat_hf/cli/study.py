"""`splat-hf study ladder|causal`"""

import argparse
import dataclasses
import sys
from pathlib import Path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="splat-hf study",
        description="Train small native models with paired seeds, and compare them. The same command again resumes.",
    )
    add = parser.add_argument
    add("study", choices=("ladder", "causal"), help="encoders on a teacher's embeddings; decoders on recall and bytes")
    add("--data", help="a file, folder or Hub dataset: one sentence a line or row for ladder, any text for causal")
    add("--column", help="the data's text column, if its name does not tell")
    add("--teacher", help="ladder only: an encoder whose mean of tokens is learned (all-MiniLM-L6-v2)")
    add("--arms", nargs="+", metavar="ARM", help="names from the table's first column, such as softmax; by default all")
    add("--seeds", nargs="+", type=int, metavar="SEED", help="by default 0 1 2")
    add("--steps", type=int, help="for each model; by default 1500")
    add("--learning-rate", type=float, help="for every arm; by default 2e-3 for ladder, 3e-3 for causal")
    add("--validation", action="store_true", help="score on the validation split: use it while you tune")
    add(
        "--results",
        type=Path,
        metavar="FILE",
        help="one for each data set; by default benchmarks/results/STUDY.jsonl, where a clone has the manual's runs",
    )
    add("--plot", metavar="FILE", help="draw the table as a png, svg or pdf")
    add("--report", action="store_true", help="train nothing, and print the stored runs that have these settings")
    return parser


def main(argv: list[str]) -> None:
    args = _parser().parse_args(argv)
    if args.report and (inert := [name for name in ("data", "column", "arms", "seeds") if getattr(args, name)]):
        raise ValueError(f"--{inert[0]} has no effect with --report, which trains nothing.")
    if not args.report and not args.data:
        raise ValueError("Give --data to train on, or --report to print the stored runs.")
    if args.teacher and args.study != "ladder":
        raise ValueError("--teacher has no effect outside the ladder.")

    from ..data.rows import read_texts
    from ..evaluation.plots import check_plot_path
    from ..lab.studies.causal import CAUSAL
    from ..lab.studies.ladder import LADDER
    from ..lab.studies.report import LEGEND, markdown_table, plot_study
    from ..lab.studies.results import matching, read_rows, run_missing

    check_plot_path(args.plot)
    study = LADDER if args.study == LADDER.name else CAUSAL
    chosen = {field.name: getattr(args, field.name) for field in dataclasses.fields(study.defaults)}
    settings = dataclasses.replace(study.defaults, **{k: value for k, value in chosen.items() if value is not None})
    path = args.results or Path("benchmarks", "results", f"{study.name}.jsonl")
    if unknown := [arm for arm in args.arms or () if arm not in study.arms]:
        raise ValueError(f"The {study.name} study has no arm {unknown[0]!r}. Use any of: {', '.join(study.arms)}.")
    if args.report and not path.exists():
        raise ValueError(f"There are no stored runs in {path}. Name their file with --results.")
    if not args.report:
        texts = list(read_texts(args.data, column=args.column))
        print(f"Adding the missing runs to {path}.", file=sys.stderr)
        for row in run_missing(study, texts, settings, args.arms or list(study.arms), args.seeds or range(3), path):
            print(f"{row['arm']}, seed {row['seed']}: {row['seconds']:.0f} s of CPU time", file=sys.stderr)
    rows = matching(read_rows(path), study, settings)
    if not rows:
        raise ValueError(f"{path} holds no run of this study with {settings}.")
    hardware = "; ".join(sorted({row["machine"]["hardware"] for row in rows}))
    print(markdown_table(study, rows), LEGEND, sep="\n\n")
    print(
        f"The {len(rows)} runs took {sum(row['seconds'] for row in rows) / 60:.0f} minutes of CPU time, on {hardware}."
    )
    if args.plot:
        plot_study(study, rows, args.plot)
