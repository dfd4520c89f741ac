"""Transfer: fit each splat layer, alone, to the attention that it replaces.

The teacher reads one batch at a time. When it reaches a layer, that layer takes several optimiser steps on the batch
before the teacher moves on. So only one layer's activations exist at any time, however many tokens are read.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..modeling.attached.layer import AttachedAttention, HostCall, compact_rotary, unrotate
from ..ops.layout import Layout
from .calibration import Calibration
from .teacher import gradient_scale, on_device, splat_sites, standing_in

STEP_TOKENS = 1024
STEPS_PER_BATCH = 8
PASSES = 4  # over each batch: a pass costs a layer less than the teacher's reading of it did
PEAK_RATE = 2e-2
# Relative step sizes. `strength` and `value_map` sum over a whole head, while a gate is a single number.
RATE_SCALES = {"strength": 0.25, "value_map": 0.25, "gate_bias": 4.0, "gate_center": 0.0, "gate_log_gain": 0.0}
USUAL_SPREAD = 1.5  # the standard deviation of a query's features, and of the window's logsumexp
PROJECTIONS = ("o_proj", "c_proj", "out_proj", "out_lin", "dense", "Wo", "output.dense")


def parameter_groups(layers: list[AttachedAttention], rate: float) -> list[dict[str, Any]]:
    scaled: dict[float, list[nn.Parameter]] = {}
    for layer in layers:
        for name, parameter in layer.named_parameters():
            scaled.setdefault(RATE_SCALES.get(name, 1.0), []).append(parameter)
    return [{"params": parameters, "lr": rate * scale} for scale, parameters in scaled.items()]


def transfer(model: Any, calibration: Calibration, tokens: int, *, seed: int, fresh: bool) -> None:
    """Train on about `tokens` tokens. `fresh` layers are first centred on their inputs. Processes share out layers."""
    step_tokens = max(STEP_TOKENS, calibration.length)
    batch_tokens = min(step_tokens * STEPS_PER_BATCH, max(tokens, calibration.length))
    count = max(round(tokens / batch_tokens), 1)
    steps = max(batch_tokens // step_tokens, 1)
    state, sites = PartialState(), splat_sites(model)
    owners = {site: place % state.num_processes for place, site in enumerate(sites.values())}
    progress = tqdm(total=count * len(sites), desc="Transfer", unit="layer", disable=not state.is_main_process)

    def fitter(site: Any) -> nn.Module | None:
        if owners[site] != state.process_index:
            return None
        tick = lambda: progress.update(state.num_processes)  # noqa: E731
        return LayerFit(site.splat, _output_projection(model, site), count, steps, fresh, tick)

    with progress, standing_in(model, fitter), torch.no_grad():
        for batch in itertools.islice(calibration.batches(batch_tokens, seed), count):
            uncached = {"use_cache": False} if hasattr(model.config, "use_cache") else {}
            model.base_model(**on_device(model, batch), **uncached)
    for site, owner in owners.items():
        broadcast([parameter.data for parameter in site.splat.parameters()], from_process=owner)


class LayerFit(nn.Module):
    """Stands in for a splat layer: trains it on what the teacher's attention makes of each batch, and returns that."""

    def __init__(
        self,
        layer: AttachedAttention,
        project: nn.Module,
        batches: int,
        steps: int,
        fresh: bool,
        tick: Callable[[], Any],
    ) -> None:
        super().__init__()
        self.layer, self.project, self.steps, self.fresh, self.tick = layer, project, steps, fresh, tick
        groups = parameter_groups([layer], PEAK_RATE)
        self.optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), fused=True)
        total = batches * steps * PASSES
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: one_cycle(step, total))

    def forward(self, query: Tensor, key: Tensor, value: Tensor, call: HostCall) -> Tensor:
        assert call.teacher is not None
        target = call.teacher()[0].transpose(1, 2)
        rows = torch.arange(len(query), device=query.device).tensor_split(self.steps)
        pieces: list[Any] = [(query[r], key[r], value[r], _rows_of(call, r), target[r]) for r in rows if len(r)]
        if self.fresh:
            _center(self.layer, *pieces[0][:4])
            self.fresh = False
        bias = self.project(target.new_zeros(1, 1, target.shape[1] * target.shape[3]))
        for *inputs, wanted in itertools.islice(itertools.cycle(pieces), self.steps * PASSES):
            with torch.enable_grad():
                error = self.layer(*inputs) - wanted
                if inputs[3].layout.live is not None:
                    error = error * inputs[3].layout.live[:, None, :, None]
                loss = (self.project(error.transpose(1, 2).flatten(2)) - bias).float().square().mean()
                # Layers differ in scale by orders of magnitude, and the log makes their gradients alike.
                ((loss + 1e-20).log() * gradient_scale(target.dtype)).backward()
            self.optimizer.step()
            self.schedule.step()
            self.optimizer.zero_grad()
        self.tick()
        return target


def one_cycle(step: int, total: int) -> float:
    """Up for the first 15% of the steps, then down in a straight line."""
    rise = max(0.15 * total, 1)
    return max(min((step + 1) / rise, (total - step) / max(total - rise, 1), 1.0), 0.0)


def _rows_of(call: HostCall, rows: Tensor) -> HostCall:
    layout = call.layout
    live, starts = (None if x is None else x[rows] for x in (layout.live, layout.starts))
    rotary = call.rotary and tuple(x if len(x) == 1 else x[rows] for x in call.rotary)
    return HostCall(Layout(len(rows), layout.length, layout.device, live, starts), call.softmax, rotary)  # type: ignore[arg-type]


def _center(layer: Any, query: Tensor, key: Tensor, value: Tensor, call: HostCall) -> None:
    """Queries and keys lie in narrow cones, in which every cosine would look the same. Measure from their means."""
    layout, rotary = call.layout, compact_rotary(call)
    weight = layout.compact_flags(layout.live, True)[:, None, :, None].float()
    weight[:, :, : min(layer.sinks, layout.length - 1)] = 0
    keys = layout.compact(key)
    if hasattr(layer, "log_rate"):  # a decoder addresses a key as the query that pushes it out of the window sees it
        keys, weight = keys.roll(layer.window, dims=2), weight.roll(layer.window, dims=2)
        weight[:, :, : layer.window] = 0

    def mean(x: Tensor) -> Tensor:
        return (x * weight).sum(dim=(0, 2), keepdim=True)[0] / weight.sum().clamp_min(1)

    def log_excess(x: Tensor) -> Tensor:
        """By how much each head's spread exceeds the usual one, for which the gate's first values are meant."""
        return (mean((x - mean(x)).square()).mean(dim=-1, keepdim=True).sqrt() / USUAL_SPREAD).clamp_min(1).log()

    queries = unrotate(layout.compact(query), rotary)
    layer.center[:, :-1] = mean(queries).unflatten(0, (key.shape[1], -1))
    layer.center[:, -1] = mean(unrotate(keys, rotary))
    if layer.window:
        log_total = layer.read(query, key, value, call).log_total
        layer.gate_center.copy_(mean(log_total))
        layer.gate_log_slope.copy_(-log_excess(log_total))
        layer.gate_log_gain.copy_(-log_excess(queries))


def _output_projection(model: nn.Module, site: nn.Module) -> nn.Module:
    """The linear map after the heads. An error counts as much as it survives that map."""
    path = next(name for name, module in model.named_modules() if module is site)
    nearby = dict(model.get_submodule(path.rpartition(".")[0]).named_modules()) | dict(site.named_modules())
    return next((nearby[name] for name in PROJECTIONS if name in nearby), nn.Identity())
