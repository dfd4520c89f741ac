"""One model plays teacher and student: its splat layers are swapped for a while, and its weights are never copied."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import kl_div
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ..modeling.hosts.attention import attention_modules

# A backward pass may keep about this many activations before layers are recomputed instead.
ACTIVATION_BUDGET = 2**30


def splat_sites(model: nn.Module) -> dict[int, Any]:
    """The host attention modules that hold a splat layer, by layer index."""
    return {index: module for index, module in enumerate(attention_modules(model)) if module.splat is not None}


@contextmanager
def standing_in(model: nn.Module, replace: Callable[[Any], nn.Module | None]) -> Iterator[None]:
    """Swap each splat layer for `replace(host attention module)`. None gives the host's own attention back."""
    layers = [(site, site.splat) for site in splat_sites(model).values()]
    try:
        for site, _ in layers:
            site.splat = replace(site)
        yield
    finally:
        for site, layer in layers:
            site.splat = layer


@contextmanager
def as_teacher(model: Any) -> Iterator[None]:
    kept = model.config.softmax_layers
    model.config.softmax_layers = list(range(model.config.num_hidden_layers))
    try:
        with standing_in(model, lambda site: None), torch.no_grad():
            yield
    finally:
        model.config.softmax_layers = kept


@contextmanager
def bounded_activations(model: Any, tokens: int) -> Iterator[None]:
    """Recompute each layer during backward, unless all their activations together are small."""
    config = model.config
    if 24 * tokens * config.hidden_size * config.num_hidden_layers <= ACTIVATION_BUDGET:
        yield
        return
    # Transformers' own switch needs training mode, which would turn dropout on.
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    wrappers = [vars(layer).get("forward") for layer in layers]  # those of a device map
    try:
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        yield
    finally:
        for layer, wrapper in zip(layers, wrappers, strict=True):
            del layer.forward
            if wrapper is not None:
                layer.forward = wrapper


def gradient_scale(dtype: torch.dtype) -> float:
    """What to multiply a loss by, so that gradients do not underflow in fp16. Neither Adam nor a ranking minds."""
    return 256.0 if dtype == torch.float16 else 1.0


def input_device(model: Any) -> torch.device:
    return next(parameter.device for parameter in model.parameters() if not parameter.is_meta)


def on_device(model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    device = input_device(model)
    return {name: x.to(device, model.dtype if x.is_floating_point() else None) for name, x in batch.items()}


def outputs(model: Any, batch: dict[str, Tensor]) -> Tensor:
    """What the student must match: a language model's log-probabilities, or else hidden states [layers, B, T, D]."""
    if model.can_generate():
        return model(**on_device(model, batch), use_cache=False).logits.log_softmax(dim=-1, dtype=torch.float32)
    hidden = model.base_model(**on_device(model, batch), output_hidden_states=True).hidden_states[1:]
    return torch.stack([layer.float().to(hidden[-1].device) for layer in hidden if layer.shape == hidden[-1].shape])


def mismatch(student: Tensor, teacher: Tensor, batch: dict[str, Tensor]) -> Tensor:
    """The KL divergence for each token, or the relative squared error of the hidden states."""
    if student.ndim == 3:
        return kl_div(student.flatten(0, 1), teacher.flatten(0, 1), reduction="batchmean", log_target=True)
    live = batch["attention_mask"].to(student) if "attention_mask" in batch else torch.ones_like(student[0, ..., 0])
    error, teacher = (student - teacher) * live.unsqueeze(-1), teacher * live.unsqueeze(-1)

    def relative(error: Tensor, target: Tensor) -> Tensor:
        return error.square().sum() / target.square().sum()

    layers = torch.stack([relative(*pair) for pair in zip(error, teacher, strict=True)])
    # Heads read the last layer's mean or its first token, which a loss over all tokens would hardly weigh.
    pooled = relative(error[-1].sum(dim=1), teacher[-1].sum(dim=1)) + relative(error[-1, :, 0], teacher[-1, :, 0])
    return layers.mean() + layers[-1] + pooled / 2
