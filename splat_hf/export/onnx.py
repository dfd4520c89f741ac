"""Write a model as an ONNX folder: trace it, check the result, and only then put the files in place."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import transformers
from filelock import FileLock, Timeout

from ..configuration.stacks import text_config
from ..modeling.hosts.families import input_kind
from .onnx_check import check
from .onnx_graph import graph_of
from .onnx_modules import OnePass, WithState
from .onnx_sentences import Embedder

GRAPH, WEIGHTS, STAGING = "model.onnx", "model.onnx.data", ".partial-onnx"
TEXT_HEADS = ("CausalLM", "MaskedLM", "SequenceClassification", "TokenClassification", "QuestionAnswering")
CLASSES = ("SplatModel", "SplatForImageClassification", *(f"SplatFor{head}" for head in TEXT_HEADS))


def exported_class(config: Any) -> Any:
    """The Auto class of the head that was saved. Refuses what the config alone shows to have no ONNX form."""
    if type(config).model_type != "splat":
        raise ValueError(f"This is a {config.model_type} model, not a Splat one. Convert it with `splat-hf convert`.")
    host = config.backbone_config or config
    name = (config.architectures or ["SplatForCausalLM" if "decoder" in config.splat_kind else "SplatModel"])[-1]
    rotary = str(getattr(host, "rope_parameters", None))
    causes = {
        "it is an encoder-decoder, and the graph has no place for an encoder's output": host.is_encoder_decoder,
        "it joins several models, and only one of text or of images is traced": host.get_text_config() is not host,
        "it reads audio, and only text or images are traced": input_kind(host) == "audio",
        f"its head, {name}, is none of {', '.join(CLASSES)}": name not in CLASSES,
        "it is quantised. Export the original": getattr(config, "quantization_config", None),
        'write_rule="delta" needs a triangular solve, which ONNX lacks': getattr(host, "write_rule", None) == "delta",
        "deltaformer_attention needs a triangular solve, which ONNX lacks": getattr(host, "deltaformer_layers", None),
        **{f"its {kind} rotary scaling branches on the length": kind in rotary for kind in ("longrope", "dynamic")},
    }
    if cause := next((cause for cause, applies in causes.items() if applies), None):
        raise _refusal(config, f"{cause}.")
    return getattr(transformers, "AutoModel" + name.removeprefix("Splat").removeprefix("Model"))


def _refusal(config: Any, cause: str) -> ValueError:
    return ValueError(f"This {(config.backbone_config or config).model_type} model cannot be exported: {cause}")


def export_onnx(
    model: Any, output: Path, add_files: Callable[[Path], None], say: Callable[[str], None], embedder: str | None = None
) -> float:
    """Export an fp32 model on the CPU into a new or empty folder. Returns the difference that `check` found.

    `embedder` names the sentence-transformers model whose trunk this is.
    """
    if model._can_set_experts_implementation():  # the others choose their matmuls by the router's values
        model.set_experts_implementation("batched_mm")
    with _staged(output) as folder:
        add_files(folder)
        embedding = None if embedder is None else Embedder(model, embedder)
        with _explained(model):
            module = embedding or _as_function(model, folder)
            graph = graph_of(module, say)
        graph.metadata_props.update({name: json.dumps(x) for name, x in _metadata(module).items()})
        ir.save(graph, folder / GRAPH, external_data=WEIGHTS)
        del graph  # it holds a copy of the weights
        say("Checking onnxruntime against torch")
        with _explained(model):
            return check(folder / GRAPH, module)


def _as_function(model: Any, folder: Path) -> OnePass:
    return WithState(model) if model.can_generate() else OnePass(model, _image_size(model, folder))


def _image_size(model: Any, folder: Path) -> list[int] | None:
    """The height and width that the folder's image processor gives, if it has one. DINOv2's config states others."""
    host = text_config(model.config)
    if input_kind(host) != "images" or not any(folder.glob("*processor_config.json")):
        return None
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    image = np.zeros((256, 256, host.num_channels), np.uint8)
    return list(processor(image, input_data_format="channels_last").pixel_values[0].shape[1:])


def _metadata(module: OnePass) -> dict[str, Any]:
    """What a program without Transformers needs of the configs."""
    if isinstance(module, Embedder):
        return module.settings
    model = module.model
    if not model.can_generate():
        return {"id2label": model.config.id2label} if "Classification" in type(model).__name__ else {}
    ends = model.generation_config.eos_token_id
    return {"eos_token_ids": [ends] if isinstance(ends, int) else ends or []}


@contextmanager
def _explained(model: Any) -> Iterator[None]:
    """A host may hold any code, and the tracer and the runtime refuse it in pages, of which one line is the cause."""
    try:
        yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise _refusal(model.config, str(cause).strip().partition("\n")[0] or type(cause).__name__) from error


def check_empty(output: Path) -> None:
    if output.is_file() or {file.name for file in output.glob("*")} - {STAGING}:
        raise ValueError(f"{output} exists and is not an empty folder. Choose another, or empty it.")


@contextmanager
def _staged(output: Path) -> Iterator[Path]:
    """A hidden folder whose files move into `output` if all goes well, the graph last. A failure leaves nothing."""
    check_empty(output)
    staging, files = output / STAGING, output / STAGING / "files"
    made = [folder for folder in (output, *output.parents) if not folder.exists()]
    staging.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(staging / "lock").acquire(blocking=False)
    except Timeout:
        raise ValueError(f"Another export is writing to {output}. Choose another folder.") from None
    try:
        with lock:
            shutil.rmtree(files, ignore_errors=True)  # what a killed run left
            files.mkdir()
            yield files
            check_empty(output)  # tracing takes minutes
            for file in sorted(files.iterdir(), key=lambda file: file.name == GRAPH):
                file.replace(output / file.name)
    finally:
        shutil.rmtree(staging)
        with suppress(OSError):  # a folder that holds anything stays
            for folder in made:
                folder.rmdir()
