"""What `splat-hf inspect` shows: each splat layer's health and slots, and the tokens that a head keeps."""

from collections.abc import Sequence
from itertools import groupby
from pydoc_data.topics import topics
from typing import Any

import transformers
from torch import Tensor

from ..data.rows import Rows
from ..modeling.hosts.families import input_kind
from .health import measure_health
from .loading import check_vocabulary, checked_length, is_encoder, load_config, load_model, load_tokenizer
from .tables import print_table
from .text import draw_tokens

TOKENS_A_SLOT, LEAST_TOKENS, MOST_TOKENS = 4, 512, 8192  # the default input, which overflows most heads' slots
SAMPLE_TOPICS = ("objects", "execmodel", "types", "compound", "specialnames")  # of Python's own manual


def inspect_model(
    name: str,
    data: Sequence[str] | None = None,
    text_column: str | None = None,
    split: str | None = None,
    length: int | None = None,
    slots: int | None = None,
    head: Sequence[tuple[int, int]] | None = None,
    tokenizer: str | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """Run one input through the model. The arguments are the command's options."""
    if not data and (text_column or split):
        raise ValueError("--column and --split have no effect without --data.")
    config = load_config(name)
    if config.model_type != "splat" or not config.splat_layers:
        raise ValueError(f"{name} has no splat layers. `splat-hf convert` makes a model that has.")
    if config.backbone_config is not None and (reads := input_kind(config.backbone_config)) != "text":
        raise ValueError(f"`inspect` runs text through a model, and {name} reads {reads}.")
    budget = getattr(config, "slots", 0) if slots is None else slots
    length = checked_length(config, length, min(max(TOKENS_A_SLOT * budget, LEAST_TOKENS), MOST_TOKENS))
    reader = load_tokenizer(tokenizer or name, padding=False)

    def encode(text: str) -> Tensor:
        return reader(text, truncation=True, max_length=length, return_tensors="pt").input_ids[0]

    if data:
        tokens = draw_tokens(Rows(data, column=text_column, split=split, streaming=True), reader, length)
        tokens = encode(reader.decode(tokens, skip_special_tokens=True)) if is_encoder(config) else tokens
    else:
        tokens = encode("\n".join(topics[topic] for topic in SAMPLE_TOPICS))
    check_vocabulary(config, tokens)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # the head is left out on purpose
    try:
        model = load_model(transformers.AutoModel, name, device, slots=slots)
    finally:
        transformers.logging.set_verbosity(verbosity)
    names = ("input_ids", "decoder_input_ids")[: 1 + config.is_encoder_decoder]
    health = measure_health(model, dict.fromkeys(names, tokens[None].to(model.device)))

    kept = {}
    for layer, index in head or ():
        if index not in range(len(health.slots.get(layer, ()))):
            counts = {layer: len(heads) for layer, heads in health.slots.items()}
            raise ValueError(f"There is no head {layer},{index} with slots. KV heads by layer: {counts or 'none'}.")
        places = health.kept[layer][0, index].nonzero()[:, 0].tolist()
        kept[f"{layer},{index}"] = {place: reader.decode(tokens[place : place + 1]) for place in places}
    report = {"tokens": len(tokens), "summary": health.summary(), "layers": health.layers}
    return report | {"slots": health.slots, "kept": kept}


def print_inspection(report: dict[str, Any]) -> None:
    layers = report["layers"]
    names = list(dict.fromkeys(name for layer in layers.values() for name in layer))
    rows = [[index, *map(layer.get, names)] for index, layer in layers.items()]
    print_table(["layer", *(name.replace("_", " ") for name in names)], rows)
    print(f"Effective rank of the output: {report['summary']['effective_rank']:.1f}, on {report['tokens']} tokens.")
    if any("anchor_usage" not in layer for layer in layers.values()):
        print("Some measures are missing: the input fits a head's window and slots. Raise --length, or lower --slots.")
    if report["slots"]:
        print()
        print_table(["layer", "slots by KV head"], [[i, " ".join(map(str, n))] for i, n in report["slots"].items()])
    for head, tokens in report["kept"].items():
        print(f"\nHead {head} keeps {len(tokens)} token(s) in its slots:")
        for _, group in groupby(enumerate(tokens), key=lambda item: item[1] - item[0]):  # runs of neighbours
            places = [place for _, place in group]
            print(f"{places[0]:>8}  {''.join(tokens[place] for place in places)!r}")
