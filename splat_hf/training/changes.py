"""A run that changes no weight is an error: before it starts where that can be known, and else at its end."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, Trainer, TrainerCallback

from ..configuration.attached import AttachedOptions
from ..modeling.attached.budget import Budget


def check_rows_evict(config: PreTrainedConfig, rows: Iterable[Mapping[str, Any]]) -> None:
    """A converted decoder's splat layers learn only from the tokens that they evict."""
    if getattr(config, "backbone_config", None) is None or not config.window:
        return
    longest = 0
    for row in rows:
        longest = max(longest, int(max(row["position_ids"])) + 1)
        if _evicts(config.attached_options(), longest, config.scale_budget):
            return
    cure = "Give longer documents or a greater --max_length" if config.scale_budget else "Leave --scale_budget on"
    raise ValueError(
        f"--tune splat can change no weight: the longest document in a row has {longest} tokens, and the model reads "
        f"them all exactly. {cure}, or use --tune lora."
    )


def _evicts(options: AttachedOptions, tokens: int, is_scaled: bool) -> bool:
    budget = Budget(options.window, options.sinks, (options.slots,), options.block(), options.exact())
    if is_scaled:
        budget = budget.for_training(tokens, options.slots)
    return tokens > max(budget.first_eviction, budget.sinks + budget.window)


def checksum(weights: Iterable[Tensor]) -> int:
    """Of the weights' bits, or of this rank's shards of them. It copies none of them off its device."""
    total = 0
    for weight in weights:
        shard = getattr(weight, "ds_tensor", weight)  # DeepSpeed's
        shard = getattr(shard, "to_local", shard.detach)()  # FSDP's
        if shard.numel() and not shard.is_meta:
            bits = shard.detach().flatten().view(torch.uint8 if shard.itemsize == 1 else torch.int16)
            total = hash((total, int(bits.sum())))
    return total


class RequireChange(TrainerCallback):
    """Ends a run with an error if it took steps from its start, and every trained weight is as it was."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.before: int | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.before = None if state.global_step else self._checksum()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        changed = torch.tensor(float(self._checksum() != self.before), device=args.device)
        if not self.trainer.accelerator.reduce(changed, "sum").item():
            raise ValueError(
                f"No weight changed in {state.global_step} steps, so no model was saved. Check the learning rate and "
                "its warm-up. Under --tune splat, rows must be longer than what the model reads exactly."
            )

    def _checksum(self) -> int:
        return checksum(weight for weight in self.trainer.model.parameters() if weight.requires_grad)
