"""`splat-hf eval MODEL --data DATA`"""

import argparse
import json
from itertools import islice
from typing import Any

TASKS = ("perplexity", "recall", "classification", "regression")
TASK_OPTIONS = {
    ("perplexity",): ("windows",),
    ("recall",): ("depths", "trials", "seed"),
    ("classification", "regression"): ("metric", "batch_size", "pair_column", "label_column"),
}
DEFAULT_LENGTHS = (256, 1024)
FILLER_TOKENS = 65_536


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="splat-hf eval", description="Measure a model, alone or beside its teacher.")
    add = parser.add_argument
    add("model", help="a folder or Hub model")
    add("--data", required=True, help="a txt, jsonl, csv, tsv or parquet file, a folder, or a Hub dataset")
    add("--task", "--tasks", nargs="+", choices=TASKS, help="by default perplexity, or the task of a classifier's head")
    add("--teacher", help="a second model, measured on the same inputs")
    add("--lengths", "--length", nargs="+", type=int, help="tokens a window or prompt (256 1024), or a row (512)")
    add("--windows", type=int, default=8, help="perplexity reads this many times the longest length (8)")
    add(
        "--depths",
        nargs="+",
        type=float,
        default=[0.1, 0.3, 0.5, 0.7, 0.9],
        help="where keys go, from 0 to 1 (0.1 0.3 0.5 0.7 0.9)",
    )
    add("--trials", type=int, default=2, help="keys for each length and depth (2)")
    add("--seed", type=int, default=0, help="for the keys (0)")
    add("--plot", metavar="FILE", help="draw recall by length and depth as a png, svg or pdf")
    add("--metric", action="append", default=[], help="a further `evaluate` metric: a local folder, or a Hub name")
    add("--batch-size", type=int, default=32, help="rows a batch, for classification and regression (32)")
    add("--split", default="validation", help="of a folder or Hub dataset (validation)")
    add("--text-column", "--column", help="needed only if the name is unusual")
    add("--pair-column", help="the second text of a pair")
    add("--label-column", help="needed only if the name is unusual")
    add("--streaming", action="store_true", help="read a Hub dataset without downloading all of it")
    add("--tokenizer", help="by default the model's own")
    add("--device", help="by default the accelerator, if there is one")
    add("--dtype", default="float32", choices=("float32", "bfloat16", "float16"), help="to compute in (float32)")
    add("--json", action="store_true", help="print JSON instead of a table")
    return parser


def main(argv: list[str]) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    if min(args.windows, args.trials, args.batch_size) < 1:
        raise ValueError("--windows, --trials and --batch-size must be positive.")

    from ..data.rows import Rows
    from ..evaluation.loading import load_config
    from ..evaluation.plots import check_plot_path, plot_recall
    from ..evaluation.tables import finite, print_table

    check_plot_path(args.plot)
    names = {"model": args.model} | ({"teacher": args.teacher} if args.teacher else {})
    configs = {role: load_config(name) for role, name in names.items()}
    args.task = args.task or _default_tasks(configs["model"], bool(args.plot))
    labelled = {"classification": "class", "regression": "number"}.get(args.task[0])
    if len(set(args.task)) > 1 and not set(args.task) <= {"perplexity", "recall"}:
        raise ValueError("Only perplexity and recall can be measured in one run.")
    if args.plot and "recall" not in args.task:
        raise ValueError("--plot draws recall. Add it to --task.")
    for tasks, options in TASK_OPTIONS.items():
        for name in options:
            if getattr(args, name) != parser.get_default(name) and not set(tasks) & set(args.task):
                raise ValueError(f"--{name.replace('_', '-')} does nothing without --task {' or '.join(tasks)}.")
    columns = {"column": args.text_column, "pair_column": args.pair_column, "label_column": args.label_column}
    rows = Rows(args.data, labelled=labelled, split=args.split, streaming=args.streaming, **columns)
    results = (_score_labels if labelled else _score_language)(args, rows, names, configs)

    if args.json:
        print(json.dumps(finite(results), indent=2))
    else:
        flat = [_flatten(scores) for scores in results.values()]
        print_table(["measure", *results], [[name, *(scores[name] for scores in flat)] for name in flat[0]])
    if args.plot:
        grids = {
            role: {length: list(by_depth.values()) for length, by_depth in scores["recall"].items()}
            for role, scores in results.items()
        }
        plot_recall(grids, list(dict.fromkeys(args.depths)), args.plot)


def _default_tasks(config: Any, plotting: bool) -> list[str]:
    if any(name.endswith("ForSequenceClassification") for name in config.architectures or []):
        return ["regression" if config.num_labels == 1 else "classification"]
    return ["perplexity", "recall"] if plotting else ["perplexity"]


