"""Transfer: fit each splat layer, alone, to the attention that it replaces.

The teacher reads one batch at a time. When it reaches a layer, that layer takes several optimiser steps on the batch
before the teacher moves on. So only one layer's activations exist at any time, however many tokens are read.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..modeling.attached.decoder import CausalAttachedAttention
from ..modeling.attached.diagnosis import plain_vectors, rehearsal
from ..modeling.attached.layer import AttachedAttention, HostCall, Reads
from ..modeling.attached.pure import PureSplatAttention
from ..ops.layout import Layout
from .inputs import Batch
from .scoring import ScorerFit
from .teacher import gradient_scale, in_mode, run_trunk, splat_sites

STEP_TOKENS = 1024
PASSES = 4  # over each batch: a pass costs a layer less than the teacher's reading of it did
LEAST_STEPS, MOST_PASSES = 48, 12  # little data is read more often
# A head learns nothing while it evicts nothing, so rows take turns at these parts of the slots.
BUDGETS = (1 / 10, 1 / 10, 1 / 3, 1)
PEAK_RATE = 2e-2
# Relative step sizes. `strength` and `value_map` sum over a whole head, while a gate is a single number.
RATE_SCALES = {"strength": 0.25, "value_map": 0.25, "gate_bias": 4.0, "gate_center": 0.0, "gate_log_gain": 0.0}
PROJECTIONS = ("o_proj", "out_proj", "o", "c_proj", "dense", "out_lin", "Wo", "output.dense")
USUAL_SPREAD = 1.5  # the standard deviation of a query's features, and of the window's logsumexp


def parameter_groups(layers: list[AttachedAttention], rate: float) -> list[dict[str, Any]]:
    scaled: dict[float, list[nn.Parameter]] = {}
    for layer in layers:
        for name, parameter in layer.named_parameters():
            scaled.setdefault(RATE_SCALES.get(name, 1.0), []).append(parameter)
    return [{"params": parameters, "lr": rate * scale} for scale, parameters in scaled.items()]


def transfer(model: Any, batches: list[Batch], length: int, importance: dict[int, list[Tensor]]) -> None:
    """Train on batches of rows up to `length` long. A layer with a scorer needs each batch's `importance`."""
    state, sites = PartialState(), splat_sites(model)
    owners = {site: place % state.num_processes for place, site in enumerate(sites.values())}
    progress = tqdm(total=len(batches) * len(sites), desc="Transfer", unit="layer", disable=not state.is_main_process)
    rows = max(STEP_TOKENS // length, 1)
    steps = [max(_size(batch, length) // (rows * length), 1) for batch in batches]

    def fitter(site: Any) -> Any:
        if owners[site] != state.process_index:  # processes share out the layers
            return "teacher"
        tick = lambda: progress.update(state.num_processes)  # noqa: E731
        return LayerFit(site.splat, _output_projection(model, site), steps, importance.get(site.splat_site.layer), tick)

    with progress, in_mode(model, fitter), torch.no_grad():
        for batch in batches:
            run_trunk(model, batch)
    for site, owner in owners.items():
        broadcast([tensor.data for tensor in (*site.splat.parameters(), *site.splat.buffers())], from_process=owner)


def _size(batch: Batch, length: int) -> int:
    ids = batch.get("decoder_input_ids", batch.get("input_ids"))
    return len(next(iter(batch.values()))) * length if ids is None else ids.numel()


class LayerFit:
    """Stands in for a splat layer: trains it on what the teacher's attention makes of each batch, and returns that."""

    def __init__(
        self, layer: Any, project: nn.Module, steps: list[int], importance: list[Tensor] | None, tick: Callable[[], Any]
    ) -> None:
        self.layer, self.project, self.steps, self.importance, self.tick = layer, project, steps, importance, tick
        self.batch = 0
        self.passes = min(max(PASSES, LEAST_STEPS // sum(steps)), MOST_PASSES)
        self.fit_scorer = ScorerFit(layer, len(steps)) if getattr(layer, "scorer", None) else None
        self.optimizer = torch.optim.Adam(parameter_groups([layer], PEAK_RATE), betas=(0.9, 0.95), fused=True)
        total = sum(steps) * self.passes
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: one_cycle(step, total))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, call: HostCall) -> Tensor:
        assert call.teacher is not None
        target, steps = call.teacher(), self.steps[self.batch]
        plain_query, plain_key = plain_vectors(query, key, call)
        if self.fit_scorer is not None and self.importance is not None:
            self.fit_scorer(plain_key, value, self.importance[self.batch])
        groups = [rows for rows in torch.arange(len(query), device=query.device).tensor_split(steps) if len(rows)]
        calls = [_rows_of(call, rows) for rows in groups]
        pieces = [
            (
                self._reader(index, query[rows], key[rows], value[rows], part),
                part.layout,
                part.layout.compact(target[rows]),
            )
            for index, (rows, part) in enumerate(zip(groups, calls, strict=True))
        ]
        if not self.batch:
            _center(self.layer, plain_query[groups[0]], plain_key[groups[0]], pieces[0][0], calls[0])
        self._train(pieces, steps, target)
        self.batch += 1
        self.tick()
        return target

    def _train(self, pieces: list[tuple[Callable[[], Reads], Layout, Tensor]], steps: int, target: Tensor) -> None:
        """Each piece is what reads some rows, their layout, and the teacher's output for them."""
        bias = self.project(target.new_zeros(1, 1, target.shape[1] * target.shape[3]))
        for read, layout, wanted in itertools.islice(itertools.cycle(pieces), steps * self.passes):
            with torch.enable_grad():
                error = self.layer.mix(read(), target.dtype) - wanted
                if layout.live is not None:
                    error = error * layout.compact_live[:, None, :, None]
                loss = (self.project(error.transpose(1, 2).flatten(2)) - bias).float().square().mean()
                # Layers differ in scale by orders of magnitude, and the log makes their gradients alike.
                ((loss + 1e-20).log() * gradient_scale(target.dtype)).backward()
            self.optimizer.step()
            self.schedule.step()
            self.optimizer.zero_grad()

    def _reader(self, index: int, query: Tensor, key: Tensor, value: Tensor, call: HostCall) -> Callable[[], Reads]:
        """The exact read does not depend on what is trained, so it is made once for all passes."""
        layer, known = self.layer, None

        def read_both_sides() -> Reads:
            nonlocal known
            known = layer.read(query, key, value, call, known)
            return known

        if isinstance(layer, CausalAttachedAttention):
            budget = layer.budget.scaled(BUDGETS[index % len(BUDGETS)], key.shape[2])
            budget = dataclasses.replace(budget, length=None)  # a row is one `compact`, so its positions never shift
            return rehearsal(layer, query, key, value, call, budget)
        if isinstance(layer, PureSplatAttention):
            return lambda: layer.reads(query, key, value, call)[0]
        return read_both_sides


def one_cycle(step: int, total: int) -> float:
    """Up for the first 15% of the steps, then down in a straight line."""
    rise = max(0.15 * total, 1)
    return max(min((step + 1) / rise, (total - step) / max(total - rise, 1), 1.0), 0.0)


def _rows_of(call: HostCall, rows: Tensor) -> HostCall:
    angles = call.angles and tuple(x if len(x) == 1 else x[rows] for x in call.angles)
    extra = call.extra and tuple(x[rows] for x in call.extra)
    return call._replace(layout=call.layout.part(rows), angles=angles, extra=extra)  # type: ignore[arg-type]


def _center(layer: Any, query: Tensor, key: Tensor, read: Callable[[], Reads], call: HostCall) -> None:
    """Queries and keys lie in narrow cones, in which every cosine would look the same. Measure from their means."""
    layout = call.layout
    weight = layout.compact(torch.ones_like(key[:, :1, :, :1], dtype=torch.float32))
    weight[:, :, : min(layer.sinks, layout.length - 1)] = 0

    def mean(x: Tensor) -> Tensor:
        return (x * weight).sum(dim=(0, 2), keepdim=True)[0] / weight.sum().clamp_min(1)

    def log_excess(x: Tensor) -> Tensor:
        """By how much each head's spread exceeds the usual one, for which the gate's first values are meant."""
        return (mean((x - mean(x)).square()).mean(dim=-1, keepdim=True).sqrt() / USUAL_SPREAD).clamp_min(1).log()

    queries = layout.compact(query)
    layer.center[:, :-1] = mean(queries).unflatten(0, (key.shape[1], -1))
    layer.center[:, -1] = mean(layout.compact(key))
    if (log_total := read().log_total) is not None:
        log_total = torch.where(weight > 0, log_total, 0)
        layer.gate_center.copy_(mean(log_total).clamp(-65_000, 65_000))  # it must survive a cast to fp16
        layer.gate_log_slope.copy_(-log_excess(log_total))
        layer.gate_log_gain.copy_(-log_excess(queries))


def _output_projection(model: Any, module: Any) -> nn.Module:
    """The linear map after the heads. An error counts as much as it survives that map."""
    holders = module, model.get_submodule(module.splat_site.name.rpartition(".")[0])
    parts = (dict(holder.named_modules()) for holder in holders)
    return next((found[name] for found in parts for name in PROJECTIONS if name in found), nn.Identity())
