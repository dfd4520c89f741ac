"""Distillation: train the whole model, on `Trainer`, to give what its teacher gives."""

import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from peft import LoraModel
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.data import IterableDataset
from transformers import Trainer

from ..configuration.stacks import is_decoder, stacks_of
from ..data.tokens import interleave
from ..modeling.hosts.scaling import SCALED
from ..training.arguments import OneDeviceArguments
from ..training.checkpoints import latest_checkpoint
from ..training.lora import linear_layers, lora_config, merged
from .extension import in_chunks
from .inputs import Batch, Calibration
from .logits import divergence, head_inputs
from .teacher import as_teacher, bounded_activations, gradient_scale, mismatch, outputs, predicted_ids, splat_sites
from .transfer import STEP_TOKENS, one_cycle, parameter_groups

SPLAT_RATE = 2e-3
HOST_RATES = {"lora": 5e-4, "full": 1e-4}
MENDING_STEPS = 100  # Adam's first steps move every weight by the whole rate, and a shorter run cannot mend that
LORA_RANK = 16
CHECKPOINTS = 10


class Distiller(nn.Module):
    """A model whose forward pass returns its distance from its own teacher. It saves only what it trains."""

    _keys_to_ignore_on_save = None

    def __init__(self, model: Any, train: str, limit: int | None = None) -> None:
        """The teacher reads a row of more than `limit` tokens in chunks."""
        super().__init__()
        self.model, self.limit = model, limit
        self.splat_layers = [site.splat for site in splat_sites(model).values()]
        self.adapters: list[Any] = []  # a list, since a module here would register the model's weights again
        self.originals: dict[str, Tensor] = {}
        model.requires_grad_(False)
        path = stacks_of(model.config.backbone_config)[-1].path  # no other stack or tower is distilled
        linear = {name: layer for name, layer in linear_layers(model).items() if f"{path}." in name}
        if train == "lora":
            settings = lora_config(model, list(linear), r=LORA_RANK, lora_alpha=LORA_RANK)
            self.adapters.append(LoraModel(model, settings, "default"))
        elif train == "full":
            for layer in linear.values():
                layer.requires_grad_(True)
            self.originals = {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}
        self.host_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        for parameter in self.host_parameters:
            parameter.data = parameter.data.float()  # half precision would round small steps away
        for layer in self.splat_layers:
            layer.requires_grad_(True)
        self.trained = {name for name, parameter in self.named_parameters() if parameter.requires_grad}

    def forward(self, teaching: bool = False, **batch: Tensor) -> Any:
        weight = next(weight for name, weight in self.model.named_parameters() if f"model.{name}" not in self.trained)
        half = weight.dtype in (torch.float16, torch.bfloat16) and bool(self.originals)
        with torch.autocast(weight.device.type, weight.dtype) if half else nullcontext():
            writes = predicted_ids(self.model, batch) is not None
            read = partial(head_inputs if writes else outputs, self.model)
            if teaching:
                return in_chunks(read, batch, self.limit)
            target = self._teach(batch)
            scale = gradient_scale(weight.dtype)
            # On a row that fits its budget a decoder is its teacher, and would have nothing to learn.
            scaled: dict[str, Any] = {SCALED: True} if is_decoder(self.model.config.backbone_config) else {}
            student = read(batch | scaled)
            loss = (
                divergence(self.model, student, target, scale) if writes else mismatch(student, target, batch) * scale
            )
        return {"loss": loss.to(next(iter(batch.values())).device)}  # Trainer wants it where it put the batch

    def _teach(self, batch: Batch) -> Tensor:
        """The teacher's hidden states or, of a language model, what its head reads."""
        for adapter in self.adapters:
            adapter.disable_adapter_layers()
        with as_teacher(self.model):
            originals = {f"model.{name}": weight for name, weight in self.originals.items()}
            target = functional_call(self, originals, kwargs={"teaching": True, **batch})
        for adapter in self.adapters:
            adapter.enable_adapter_layers()
        return target

    def train(self, mode: bool = True) -> "Distiller":
        """Dropout stays off: it would only be noise between teacher and student."""
        self.training = mode
        return self

    def to(self, *args: Any, **kwargs: Any) -> "Distiller":  # type: ignore[override]
        """The model is placed already, perhaps on several devices."""
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:  # type: ignore[override]
        return {name: parameter.detach() for name, parameter in self.named_parameters() if name in self.trained}

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if state_dict.keys() != self.trained:
            raise ValueError("The saved progress trains other parameters than this conversion does.")
        result = super().load_state_dict(state_dict, strict=False)
        result.missing_keys.clear()
        return result


class _Stream(IterableDataset):
    def __init__(self, calibration: Calibration, tokens: int, seed: int) -> None:
        self.calibration, self.tokens, self.seed = calibration, tokens, seed

    def __iter__(self) -> Iterator[Batch]:
        batches, long = self.calibration.batches(self.tokens, self.seed), self.calibration.long_batches
        return batches if long is None else interleave([long(self.seed), batches])

    def mean_tokens(self) -> int:
        if self.calibration.long_batches is None:
            return self.tokens
        return sum(batch["input_ids"].numel() for batch in itertools.islice(self, 6)) // 6


def distil(model: Any, calibration: Calibration, tokens: int, train: str, folder: Path, seed: int) -> None:
    """Train `model` in place on about `tokens` tokens, for at least a step, from any checkpoint in `folder`."""
    state = PartialState()
    writes = model.can_generate() and is_decoder(model.config.backbone_config)
    stream = _Stream(calibration, calibration.length if writes else max(STEP_TOKENS, calibration.length), seed)
    step_tokens = stream.mean_tokens()
    steps = max(tokens // (step_tokens * state.num_processes), 1)
    torch.manual_seed(seed)  # a LoRA starts from random numbers
    distiller = Distiller(model, train, calibration.limit)
    groups = parameter_groups(distiller.splat_layers, SPLAT_RATE)
    if distiller.host_parameters:
        groups.append({"params": distiller.host_parameters, "lr": HOST_RATES[train] * min(steps / MENDING_STEPS, 1)})
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95))
    arguments = OneDeviceArguments(
        output_dir=str(folder),
        max_steps=steps,
        per_device_train_batch_size=1,  # each item is a whole batch
        save_steps=min(max(steps // CHECKPOINTS, 1), 500),
        save_total_limit=2,
        logging_steps=max(steps // CHECKPOINTS, 1),
        report_to="none",
        max_grad_norm=gradient_scale(model.dtype),
        seed=seed,
        use_cpu=state.device.type == "cpu",
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        ddp_find_unused_parameters=False,
        ddp_broadcast_buffers=False,
        accelerator_config={"dispatch_batches": False},
    )
    trainer = Trainer(
        distiller,
        arguments,
        data_collator=lambda items: items[0],
        train_dataset=stream,
        optimizers=(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: one_cycle(step, steps))),
    )
    trainer.model_accepts_loss_kwargs = False
    with bounded_activations(model, step_tokens * (3 if calibration.limit else 1)):
        trainer.train(resume_from_checkpoint=latest_checkpoint(folder))
    for adapter in distiller.adapters:
        merged(adapter)
