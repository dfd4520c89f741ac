"""`splat-hf inspect MODEL`"""

import argparse
import json
from itertools import islice

SAMPLE = (
    "The ferry left the harbour at six, an hour before the storm that the forecast had promised for noon. On deck a "
    "surveyor counted her instruments twice, then wrote to the office that the eastern marker had moved 40 cm since "
    "March. Nobody answered. Inland, bakers were pulling the first loaves from their ovens, a night bus was turning "
    "round at the hospital, and two students were arguing about whether a proof by induction explains anything. Why "
    "should it? Prices rose by 3.2% that year; the river froze for nine days; the council repaired one bridge and "
    "closed another. When the ferry came back, its captain reported fog, a broken winch and a seal asleep on the "
    "slipway. The surveyor walked home through the market, bought lemons, coffee and a second-hand atlas, and found "
    "that the island she had spent the week measuring was missing from every page. She drew it in with a pencil, "
    "added the date, and went to bed while the rain began."
)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="splat-hf inspect", description="Show the health of each splat layer.")
    parser.add_argument("model", help="a folder or Hub model")
    parser.add_argument("--data", help="text to run: a file, a folder or a Hub dataset; by default a short sample")
    parser.add_argument("--text-column", "--column", help="needed only if the name is unusual")
    parser.add_argument("--split", help="of a folder or Hub dataset; by default train")
    parser.add_argument("--length", type=int, help="tokens to run; by default 512")
    parser.add_argument("--tokenizer", help="by default the model's own")
    parser.add_argument("--device", help="by default the accelerator, if there is one")
    parser.add_argument("--plot", metavar="FILE", help="draw the table as a png, svg or pdf")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    args = parser.parse_args(argv)
    if not args.data and (args.text_column or args.split):
        raise ValueError("--column and --split have no effect without --data.")

    import transformers

    from ..data.rows import is_running_text, read_texts
    from ..evaluation.health import measure_health
    from ..evaluation.loading import checked_length, load_config, load_model, load_tokenizer
    from ..evaluation.plots import check_plot_path, plot_layers
    from ..evaluation.tables import finite, print_table

    check_plot_path(args.plot)
    config = load_config(args.model)
    if config.model_type != "splat" or not config.splat_layers:
        raise ValueError(f"{args.model} has no splat layers. `splat-hf convert` makes a model that has.")
    length, text = checked_length(config, args.length), SAMPLE
    if args.data:
        texts = read_texts(args.data, column=args.text_column, split=args.split, streaming=True)
        text = ("" if is_running_text(args.data, args.split) else "\n").join(islice(texts, length))
    batch = load_tokenizer(args.tokenizer or args.model)(text, truncation=True, max_length=length, return_tensors="pt")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # the head is left out on purpose
    try:
        model = load_model(transformers.AutoModel, args.model, args.device)
    finally:
        transformers.logging.set_verbosity(verbosity)
    health = measure_health(model, batch.to(model.device))

    tokens = batch.input_ids.shape[1]
    if args.json:
        print(json.dumps(finite({"tokens": tokens, "summary": health.summary(), "layers": health.layers}), indent=2))
    else:
        names = list(dict.fromkeys(name for layer in health.layers.values() for name in layer))
        rows = [[index, *(layer.get(name) for name in names)] for index, layer in health.layers.items()]
        print_table(["layer", *(name.replace("_", " ") for name in names)], rows)
        print(f"Effective rank of the output: {health.rank:.1f}, on {tokens} tokens.")
    if args.plot:
        plot_layers(health.layers, args.plot)
