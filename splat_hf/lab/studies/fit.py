"""Train one arm of a study, so that arms with one seed differ in nothing but the arm."""

import tempfile
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PrinterCallback, Trainer

from ...training.arguments import OneDeviceArguments
from ...training.optimizers import AddressWarmup, splat_optimizer

Batch = dict[str, Tensor]


def seed_by_name(model: Any, seed: int) -> Any:
    """Initialise each module from the seed and its own name, so that the weights that two arms share start equal."""
    for name, module in model.named_modules():
        # An anchored feed-forward holds the dense one a level down.
        torch.manual_seed(zlib.crc32(f"{seed} {name.replace('.dense', '')}".encode()))
        model._init_weights(module)
    return model


class _Batches(torch.utils.data.Dataset):
    """Item i is a whole batch, drawn from the seed and i alone."""

    def __init__(self, draw: Callable[[torch.Generator], Batch], steps: int, seed: int) -> None:
        self.draw, self.steps, self.seed = draw, steps, seed

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, index: int) -> Batch:
        return self.draw(torch.Generator().manual_seed(zlib.crc32(f"{self.seed} batch {index}".encode())))


def fit(
    model: nn.Module,
    draw: Callable[[torch.Generator], Batch],
    steps: int,
    learning_rate: float,
    seed: int,
    address_warmup: bool = False,
) -> None:
    """AdamW on the stock `Trainer`: a tenth of warm-up, then a linear decay. The model ends in eval mode."""
    with tempfile.TemporaryDirectory() as folder:
        args = OneDeviceArguments(
            folder,
            max_steps=steps,
            learning_rate=learning_rate,
            warmup_steps=steps // 10,
            weight_decay=0.1,
            adam_beta2=0.95,
            seed=seed,
            per_device_train_batch_size=1,
            remove_unused_columns=False,
            dataloader_pin_memory=False,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Trainer(
            model,
            args,
            data_collator=lambda batches: batches[0],
            train_dataset=_Batches(draw, steps, seed),
            optimizer_cls_and_kwargs=splat_optimizer(model, args),
            callbacks=[AddressWarmup(max(steps // 4, 1))] if address_warmup else [],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    model.eval()
