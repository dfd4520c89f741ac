"""Optimiser settings that are particular to splat, in the forms that the stock `Trainer` accepts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

from ..evaluation.health import splat_modules
from .lora import linear_layers


def parameter_groups(
    model: nn.Module, weight_decay: float, address_learning_rate: float | None = None, muon: bool = False
) -> list[dict[str, Any]]:
    """Trainable parameters in groups named by "role": body, address, plain (biases, norms) and, if `muon`, matrix.

    The address reads only the direction of frames and codebooks. Weight decay would shrink them without changing the
    function, and so raise their effective learning rate without limit.
    """
    address = {id(weight) for _, layer in splat_modules(model) for weight in layer.address_parameters()}
    # Heads lie outside the numbered layers, and keep Adam as the embeddings do.
    matrices = {id(module.weight) for module in linear_layers(model).values() if muon}
    groups: dict[str, dict[str, Any]] = {
        "body": {"weight_decay": weight_decay},
        "matrix": {"weight_decay": weight_decay},
        "plain": {"weight_decay": 0.0},
        "address": {"weight_decay": 0.0} | ({} if address_learning_rate is None else {"lr": address_learning_rate}),
    }
    for weight in model.parameters():
        if id(weight) in address:
            role = "address"
        elif len(getattr(weight, "ds_shape", weight.shape)) < 2:  # ZeRO-3 leaves each weight empty
            role = "plain"
        else:
            role = "matrix" if id(weight) in matrices else "body"
        if weight.requires_grad:
            groups[role].setdefault("params", []).append(weight)
    return [group | {"role": role} for role, group in groups.items() if "params" in group]


def splat_optimizer(
    model: nn.Module, args: TrainingArguments, address_learning_rate: float | None = None, muon: bool = False
) -> tuple[type, dict[str, Any]]:
    """The value for `Trainer(optimizer_cls_and_kwargs=...)`: the optimiser that `args` names, with splat's groups."""
    kind, settings = Trainer.get_optimizer_cls_and_kwargs(args, model)
    groups = parameter_groups(model, args.weight_decay, address_learning_rate, muon)
    if address_learning_rate is not None and not any(group["role"] == "address" for group in groups):
        raise ValueError("address_learning_rate does nothing here: this run trains no frames or codebooks.")
    if muon and kind is not torch.optim.AdamW:
        raise ValueError("muon pairs with AdamW. Leave --optim at its default.")
    own_groups = settings.keys() & {"params", "model", "optimizer_dict"}
    if own_groups or not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
        if address_learning_rate is not None:
            raise ValueError(f"The optimiser {args.optim} makes its own groups. Leave address_learning_rate unset.")
        return kind, settings
    return MuonWithAdam if muon else kind, settings | {"params": groups}


class MuonWithAdam(torch.optim.Optimizer):
    """Muon for the groups whose "role" is "matrix" and AdamW for the others, as one optimiser with one state.

    Muon's update is scaled to AdamW's usual size (Liu et al., 2025), so both take the same learning rate.
    """

    def __init__(self, params: list[dict[str, Any]], lr: float, **adam_settings: Any) -> None:
        self.parts: dict[bool, torch.optim.Optimizer] = {}
        if matrices := [group for group in params if group["role"] == "matrix"]:
            self.parts[True] = torch.optim.Muon(matrices, lr=lr, adjust_lr_fn="match_rms_adamw")
        if others := [group for group in params if group["role"] != "matrix"]:
            adam_settings["fused"] = None
            self.parts[False] = torch.optim.AdamW(others, lr=lr, **adam_settings)
        super().__init__(params, {"lr": lr})

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = None if closure is None else closure()
        for is_matrix, part in self.parts.items():
            # Loading a checkpoint replaces both objects, so they are handed over at every step.
            part.state = self.state
            part.param_groups = [group for group in self.param_groups if (group["role"] == "matrix") == is_matrix]
            part.step()
        return loss


class AddressWarmup(TrainerCallback):
    """Multiplies the address group's learning rate by a number that moves from `factor` to 1 over `steps` steps.

    It applies on top of any scheduler, and depends on the step alone, so a resumed run continues it exactly.
    """

    def __init__(self, steps: int, factor: float = 10.0) -> None:
        if steps < 1:
            raise ValueError(f"An address warm-up needs at least one step; got {steps}.")
        self.steps, self.factor = steps, factor
        self._scheduled: list[tuple[dict[str, Any], float]] = []

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, optimizer: Any, **kwargs: Any) -> None:
        self._scheduled = [(group, group["lr"]) for group in optimizer.param_groups if group.get("role") == "address"]
        if not self._scheduled:
            raise ValueError("The address warm-up does nothing here: the optimiser has no group of address parameters.")
        for group, rate in self._scheduled:
            group["lr"] = rate * (1 + (self.factor - 1) * max(0.0, 1 - state.global_step / self.steps))

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        for group, rate in self._scheduled:
            group["lr"] = rate
