"""One model plays teacher and student: its sites change mode for a while, and its weights are never copied."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import kl_div
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutput

from ..configuration.stacks import stack_config, stacks_of
from ..modeling.attached.encoder import EncoderAttachedAttention
from ..modeling.hosts.sites import attention_modules
from ..modeling.public import SplatModel

# A backward pass may keep about this many activations before layers are recomputed instead.
ACTIVATION_BUDGET = 2**30
HARMLESS = 1e-3  # a mismatch that is well below a conversion's own


def splat_sites(model: nn.Module) -> dict[int, Any]:
    """The host attention modules that hold a splat layer, by layer index."""
    return {module.splat_site.layer: module for module in attention_modules(model) if module.splat is not None}


@contextmanager
def in_mode(model: nn.Module, mode_of: Callable[[Any], Any]) -> Iterator[None]:
    """Give the site of each splat layer the mode `mode_of(host attention module)`."""
    before = {module: module.splat_site.mode for module in splat_sites(model).values()}
    try:
        for module in before:
            module.splat_site.mode = mode_of(module)
        yield
    finally:
        for module, mode in before.items():
            module.splat_site.mode = mode


@contextmanager
def without_exact_tokens(model: nn.Module) -> Iterator[None]:
    """Let an encoder's splat layers read every row that is longer than their window."""
    before = {layer: layer.exact_tokens for layer in model.modules() if isinstance(layer, EncoderAttachedAttention)}
    try:
        for layer in before:
            layer.exact_tokens = layer.window
        yield
    finally:
        for layer, exact_tokens in before.items():
            layer.exact_tokens = exact_tokens


@contextmanager
def one_stack(model: nn.Module, causal: bool) -> Iterator[None]:
    """Take the other stack's splat layers off, so that a step of the conversion sees a plain decoder or encoder.

    An encoder also gives up its exact tokens, since a row that gets the host's attention teaches its layers nothing.
    """
    off = {module: module.splat for module in attention_modules(model) if module.splat_site.stack.causal != causal}
    try:
        for module in off:
            module.splat = None
        with without_exact_tokens(model):
            yield
    finally:
        for module, layer in off.items():
            module.splat = layer


@contextmanager
def as_teacher(model: Any) -> Iterator[None]:
    with in_mode(model, lambda module: "teacher"), torch.no_grad():
        yield


@contextmanager
def fast_matmuls(model: Any, batch: dict[str, Tensor]) -> Iterator[None]:
    """Let a CPU round the inputs of fp32 matmuls to bf16, unless that changes what the teacher makes of `batch`.

    A processor without such instructions computes in fp32 all the same, but through oneDNN, which is the faster on AMD.
    """
    backend: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, sample = (
        backend.fp32_precision,
        {n: x[:1] if x.is_floating_point() else x[:1, :256] for n, x in batch.items()},
    )
    try:
        with as_teacher(model):
            exact = outputs(model, sample)
            backend.fp32_precision = "bf16"
            if not mismatch(outputs(model, sample), exact, sample) < HARMLESS:
                backend.fp32_precision = before
        yield
    finally:
        backend.fp32_precision = before


@contextmanager
def bounded_activations(model: Any, tokens: int) -> Iterator[None]:
    """Recompute each layer during backward, unless all their activations together are small."""
    host = model.config.backbone_config
    if 24 * tokens * stack_config(host, -1).hidden_size * stacks_of(host)[-1].layers.stop <= ACTIVATION_BUDGET:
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


@dataclass
class _Encoded(BaseModelOutput):
    """An encoder's last states. A host may look for more in its own encoder's output, such as a mask or routings."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


def on_device(model: Any, batch: dict[str, Any]) -> dict[str, Any]:
    """The batch as the model's arguments."""
    device, arguments = input_device(model), dict(batch)
    for name, x in batch.items():
        if isinstance(x, Tensor):
            x = x.to(device, model.dtype if x.is_floating_point() else None)
            arguments[name] = _Encoded(x) if name == "encoder_outputs" else x
    return arguments


def predicted_ids(model: Any, batch: dict[str, Tensor]) -> Tensor | None:
    """The tokens for which the model gives next-token logits, if it is a language model to this batch."""
    name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    return batch.get(name) if model.can_generate() else None


def run_trunk(model: Any, batch: dict[str, Tensor], **options: Any) -> Any:
    """The model without its head or a cache. Of two stacks only the encoder runs, unless the decoder has an input."""
    trunk = model if isinstance(model, SplatModel) else model.base_model  # DINOv3's own is its bare layers
    stacks = stacks_of(model.config.backbone_config)
    if len(stacks) > 1 and "decoder_input_ids" not in batch:
        tower = stacks[-1].path.partition(".")[0]
        trunk = trunk.get_encoder() if model.config.is_encoder_decoder else trunk.get_submodule(tower)
    elif hasattr(model.config.get_text_config(), "use_cache"):
        options["use_cache"] = False
    return trunk(**on_device(model, batch), **options)


def outputs(model: Any, batch: dict[str, Tensor]) -> Tensor:
    """What the student must match: a language model's log-probabilities, or else hidden states [layers, B, T, D]."""
    if predicted_ids(model, batch) is not None:
        return model(**on_device(model, batch), use_cache=False).logits.log_softmax(dim=-1, dtype=torch.float32)
    output = run_trunk(model, batch, output_hidden_states=True)
    hidden = output.hidden_states[1:]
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
