"""`splat-hf convert`"""

from pathlib import Path

from ..flags import Parser


def layers(text: str) -> int | list[int]:
    return [int(index) for index in text.split(",") if index.strip()] if "," in text else int(text)


def main(argv: list[str]) -> None:
    parser = Parser(
        prog="splat-hf convert",
        description="Convert a Transformers checkpoint to splat attention. Run the same command again to resume it.",
    )
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a Hub name or a folder; a Splat model is calibrated again, with its own options as the defaults",
    )
    add("output", metavar="OUT", type=Path, help="a new or empty folder")
    add(
        "--data",
        action="append",
        default=[],
        metavar="FILE_OR_DATASET",
        help="the text, images or audio to train on; may be repeated (default: a language model samples its own text)",
    )
    add("--revision", help="the Hub model's branch, tag or commit (default: main)")
    add("--column", help="the data's text column, if its name does not tell")
    add("--split", help="the data's split (default: train)")
    add(
        "--softmax-layers",
        type=layers,
        metavar="COUNT",
        help="how many layers keep full attention, chosen by measurement; or, with a comma, which ones, as in 3,11 "
        "or 3, (default: none, which gives constant memory; images, audio and encoder-decoders: a quarter; "
        "Whisper: half)",
    )
    add(
        "--window",
        type=int,
        metavar="N",
        help="latest tokens attended to exactly (default: 32; encoders: 64; text encoder-decoders: 128; "
        "Whisper: 256; 0: pure splat)",
    )
    add(
        "--slots",
        type=int,
        metavar="N",
        help="earlier tokens that a decoder's KV head holds exactly, on average (default: a sixteenth of the model's "
        "length, at least 128)",
    )
    add(
        "--block-size",
        type=int,
        metavar="N",
        help="a decoder evicts only after every N tokens (default: a power of two near an eighth of the slots, from 16 "
        "to 1024)",
    )
    add(
        "--exact-tokens",
        type=int,
        metavar="N",
        help="an input of up to N tokens gets the teacher's own attention (default: sinks + slots + window; encoders "
        "and encoder-decoders of text: 8 windows)",
    )
    add("--sinks", type=int, metavar="N", help="first tokens attended to exactly (default: 4)")
    add(
        "--num-anchors",
        type=int,
        metavar="N",
        help="anchors for each KV head (default: 16; Whisper and pure splat encoders: 64)",
    )
    add(
        "--tokens",
        type=int,
        metavar="N",
        help="the training budget (default: 49152; encoders: 300000; Whisper: 900000)",
    )
    add("--length", type=int, metavar="N", help="tokens in a training sequence (default: 2048; encoders: 256)")
    add(
        "--max-length",
        type=int,
        metavar="N",
        help="extend a table of learned positions to this many tokens, and train at that length too",
    )
    add(
        "--train",
        choices=("splat", "lora", "full"),
        help="what distillation changes beside the splat layers: nothing, a LoRA that is merged at the end, or the "
        "layers' weights (default: no distillation for a decoder or an encoder-decoder; full for a text encoder with "
        "no task's head or --max-length; else splat)",
    )
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="to compute and save in (default: float32 on a CPU, the checkpoint's own on a GPU)",
    )
    add("--device-map", help="spread the model over devices, as in from_pretrained; for example auto")
    add("--seed", type=int, help="(default: 0)")
    options = vars(parser.parse_args(argv))
    model, output, data = (options.pop(name) for name in ("model", "output", "data"))
    loading = {name: options.pop(name) for name in ("dtype", "device_map", "revision")}

    from ..conversion.checkpoint import convert_checkpoint
    from ..conversion.origin import Origin
    from ..conversion.report_display import report_text

    origin = Origin(model, **loading)
    _, report = convert_checkpoint(origin, output, data, origin.recipe(options))
    if report:
        print(f"\nSaved to {output}\n\n{report_text(report)}")
