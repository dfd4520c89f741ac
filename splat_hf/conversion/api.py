"""`convert`, the Python entry point."""

import copy
import inspect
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

from .attach import attach
from .extension import extend_positions
from .recipe import Recipe
from .source import load_host, load_host_config, load_preprocessor
from .survey import check_host, survey


def convert(
    model: PreTrainedModel | str | os.PathLike[str],
    window: int | None = None,
    sinks: int | None = None,
    softmax_layers: int | Sequence[int] | None = None,
    *,
    slots: int | None = None,
    block_size: int | None = None,
    exact_tokens: int | None = None,
    max_length: int | None = None,
    data: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    tokenizer: Any = None,
    revision: str | None = None,
    dtype: Any = None,
    device_map: Any = None,
    **options: Any,
) -> Any:
    """A Splat model with the weights and the head of `model`, which is left as it is.

    Without `data` the splat layers are only attached, with their gates shut: the result is a plain window of `window`
    + `slots` tokens until it is fine-tuned. With `data` they are fitted, as `splat-hf convert` does.

    Args:
        model: a loaded model, a Hub name or a folder.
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
        exact_tokens: a decoder evicts nothing, and so is its teacher, up to this many tokens. By default `sinks` +
            `slots` + `window`.
        max_length: the tokens to which a table of learned positions is extended. Give the tokenizer this
            `model_max_length` too.
        data: one or more files, folders or Hub data sets, of text, images or audio.
        tokenizer: the tokenizer or processor for `data`, if it is not stored with the model.
        revision, dtype, device_map: as in `from_pretrained`, when `model` is a name.
        options: the other fields of `Recipe`, such as `tokens`.

    >>> splat = convert("HuggingFaceTB/SmolLM2-135M", window=64, sinks=4, slots=512)
    """
    sizes = {"window": window, "sinks": sinks, "softmax_layers": softmax_layers, "slots": slots}
    sizes |= {"block_size": block_size, "exact_tokens": exact_tokens}
    recipe = Recipe.of(**sizes, max_length=max_length, **options)
    if data is None and (inert := sorted(options.keys() - {"num_anchors"}) + ["tokenizer"] * (tokenizer is not None)):
        raise ValueError(f"`{inert[0]}` has no effect without `data`. Pass data to train on, or remove it.")
    if isinstance(model, str | os.PathLike):
        source, config = os.fspath(model), load_host_config(os.fspath(model), revision)
    elif not isinstance(model, PreTrainedModel):
        raise ValueError(f"Expected a Transformers model or its name, not {type(model).__name__}. Merge any adapter.")
    elif dtype is not None or device_map is not None or revision is not None:
        raise ValueError(
            "`revision`, `dtype` and `device_map` have no effect on a loaded model. Pass its name, or remove them."
        )
    else:
        source, config = model.name_or_path, copy.deepcopy(model.config)
        check_host(config)
    recipe.check_against(config, training=data is not None)

    def host() -> PreTrainedModel:
        loaded = isinstance(model, PreTrainedModel)
        found = _copy_of(model) if loaded else load_host(source, revision, config, dtype, device_map)
        survey(found.config)
        return found

    if data is None:
        untrained = host()
        if max_length:
            extend_positions(untrained, max_length)
        return attach(untrained, **recipe.attached_options(config, measured=False))

    # These need the training tools, which `import splat_hf` does not load.
    from accelerate import PartialState

    from .calibration import open_calibration
    from .pipeline import train_conversion
    from .workspace import Workspace

    sources = [os.fspath(name) for name in ([data] if isinstance(data, str | os.PathLike) else data)]
    calibration = open_calibration(sources, tokenizer or load_preprocessor(source, revision, config), config, recipe)
    teacher = host()
    if isinstance(model, str | os.PathLike) and device_map is None:
        teacher.to(PartialState().device)
    with tempfile.TemporaryDirectory() as folder, _keeping_random_state():
        return train_conversion(teacher, lambda attached: calibration, recipe, Workspace(Path(folder), {}))


def _copy_of(model: PreTrainedModel) -> PreTrainedModel:
    """A dispatched model has wrappers around `to` and its like, and their copies would still act on the original."""
    copied = copy.deepcopy(model)
    for name, value in vars(model).items():
        if inspect.isfunction(value) and getattr(getattr(value, "__wrapped__", None), "__self__", None) is model:
            delattr(copied, name)
    return copied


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
