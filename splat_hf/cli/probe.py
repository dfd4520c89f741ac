"""`splat-hf probe [B1 ...]`"""

import json

from ..evaluation.tables import print_table
from ..flags import Parser
from ..lab.probes.result import RULE
from ..lab.probes.run import PROBES, SAMPLED, SAMPLES, run_probe


def main(argv: list[str]) -> None:
    parser = Parser("splat-hf probe", description="Check the splat attention report's nine probes.")
    add = parser.add_argument
    add("probes", nargs="*", type=str.upper, metavar="PROBE", help="any of B1 to B9; by default all")
    add("--seed", type=int, default=0, help="for the data and the anchors (%(default)s)")
    add("--samples", type=int, help=f"vectors for B1 to B4 ({SAMPLES}, as in the report); B7 takes at most 20000")
    add("--json", action="store_true", help="print JSON instead of tables")
    args = parser.parse_args(argv)

    names = list(dict.fromkeys(args.probes or PROBES))
    if unknown := [name for name in names if name not in PROBES]:
        raise ValueError(f"There is no probe {unknown[0]}. Use any of {', '.join(PROBES)}.")
    if args.samples is not None and not set(names) & set(SAMPLED):
        raise ValueError(f"--samples has no effect without one of {', '.join(SAMPLED)}.")
    results = {}
    for name in names:
        found = run_probe(name, args.seed, SAMPLES if args.samples is None else args.samples)
        results[name] = vars(found) | {"figures": [row._asdict() for row in found.figures], "verdict": found.verdict}
        if not args.json:
            print(f"{name}. {found.title}: {found.verdict}\n\n{found.setup}\n")
            rows = [(row.name, row.ours, row.report, "" if row.agrees else "differs") for row in found.figures]
            print_table(["figure", "ours", "report", ""], rows)
            print("", *(f"{'holds' if holds else 'FAILS'}: {claim}" for claim, holds in found.claims.items()), sep="\n")
            print(flush=True)
    if args.json:
        print(json.dumps(results, indent=2))
    else:
        print_table(["probe", "verdict"], [(name, result["verdict"]) for name, result in results.items()])
        print(f"\n{RULE}")
