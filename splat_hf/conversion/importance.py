"""Importance: how much the teacher's output rests on each attention beyond the window.

Labels are drawn from the teacher's own distribution. With g their loss's gradient at an attention output o, the
importance of query t and key j is (Σ over the group's heads of a_tj · g_t·(v_j − o_t))²: the Fisher information of
that score. Only its sums by key and by query are kept.

That alone misses a lookup of which the teacher is sure: there the gradient vanishes, though losing the key would cost
the most. So the loss also holds each true token's margin over the others, weighted by its probability.

Shapes: B rows, H key/value heads, G query heads for each, T tokens, D head width.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor
from tqdm.auto import tqdm

from ..modeling.attached.layer import HostCall
from ..ops.attend import UNSEEN, by_distance, scores_of
from ..ops.precision import span_length
from ..ops.rotary import turn
from .inputs import Batch
from .teacher import bounded_activations, gradient_scale, in_mode, on_device, predicted_ids, run_trunk, splat_sites

BLOCK = 128
MARGIN_WEIGHT = 1.0  # a sure token then counts a few times as much as one at even odds


def measure_importance(model: Any, batches: list[Batch], seed: int) -> dict[int, list[Tensor]]:
    """For each splat layer and batch, the sums by key and by query [B, 2, H, T]. Processes share out the batches."""
    state, found = PartialState(), []
    sums: dict[int, Tensor] = {}

    def watcher(module: Any) -> Callable[..., Tensor]:
        def record(grad: Tensor, *inputs: Any) -> None:
            sums[module.splat_site.layer] = pair_sums(module.splat, module.splat_site.stack.causal, grad, *inputs).cpu()

        def attention(query: Tensor, key: Tensor, value: Tensor, call: HostCall) -> Tensor:
            assert call.teacher is not None
            output, seen = call.teacher().requires_grad_(), call._replace(teacher=None)
            inputs = [x.detach() for x in (output, query, key, value)]
            output.register_hook(lambda grad: record(grad, *inputs, seen))
            return output

        return attention

    own: Iterable[int] = range(state.process_index, len(batches), state.num_processes)
    for index in tqdm(own, desc="Importance", unit="batch", disable=not state.is_main_process):
        batch, generator = on_device(model, batches[index]), torch.Generator().manual_seed(seed + index)
        tokens = batch["input_ids"].numel() if "input_ids" in batch else 2**16
        with in_mode(model, watcher), bounded_activations(model, tokens), torch.enable_grad():
            output, slope = _drawn_loss(model, batch, generator)
            output.backward(slope.mul_(gradient_scale(model.dtype) ** 0.5))
        found.append((index, dict(sums)))
    everyone = dict(gather_object(found))
    return {layer: [everyone[index][layer] for index in range(len(batches))] for layer in splat_sites(model)}


def _drawn_loss(model: Any, batch: Batch, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """An output, and the loss's gradient there. With no language-model head, the last states get Gaussian noise."""
    if (ids := predicted_ids(model, batch)) is None:
        states = run_trunk(model, batch).last_hidden_state.float()
        noise = torch.randn(states.shape, generator=generator).to(states)
        return states, noise / states.detach().square().mean().sqrt()
    logits = model(**batch, use_cache=False).logits.flatten(0, 1).float()
    labels = ids.roll(-1, dims=1).view(-1, 1).to(logits.device)
    draws, slopes = torch.rand(2, len(logits), 1, generator=generator).to(logits), torch.empty_like(logits)
    rows = span_length(logits, logits.shape[1], 1)
    for part, true, chance, coin, out in zip(
        *(x.split(rows) for x in (logits.detach(), labels, *draws, slopes)), strict=True
    ):
        slope = torch.softmax(part, dim=-1, out=out)
        drawn = torch.searchsorted(slope.cumsum(dim=-1), chance).clamp_max(logits.shape[1] - 1)
        sure = slope.gather(1, true)
        others = slope.scatter_(1, true, 0).sum(dim=-1, keepdim=True).clamp_min(1e-30)
        # Random signs keep the two losses, and those of different tokens, from adding up before they are squared.
        weight = MARGIN_WEIGHT * sure * (coin - 0.5).sign()
        slope.mul_(1 + weight / others).scatter_(1, true, sure - weight).scatter_add_(1, drawn, -torch.ones_like(sure))
    return logits, slopes


def pair_sums(
    layer: Any, causal: bool, grad: Tensor, output: Tensor, query: Tensor, key: Tensor, value: Tensor, call: HostCall
) -> Tensor:
    if call.angles is not None:
        query, key = (turn(x, *(angle.unsqueeze(1) for angle in call.angles)) for x in (query, key))  # type: ignore[call-arg]
    (batch, heads, length, _), live = key.shape, call.layout.live
    query, grad, output = (x.float().unflatten(1, (heads, -1)) for x in (query, grad, output))
    if live is not None:
        grad = grad * live[:, None, None, :, None]
    along, token = (grad * output).sum(dim=-1, keepdim=True), torch.arange(length, device=key.device)
    sums, reach = query.new_zeros(batch, 2, heads, length), layer.reach if causal else None
    for start in range(0, length, BLOCK):
        now, end = slice(start, start + BLOCK), min(start + BLOCK, length) if causal else length
        distance = token[now, None] - token[:end]
        hidden = (distance < 0) | (distance >= (reach or length)) if causal else distance > length
        hidden = hidden if live is None else hidden | ~live[:, None, None, None, :end]
        rows = partial(torch.unflatten, dim=2, sizes=(-1, len(distance)))
        scores = rows(scores_of(query[:, :, :, now].flatten(2, 3), key[:, :, :end], call.softmax))
        change = rows(grad[:, :, :, now].flatten(2, 3) @ value[:, :, :end].float().mT).sub_(along[:, :, :, now])
        if call.bias is not None:
            scores += by_distance(call.bias.detach(), -distance).unflatten(0, (heads, -1))
        clear = start if causal and live is None and reach is None else 0  # no earlier key is hidden
        scores[..., clear:] += hidden[..., clear:] * UNSEEN
        weights = scores.softmax(dim=-1)
        if call.extra is not None:
            weights *= (
                scores.logsumexp(-1, True) - call.extra[1].detach()[:, :, now].unflatten(1, (heads, -1))
            ).sigmoid()
        pairs = weights.mul_(change).sum(dim=2)
        pairs = pairs.abs_().clamp_min_(1e-15).square_()  # smaller squares are denormal, and slow
        pairs.mul_((distance.abs() >= layer.window) & (token[:end] >= layer.sinks) & ((distance >= 0) | (not causal)))
        sums[:, 0, :, :end] += pairs.sum(dim=2)
        sums[:, 1, :, now] = pairs.sum(dim=3)
    return sums


def head_importance(sums: list[Tensor]) -> Tensor:
    """[H], over all batches."""
    return torch.stack([x[:, 0].sum(dim=(0, 2)) for x in sums]).sum(dim=0)
