"""The `splat-hf` command."""

import argparse
import importlib
import sys

from .failures import explain

COMMANDS = {
    "convert": "turn a Transformers checkpoint into a splat one",
    "train": "fine-tune or pretrain a model on your data",
    "eval": "measure perplexity, recall or task metrics",
    "inspect": "show the health of each splat layer",
    "export": "write a model as ONNX",
    "bench": "measure speed and memory beside softmax attention",
    "probe": "check the splat attention report's nine probes",
    "study": "train small native models to compare blocks and options",
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="splat-hf",
        description="Linear-time splat attention for Hugging Face Transformers.",
        epilog="commands:\n" + "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="`splat-hf COMMAND --help` says more")
    argv = sys.argv[1:] if argv is None else argv
    command = parser.parse_args(argv[:1]).command
    try:
        importlib.import_module(f"{__name__}.{command}").main(argv[1:])
    except Exception as error:
        if (line := explain(error)) is None:
            raise
        print(f"splat-hf {command}: error: {line}", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        print(f"splat-hf {command}: interrupted", file=sys.stderr)
        raise SystemExit(130) from None
