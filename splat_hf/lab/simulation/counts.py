"""What a decoder's calls would cost on CUDA, counted on a few layers of its true shape that hold no values."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from ...configuration.attached import with_defaults
from ...conversion.attach import attach
from ...modeling.cache import carried_cache
from ..bench.models import uneven_shares
from .device import CUDA, SimulatedGpu


@dataclass
class Cost:
    """Of the calls inside the model's layers, all together."""

    launches: Counter[str] = field(default_factory=Counter)
    waits: Counter[str] = field(default_factory=Counter)


def hollow_decoder(gpu: SimulatedGpu, config: PreTrainedConfig, converted: bool, **options: Any) -> Any:
    """A model in bf16 whose weights have no values. If `converted`, it has the default options and uneven heads."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if converted:
        fitted = {"slot_shares": uneven_shares(config), "calibrated": True, "untrained": False}
        model = attach(model, **with_defaults(fitted | options, config))
    gpu.adopt(model)
    return model


@contextmanager
def cost_in_layers(gpu: SimulatedGpu, model: Any) -> Iterator[Cost]:
    """Count from the start of each layer's `forward` to its end, and so not what a pass does once."""
    cost = Cost()

    def begin(*_: Any) -> None:
        gpu.launches.clear()
        gpu.waits.clear()

    def end(*_: Any) -> None:
        cost.launches += gpu.launches
        cost.waits += gpu.waits

    layers = model.base_model.layers
    hooks = [layer.register_forward_pre_hook(begin) for layer in layers]
    hooks += [layer.register_forward_hook(end) for layer in layers]
    try:
        yield cost
    finally:
        for hook in hooks:
            hook.remove()


class Conversation:
    """Feeds a model as `generate` does: with a mask and positions, and for the last token's logits alone."""

    def __init__(self, model: Any, rows: int = 1) -> None:
        self.model = model
        self.rows = rows
        self.seen = 0
        self.cache: dict[str, Any] = {}

    @torch.no_grad()
    def feed(self, length: int) -> None:
        mask = torch.ones(self.rows, self.seen + length, dtype=torch.long, device=CUDA)
        positions = torch.arange(self.seen, self.seen + length, device=CUDA).expand(self.rows, -1)
        inputs = {"input_ids": mask[:, self.seen :], "attention_mask": mask, "position_ids": positions}
        self.cache = carried_cache(self.model(**inputs, use_cache=True, logits_to_keep=1, **self.cache))
        self.seen += length


def prepare_steps_as_compiled(model: Any) -> None:
    """All of `compile_decoding` but the compiler: the same buffers, around the step as it is."""
    with mock.patch("torch.compile", lambda function, **options: function):
        model.compile_decoding()
