"""One decode step of the attached layer, on a state that it changes in place.

The tensors are tiny, so the cost is the number of operations. Hence everything is a 3-D batched matmul, and whatever
depends on the parameters alone is worked out once for each cache. The maths is that of `attention_attached`.

Shapes: B batch, H key/value heads, G query heads for each, D head width, F = 2K code width, M = S + W slots.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...ops.codes import step_code, step_directions
from ...ops.layout import StepPlan
from ...ops.precision import cast, cheap_calls, no_autocast
from ...ops.step import scan_step
from ...ops.triton import use_triton
from ..cache import State
from .layer import LEAST_MASS, WRITE_RANGE, HostCall, compact_rotary, unrotate


class StepWeights(NamedTuple):
    frame: Tensor  # [H·(G + 1), D, D + 1]: the frame, and the strength as a last column
    frame_bias: Tensor  # [H·(G + 1), 1, D + 1]: the centre, and for queries the gate's constant terms
    anchors: Tensor  # [H, D, F]: both orientations, over the temperature
    fading: Tensor  # [H, 1, 1]: the decay factor minus 1
    value_map: Tensor  # [H·G, D, D], with the identity added
    gate_slope: Tensor  # [H·G, 1, 1]


def step_weights(layer: Any, dtype: torch.dtype) -> StepWeights:
    frame = torch.cat([layer.frame, layer.strength], dim=-1).to(dtype)
    frame[:, -1, :, -1] /= WRITE_RANGE
    if layer.window:
        frame[:, :-1, :, -1] *= layer.gate_log_gain.to(dtype).exp().view(len(frame), -1, 1)
    bias = -layer.center.to(dtype) @ frame
    slope = frame.new_zeros(1, 1, 1)
    if layer.window:
        slope = layer.gate_log_slope.to(dtype).exp()
        bias[:, :-1, 0, -1] += (layer.gate_bias + slope * layer.gate_center).view(len(frame), -1)
    return StepWeights(
        frame.flatten(0, 1),
        bias.flatten(0, 1),
        step_directions(layer.anchors, layer.log_temperature.float().exp()).to(dtype),
        layer.log_decay(dtype).expm1().unsqueeze(-1),
        layer.value_map + torch.eye(frame.shape[-2], dtype=dtype, device=frame.device),
        slope,
    )


def step(layer: Any, query: Tensor, key: Tensor, value: Tensor, call: HostCall, state: State) -> tuple[Tensor, State]:
    """Query [B, Hq, 1, D], key and value [B, H, 1, D] to the output [B, Hq, 1, D] and the new state."""
    plan = call.layout.step_plan(state["count"], layer.window, layer.sinks, layer.reach)
    with cheap_calls():
        return _step(layer, query, key, value, call, state, plan), state | {"count": plan.document_length}


def _step(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, call: HostCall, state: State, plan: StepPlan
) -> Tensor:
    layout, cache, memory = call.layout, call.cache, state["memory"]
    assert cache is not None
    batch, heads, _, width = key.shape
    query, key, value = layout.compact(query), layout.compact(key), layout.compact(value)
    query = query.reshape(batch, heads, -1, width)
    if layer.window:
        slot = plan.slot.expand_as(key)
        key = _exchange(state["keys"], slot, key, layout.live)
        value = _exchange(state["values"], slot, value, layout.live)
        near, log_total = _read_window(query, state, plan, call)
    with no_autocast(memory):
        weights = cache.derived or step_weights(layer, memory.dtype)
        if not torch.compiler.is_compiling():
            cache.derived = weights
        both = cast(torch.cat([query, key], dim=2), memory.dtype)
        if call.rotary is not None:
            if layout.unrotation is None:
                identity = torch.eye(width, dtype=both.dtype, device=both.device).expand(batch, 1, -1, -1)
                layout.unrotation = unrotate(identity, compact_rotary(call)).squeeze(1)
            both = torch.bmm(both.view(batch, -1, width), layout.unrotation)
        codes, strength = _address(both.view(batch, -1, width), weights)
        written = torch.add(plan.log_writes, strength[:, :, -1:].tanh(), alpha=WRITE_RANGE).exp_()
        numerator, mass = _write_and_read(memory, codes, written, cast(value, memory.dtype), weights, plan)
        mass = mass + LEAST_MASS
        output = torch.bmm((numerator / mass).transpose(0, 1), weights.value_map).transpose(0, 1).unsqueeze(2)
        if layer.window:
            logit = mass.log_().view(batch, heads, -1, 1).add_(strength[:, :, :-1]).view_as(log_total)
            share = logit.addcmul_(weights.gate_slope, log_total, value=-1).sigmoid_().mul_(plan.writes)
            output = torch.lerp(cast(near, output.dtype), output, share)
    return layout.restore(cast(output, value.dtype))


def _exchange(slots: Tensor, slot: Tensor, new: Tensor, live: Tensor | None) -> Tensor:
    """Put a live token [B, H, 1, D] into its slot, and return the one that was there."""
    old = slots.gather(2, slot)
    slots.scatter_(2, slot, cast(new if live is None else torch.where(live[:, None, :, None], new, old), old.dtype))
    return old


def _read_window(query: Tensor, state: State, plan: StepPlan, call: HostCall) -> tuple[Tensor, Tensor]:
    """Queries [B, H, G, D] on the slots: the output [B, Hq, 1, D] and the logsumexp [B, Hq, 1, 1]."""
    batch, _, _, width = query.shape
    scaling, softcap, dropout = call.softmax
    scores = torch.bmm(query.flatten(0, 1), state["keys"].flatten(0, 1).mT).view(batch, -1, 1, plan.bias.shape[-1])
    if softcap is not None:
        scores, scaling = torch.tanh(scores * (scaling / softcap)), softcap
    scores = torch.add(plan.bias, scores, alpha=scaling)
    weights, values = scores.softmax(dim=-1), state["values"].flatten(0, 1)
    log_total = scores.amax(dim=-1, keepdim=True).sub_(weights.amax(dim=-1, keepdim=True).log_())
    weights = torch.dropout(weights, dropout, train=True) if dropout else weights
    near = torch.bmm(cast(weights, values.dtype).view(len(values), -1, values.shape[1]), values)
    return near.view(batch, -1, 1, width), log_total


def _address(both: Tensor, weights: StepWeights) -> tuple[Tensor, Tensor]:
    """Vectors [B, H·(G + 1), D] to their codes [B, H, G + 1, F] and strengths [B, H, G + 1, 1]."""
    (batch, _, width), (heads, _, features) = both.shape, weights.anchors.shape
    framed, strength = torch.baddbmm(weights.frame_bias, both.transpose(0, 1), weights.frame).split([width, 1], dim=-1)
    codes = step_code(framed.reshape(heads, -1, width), weights.anchors)
    return codes.view(heads, -1, batch, features).movedim(2, 0), strength.view(heads, -1, batch, 1).movedim(2, 0)


def _write_and_read(
    memory: Tensor, codes: Tensor, written: Tensor, value: Tensor, weights: StepWeights, plan: StepPlan
) -> tuple[Tensor, Tensor]:
    """Fade the memory, write the leaving token with strength `written`, and read [B, Hq, D] and the mass [B, Hq, 1]."""
    batch, _, features, columns = memory.shape
    query_codes, key_codes = codes.split([codes.shape[2] - 1, 1], dim=2)
    decay = torch.addcmul(plan.keeps, plan.fades, weights.fading)
    if use_triton(memory):
        query_codes = query_codes.reshape(batch, -1, 1, features)
        numerator, mass, _ = scan_step(
            query_codes, key_codes * written, value, log_decay=decay[..., 0].log(), state=memory
        )
        return numerator.squeeze(2), mass
    memory.mul_(decay).addcmul_(key_codes.mT, pad(value, (0, 1), value=1.0).mul_(written))
    read = torch.bmm(query_codes.flatten(0, 1), memory.flatten(0, 1))
    numerator, mass = read.view(batch, -1, columns).split([columns - 1, 1], dim=-1)
    return numerator, mass
