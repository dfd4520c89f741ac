"""`splat-hf study ladder|causal`"""

import dataclasses
import sys
from pathlib import Path

from ..data.rows import read_texts
from ..evaluation.plots import check_plot_path
from ..flags import Parser
from ..lab.studies.causal import CAUSAL
from ..lab.studies.ladder import LADDER
from ..lab.studies.report import LEGEND, markdown_table, plot_study
from ..lab.studies.results import matching, read_rows, run_missing

STUDIES = {study.name: study for study in (LADDER, CAUSAL)}
SEEDS = (0, 1, 2)


def main(argv: list[str]) -> None:
    parser = Parser("splat-hf study", description="Train and compare small models, seed by seed.")
    add, rates = parser.add_argument, (f"{study.defaults.learning_rate} for {name}" for name, study in STUDIES.items())
    add("study", choices=STUDIES, help="encoders on a teacher's embeddings; decoders on recall and bytes")
    add("--data", action="append", help="a file, folder or Hub dataset: sentences for ladder, any text for causal")
    add("--column", help="the data's text column, if its name does not tell")
    add("--teacher", help=f"ladder only: an encoder whose mean of tokens is learned ({LADDER.defaults.teacher})")
    add("--arms", nargs="+", metavar="ARM", help="names from the table's first column, such as softmax; by default all")
    add("--seeds", nargs="+", type=int, metavar="SEED", help=f"by default {' '.join(map(str, SEEDS))}")
    add("--steps", type=int, help=f"for each model; by default {CAUSAL.defaults.steps}")
    add("--learning-rate", type=float, help=f"for every arm; by default {', '.join(rates)}")
    add("--validation", action="store_true", help="score on the validation split: use it while you tune")
    add("--results", type=Path, metavar="FILE", help="keep the runs in this file, from which the same command resumes")
    add("--plot", metavar="FILE", help="draw the table as a png, svg or pdf")
    add("--report", action="store_true", help="train nothing, and print --results, or a clone's published runs")
    args = parser.parse_args(argv)
    study, path = STUDIES[args.study], args.results
    if args.report and (inert := [name for name in ("data", "column", "arms", "seeds") if getattr(args, name)]):
        raise ValueError(f"--{inert[0]} has no effect with --report, which trains nothing.")
    if not args.report and not args.data:
        raise ValueError("Give --data to train on, or --report to print the stored runs.")
    if args.teacher and study is not LADDER:
        raise ValueError("--teacher has no effect outside the ladder.")
    if unknown := [arm for arm in args.arms or () if arm not in study.arms]:
        raise ValueError(f"The {study.name} study has no arm {unknown[0]!r}. Use any of: {', '.join(study.arms)}.")
    check_plot_path(args.plot)
    chosen = {name: value for name in vars(study.defaults) if (value := getattr(args, name)) is not None}
    settings, rows = dataclasses.replace(study.defaults, **chosen), []
    if args.report:
        path = path or Path("benchmarks", "results", f"{study.name}.jsonl")
    else:
        texts = list(read_texts(args.data, column=args.column))
        print(f"Adding the missing runs to {path}." if path else "With no --results, no run is kept.", file=sys.stderr)
        for row in run_missing(study, texts, settings, args.arms or list(study.arms), args.seeds or SEEDS, path):
            print(f"{row['arm']}, seed {row['seed']}: {row['seconds']:.0f} s of CPU time", file=sys.stderr)
            rows.append(row)
    if path and not (rows := matching(read_rows(path), study, settings)):
        raise ValueError(f"{path} holds no stored runs of this study with {settings}. Name their file with --results.")
    hardware = "; ".join(sorted({row["machine"]["hardware"] for row in rows}))
    print(markdown_table(study, rows), LEGEND, sep="\n\n")
    print(
        f"The {len(rows)} runs took {sum(row['seconds'] for row in rows) / 60:.0f} minutes of CPU time, on {hardware}."
    )
    if args.plot:
        plot_study(study, rows, args.plot)
