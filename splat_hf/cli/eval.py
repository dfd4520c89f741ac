"""`splat-hf eval MODEL --data DATA`"""

import argparse
import json

from ..flags import Parser

TASKS = (
    "perplexity",
    "position",
    "recall",
    "classification",
    "regression",
    "token_classification",
    "question_answering",
    "seq2seq",
)


def main(argv: list[str]) -> None:
    parser = Parser(
        prog="splat-hf eval",
        description="Measure a model, alone or beside its teacher.",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("model", help="a folder or Hub model")
    add("--data", action="append", required=True, help="a file, a folder or a Hub dataset; may be repeated")
    add("--task", "--tasks", nargs="+", choices=TASKS, help="by default perplexity, or the task of the model's head")
    add("--teacher", help="a second model, measured on the same inputs")
    add("--slots", type=int, help="another budget for a converted decoder: the average over its KV heads")
    add("--lengths", "--length", nargs="+", type=int, help="tokens a window or prompt (256 1024), or a row (512)")
    add("--windows", type=int, help="perplexity reads this many times the longest length (8)")
    add("--bands", type=int, help="`position` cuts the longest length into this many (8)")
    add("--needles", nargs="+", choices=("digits", "words", "code"), help="the kinds of key to recall (digits)")
    add("--depths", nargs="+", type=float, help="where keys go, from 0 to 1 (0.1 0.3 0.5 0.7 0.9)")
    add("--trials", type=int, help="keys for each length and depth (2)")
    add("--keys", type=int, help="keys that one prompt holds at once (1)")
    add("--seed", type=int, help="for the keys (0)")
    add("--plot", metavar="FILE", help="draw recall, and perplexity by position, as a png, svg or pdf")
    add("--metric", action="append", help="a further `evaluate` metric: a local folder, or a Hub name")
    add("--batch-size", type=int, help="rows a batch, for a task with labels (32)")
    add("--split", help="of a folder or Hub dataset (validation)")
    add("--text-column", "--column", help="needed only if the name is unusual")
    add("--pair-column", help="the second text of a pair, or a question's context")
    add("--label-column", help="needed only if the name is unusual")
    add("--streaming", action="store_true", help="read a Hub dataset without downloading all of it")
    add("--tokenizer", help="by default the model's own")
    add("--device", help="by default the accelerator, if there is one")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="to compute in (float32)")
    add("--json", action="store_true", help="print JSON instead of a table")
    options = vars(parser.parse_args(argv))
    as_json = options.pop("json", False)

    from ..evaluation.plots import plot_scores
    from ..evaluation.request import Request
    from ..evaluation.scoring import score
    from ..evaluation.tables import finite, print_scores

    request = Request(**options)
    results = score(request)
    if as_json:
        print(json.dumps(finite(results), indent=2))
    else:
        print_scores(results)
    if request.plot:
        plot_scores(results, request.plot)
