"""Selection: find the layers whose return to softmax helps the model most.

Trying each layer in turn would take a forward pass for each. Instead every candidate outputs
`splat + blend · (softmax − splat)`, and one backward pass gives the loss's slope in every blend at once. The weakest
candidates are then dropped and the rest measured again, since layers can stand in for each other.
"""

from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..modeling.attached.layer import HostCall
from .calibration import Calibration
from .teacher import as_teacher, bounded_activations, gradient_scale, mismatch, outputs, splat_sites, standing_in

ROUNDS = 3


class Blend(nn.Module):
    def __init__(self, layer: nn.Module, blend: Tensor) -> None:
        super().__init__()
        self.layer, self.blend = layer, blend

    def forward(self, query: Tensor, key: Tensor, value: Tensor, call: HostCall) -> Tensor:
        assert call.teacher is not None
        splat = self.layer(query, key, value, call)
        return splat + self.blend.to(splat) * (call.teacher()[0].transpose(1, 2) - splat)


def select_layers(model: Any, calibration: Calibration, count: int, batches_per_round: int, seed: int) -> list[int]:
    """The `count` splat layers that should keep softmax attention."""
    state, candidates = PartialState(), list(splat_sites(model))
    sizes = [round(len(candidates) * (count / len(candidates)) ** ((i + 1) / ROUNDS)) for i in range(ROUNDS)]
    batches = calibration.batches(calibration.length if model.can_generate() else 4 * calibration.length, seed)
    benefit = torch.zeros(model.config.num_hidden_layers)
    progress = tqdm(total=ROUNDS * batches_per_round, desc="Selection", unit="batch", disable=not state.is_main_process)
    with progress, bounded_activations(model, calibration.length):
        for size in sizes:
            benefit /= 2
            for _ in range(batches_per_round):
                benefit += _benefit(model, next(batches), candidates, count / len(candidates))
                progress.update()
            agreed = broadcast(benefit.to(state.device)).tolist()
            candidates = sorted(candidates, key=lambda index: -agreed[index])[:size]
    return sorted(candidates)


def _benefit(model: Any, batch: dict[str, Tensor], candidates: list[int], level: float) -> Tensor:
    """How fast the log of the mismatch falls as each candidate's blend rises from `level`."""
    with as_teacher(model):
        target = outputs(model, batch)
    blends = torch.full((model.config.num_hidden_layers,), level, requires_grad=True)

    def blended(site: Any) -> nn.Module:
        return Blend(site.splat, blends[site.splat_index]) if site.splat_index in candidates else site.splat

    with standing_in(model, blended), torch.enable_grad():
        loss = (mismatch(outputs(model, batch), target, batch) + 1e-12).log()
        (loss * gradient_scale(model.dtype)).backward()
    assert blends.grad is not None
    return -blends.grad
