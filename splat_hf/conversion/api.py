"""`convert`, the Python entry point."""

import dataclasses
import os
import random
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy
import torch
from transformers import PreTrainedModel

from ..configuration.attached import AttachedOptions
from .attach import attach
from .companions import Companions
from .extension import extend_positions
from .origin import Origin
from .recipe import Recipe
from .source import host_auto_class

Location = str | os.PathLike[str]


def convert(
    model: PreTrainedModel | Location,
    window: int | None = None,
    sinks: int | None = None,
    softmax_layers: int | Sequence[int] | None = None,
    *,
    slots: int | None = None,
    block_size: int | None = None,
    exact_tokens: int | None = None,
    max_length: int | None = None,
    data: Location | Sequence[Location] | None = None,
    output: Location | None = None,
    tokenizer: Any = None,
    revision: str | None = None,
    dtype: Any = None,
    device_map: Any = None,
    **options: Any,
) -> Any:
    """A Splat model with the weights and the head of `model`, which is left as it is.

    With `output` this is `splat-hf convert`: it calibrates the layers, on `data` or on text that the model samples, and
    writes that folder. With `data` alone it calibrates them in memory. With neither they are only attached, with their
    gates shut: the result is a plain window of `window` + `slots` tokens until it is fine-tuned or calibrated.

    The result's `save_pretrained` also saves the source's tokenizer, processor and sentence-transformers files.

    Args:
        model: a loaded model, a Hub name or a folder. A Splat model is calibrated again, and keeps its host's
            weights and every option that is not given.
        window: how many latest tokens each token attends to exactly. 0 is pure splat. By default 32 in a decoder, 64
            in an encoder, 128 in an encoder-decoder for text and 256 in Whisper.
        sinks: how many first tokens it attends to exactly as well; 4 unless `window` is 0.
        softmax_layers: the layers that keep full attention, or how many: by default none, but a quarter in an encoder
            of images or audio or in that of an encoder-decoder, and half in Whisper's. A count is placed by measurement
            if there is `data`, and else spread evenly.
        slots: how many earlier tokens a decoder's KV head holds exactly, on average. By default a sixteenth of the
            model's length, and at least 128.
        block_size: a decoder evicts only after every this many tokens. By default a power of two near an eighth of
            `slots`, from 16 to 1,024.
        exact_tokens: an input of up to this many tokens gets the teacher's own attention. By default `sinks` +
            `slots` + `window` in a decoder, and 8 windows in an encoder or an encoder-decoder of text.
        max_length: the tokens to which a table of learned positions is extended.
        data: one or more files, folders or Hub data sets, of text, images or audio.
        output: a new or empty folder, for the checkpoint with its report and card. The same call resumes it.
        tokenizer: the tokenizer or processor for `data`, if it is not stored with the model.
        revision, dtype, device_map: as in `from_pretrained`, when `model` is a name.
        options: the other fields of `Recipe`, such as `tokens`.

    >>> splat = convert("HuggingFaceTB/SmolLM2-135M", window=32, sinks=4, slots=512)
    """
    options |= {"window": window, "sinks": sinks, "softmax_layers": softmax_layers, "slots": slots}
    options |= {"block_size": block_size, "exact_tokens": exact_tokens, "max_length": max_length}
    origin = Origin(model, revision, dtype, device_map, tokenizer)
    if data is None and output is None:
        return _attached(origin, options)
    with _keeping_random_state():
        return _calibrated(origin, origin.recipe(options), data, output)


def _attached(origin: Origin, options: dict[str, Any]) -> Any:
    if origin.earlier is not None:
        raise ValueError("This model is already converted. To calibrate it again, pass `data` or `output`.")
    recipe = origin.recipe(options)
    attaching = {field.name for field in dataclasses.fields(AttachedOptions)} | {"max_length"}
    if inert := sorted(options.keys() - attaching) + ["tokenizer"] * (origin.tokenizer is not None):
        raise ValueError(f"`{inert[0]}` has no effect without `data` or `output`. Pass either, or remove it.")
    recipe.check_against(origin.config, training=False)
    host = origin.host()
    if recipe.max_length:
        extend_positions(host, recipe.max_length)
    model = attach(host, **recipe.attached_options(origin.config, measured=False))
    model.companions = origin.companions(recipe)
    return model


def _calibrated(
    origin: Origin, recipe: Recipe, data: Location | Sequence[Location] | None, output: Location | None
) -> Any:
    from .checkpoint import convert_checkpoint  # it needs the training tools, which `import splat_hf` does not load

    sources = [os.fspath(name) for name in ([data] if isinstance(data, str | os.PathLike) else data or [])]
    if output is None:
        model = _calibrated_in_memory(origin, recipe, sources)
        model.companions = origin.companions(recipe)
        return model
    model, _ = convert_checkpoint(origin, Path(output), sources, recipe)
    if model is None:  # an earlier run was killed while it moved the finished files
        model = host_auto_class(origin.config).from_pretrained(output, device_map=origin.device_map)
    # It is that checkpoint now, which is where peft and TRL look for it.
    model.name_or_path = model.config.name_or_path = os.fspath(output)
    model.companions = Companions(os.fspath(output), None, origin.config, None, None)
    return model


def _calibrated_in_memory(origin: Origin, recipe: Recipe, sources: list[str]) -> Any:
    from accelerate import PartialState

    from .calibration import open_calibration
    from .pipeline import train_conversion
    from .workspace import Workspace

    recipe.check_against(origin.config, training=True)
    calibration = open_calibration(sources, origin.preprocessor(), origin.config, recipe)
    host = origin.host(PartialState().device)
    with tempfile.TemporaryDirectory() as folder:
        workspace = Workspace(Path(folder), {})
        return train_conversion(host, lambda attached: calibration, origin.training_of(host, recipe), workspace)


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    """Training seeds the global generators, which are the caller's."""
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)