def _flatten(scores: dict[str, Any]) -> dict[str, Any]:
    flat = {name: value for name, value in scores.items() if name not in ("perplexity", "recall")}
    for length, value in scores.get("perplexity", {}).items():
        flat[f"perplexity at {length} tokens"] = value
    for length, by_depth in scores.get("recall", {}).items():
        flat |= {f"recall at {length} tokens, depth {depth:g}": share for depth, share in by_depth.items()}
    return flat


def _score_language(args: Any, rows: Any, names: dict[str, str], configs: dict[str, Any]) -> dict[str, Any]:
    import torch
    from transformers import AutoModelForCausalLM

    from ..data.tokens import document_tokens
    from ..evaluation.loading import checked_length, is_encoder, load_model, load_tokenizer
    from ..evaluation.perplexity import perplexity
    from ..evaluation.recall import ANSWER_TOKENS, passkey_recall

    if any(is_encoder(config) for config in configs.values()):
        raise ValueError("Perplexity and recall need a causal model, and this one reads in both directions.")
    room = ANSWER_TOKENS if "recall" in args.task else 0
    longest = min(checked_length(config, None, max(DEFAULT_LENGTHS) + room) for config in configs.values()) - room
    lengths = sorted(set(args.lengths or [min(length, longest) for length in DEFAULT_LENGTHS]))
    for config in configs.values():
        checked_length(config, lengths[0])
        checked_length(config, lengths[-1] + room)
    tokenizer = load_tokenizer(args.tokenizer or args.model)
    if args.teacher and not args.tokenizer and load_tokenizer(args.teacher).get_vocab() != tokenizer.get_vocab():
        raise ValueError("The teacher has another vocabulary, so its scores on these tokens would mean nothing.")
    wanted = args.windows * lengths[-1]
    tokens = [token for token, _ in islice(document_tokens(rows, tokenizer), max(wanted, FILLER_TOKENS))]
    # Every length reads the same tokens, so a change with length comes from the context alone.
    text = torch.tensor(tokens[: min(wanted, len(tokens) // lengths[-1] * lengths[-1])])
    if "perplexity" in args.task and not len(text):
        raise ValueError(f"{args.data} has {len(tokens)} tokens, too few for {lengths[-1]}. Give shorter --lengths.")

    def recall(model: Any, length: int) -> dict[float, float]:
        seeds = range(args.seed, args.seed + args.trials)
        found = [passkey_recall(model, tokenizer, tokens, length, args.depths, seed) for seed in seeds]
        return dict(zip(args.depths, torch.tensor(found).double().mean(0).tolist(), strict=True))

    results: dict[str, Any] = {}
    for role, name in names.items():
        model, scores = load_model(AutoModelForCausalLM, name, args.device, args.dtype), results.setdefault(role, {})
        if "perplexity" in args.task:
            scores["tokens"] = len(text)
            scores["perplexity"] = {length: perplexity(model, text.unfold(0, length, length)) for length in lengths}
        if "recall" in args.task:
            scores["recall"] = {length: recall(model, length) for length in lengths}
        del model
    return results


def _score_labels(args: Any, rows: Any, names: dict[str, str], configs: dict[str, Any]) -> dict[str, Any]:
    import evaluate
    from transformers import AutoModelForSequenceClassification

    from ..data.tokens import batched
    from ..evaluation.loading import checked_length, load_model, load_tokenizer
    from ..evaluation.metrics import predict, task_metrics
    from ..training.examples import build_collator, labelled_examples

    if len(args.lengths or []) > 1:
        raise ValueError(f"{args.task[0]} takes one length, at which rows are cut.")
    try:
        extra, results = [evaluate.load(metric) for metric in args.metric], {}
    except ImportError as error:  # a metric may need a package of its own
        raise ValueError(str(error)) from None
    for role, name in names.items():
        config, tokenizer = configs[role], load_tokenizer(args.tokenizer or name)
        if (config.num_labels == 1) != (rows.labelled == "number"):
            raise ValueError(f"{name} has {config.num_labels} output(s), which does not fit {args.task[0]}.")
        model = load_model(AutoModelForSequenceClassification, name, args.device, args.dtype)
        model.config.pad_token_id = tokenizer.pad_token_id
        classes = {label: index for index, label in config.id2label.items()} if rows.labelled == "class" else None
        examples = labelled_examples(rows, tokenizer, checked_length(config, (args.lengths or [None])[0]), classes)
        logits, labels = predict(
            model, map(build_collator(args.task[0], tokenizer), batched(examples, args.batch_size))
        )
        results[role] = {"rows": len(labels)} | task_metrics(logits, labels, extra)
        del model
    return results
