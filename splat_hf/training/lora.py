"""The linear layers that training adapts, and LoRA on them."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D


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


def merged(adapted: Any) -> Any:
    """The model with its LoRA merged in, in fp32: half precision would round most of the update away."""
    return adapted.float().merge_and_unload()
