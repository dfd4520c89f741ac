"""`splat-hf export MODEL OUT`"""

import logging
import sys
import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from ..flags import Parser


def main(argv: list[str]) -> None:
    parser = Parser(prog="splat-hf export", description="Write a Splat model as ONNX, and check it against torch.")
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or Hub model")
    add("output", metavar="OUT", type=Path, help="a new or empty folder")
    add("--slots", type=int, help="another budget for a converted decoder: the average over its KV heads")
    options = parser.parse_args(argv)
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if find_spec(name) is None]:
        raise ValueError(f'Exporting needs {", ".join(missing)}. In the clone, run: pip install ".[onnx]"')

    from transformers import AutoModel

    from ..configuration.stacks import text_config
    from ..conversion.source import save_companions
    from ..evaluation.loading import load_config, load_model
    from ..export.onnx import check_empty, export_onnx, exported_class
    from ..export.onnx_sentences import is_embedder

    check_empty(options.output)
    config = load_config(options.model)
    auto = exported_class(config)
    embedder = options.model if is_embedder(options.model) else None
    model = load_model(AutoModel if embedder else auto, options.model, device="cpu", slots=options.slots)
    for name in ("torch.onnx", "onnxscript"):  # they remark on their own workings, and the result is checked anyway
        logging.getLogger(name).setLevel(logging.ERROR)

    def add_files(folder: Path) -> None:
        save_companions(options.model, None, text_config(config), folder, max_length=None)

    with warnings.catch_warnings(action="ignore"):
        error = export_onnx(model, options.output, add_files, partial(print, file=sys.stderr), embedder)
    print(f"Saved to {options.output}. onnxruntime's output is within {error:.1e} of torch's, relative to its size.")
