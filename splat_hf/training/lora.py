"""The linear layers that training adapts, and LoRA on them."""

from collections.abc import Sequence
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from torch import nn
from transformers.pytorch_utils import Conv1D

HALF_PRECISION = (torch.float16, torch.bfloat16)


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The linear maps inside the numbered layers: not a head, a router of experts, or part of an attached layer."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and any(part.isdigit() for part in name.split("."))
        and not (name.endswith((".mlp.gate", "moe.gate", ".router")) or ".splat." in name)
    }


def lora_config(model: nn.Module, targets: Sequence[str] | None = None, **settings: Any) -> Any:
    """A `LoraConfig` for the modules that `targets` name, or else for all the linear layers."""
    from peft import LoraConfig

    linear = linear_layers(model)
    for target in targets or ():  # peft objects only if none of them matches
        if not any(f".{name}".endswith(f".{target}") for name, _ in model.named_modules()):
            names = sorted({name.rpartition(".")[2] for name in linear})
            raise ValueError(f"lora_targets: the model has no module {target!r}. Its linear layers are {names}.")
    transposed = any(isinstance(module, Conv1D) for module in linear.values())
    return LoraConfig(target_modules=list(targets or linear), fan_in_fan_out=transposed, **settings)


def merged(adapted: nn.Module) -> nn.Module:
    """The model with its LoRA merged in, in fp32: half precision would round most of the update away.

    A model in half precision ends on the CPU, since its devices may have no room for twice its size. It is moved and
    widened a weight at a time, and merged a layer at a time.
    """
    if any(weight.dtype in HALF_PRECISION for weight in adapted.parameters()):
        _forget_device_map(adapted)
        adapted.to("cpu", torch.float32)
    return adapted.merge_and_unload()  # type: ignore[operator]


def _forget_device_map(model: nn.Module) -> None:
    """Its hooks would go on sending each layer's inputs to the device that the layer has left."""
    for module in model.modules():
        if "_hf_hook" in vars(module):  # peft's wrappers only forward the attribute
            remove_hook_from_module(module)
        vars(module).pop("hf_device_map", None)
