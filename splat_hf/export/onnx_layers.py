"""Trace a converted model's splat layer once, and not once for each of its layers.

Tracing one takes most of a minute. So the host is traced with a single node in the place of each, and the layer is
traced apart, as a function whose arguments include its weights and the sizes of its heads.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from ..modeling.attached.append import Target
from ..modeling.attached.decoder import Step
from ..modeling.attached.layer import HostCall
from ..modeling.attached.state import ENTRIES, Segments
from ..modeling.attached.tokens import Tokens
from ..modeling.cache import tensors_of
from ..modeling.hosts.families import position_limit
from ..modeling.hosts.sites import attention_modules
from ..ops.layout import Layout
from .onnx_modules import Axes, Tensors

DOMAIN = "splat"


@dataclass
class _Argument:
    """A tensor, whose sizes are numbers, or names where they are open."""

    dtype: torch.dtype
    sizes: list[Any]

    @classmethod
    def like(cls, x: Tensor) -> "_Argument":
        return cls(x.dtype, [n if isinstance(n, int) else "length" if i else "batch" for i, n in enumerate(x.shape)])


def _arguments(layer: Any, vectors: tuple[Tensor, ...], call: HostCall) -> dict[str, Any]:
    """What a layer reads. A number that may differ between layers is a tensor here, or the size of one."""
    state = None if call.cache is None else call.cache.state
    softmax = call.softmax._replace(scaling=vectors[0].new_full((), call.softmax.scaling))  # type: ignore[arg-type]
    arguments: dict[str, Any] = {
        "vectors": vectors,
        "live": call.layout.live,
        "call": call._replace(layout=None, softmax=softmax, cache=None, teacher=None),  # type: ignore[arg-type]
        "state": tensors_of(state),
        "rooms": [],
        "weights": dict(layer.named_parameters()) | dict(layer.named_buffers()),
    }
    if isinstance(state, Segments):
        arguments["rooms"] = [torch.zeros(size, dtype=torch.bool) for size in state.parts.sizes]
        arguments["keep"] = layer.keep(state)
        is_due = state.budget.is_tidied_at(state.count) & (state.tidied < state.count)
        arguments["may_append"] = ~is_due.any().view(1)
    return arguments


class SharedLayer(nn.Module):
    """Any layer of one `kind`, as a function from the tensors of `_arguments` to its output and its next state."""

    def __init__(self, layer: Any, arguments: dict[str, Any]) -> None:
        super().__init__()
        self.held = [layer]  # its weights are arguments, so it is no submodule
        self.has_state = bool(arguments["state"])
        described = tree_map_only(Tensor, _Argument.like, arguments)
        self.rooms = {f"room{head}": 100 + head for head in range(len(arguments["rooms"]))}  # as they are traced
        for x, name in zip(described["rooms"], self.rooms, strict=True):
            x.sizes[0] = name
        for name in ENTRIES if self.rooms else ():
            described["state"][name].sizes[1] = "entries"
        self.leaves, self.structure = tree_flatten(described)
        self.tensors = {f"x{place}": x for place, x in enumerate(self.leaves) if isinstance(x, _Argument)}
        # The input that says whether one token may take the step form. With none, it always may.
        self.step_condition = next((name for name, x in self.tensors.items() if x is described.get("may_append")), None)
        budget = replace(layer.budget, slots=()) if hasattr(layer, "budget") else None
        self.kind = described, budget, getattr(layer, "reach", None)
        self.eval()

    def example(self, length: int) -> Tensors:
        sizes = {"batch": 3, "length": length, "entries": sum(self.rooms.values())} | self.rooms
        return {
            name: torch.zeros([sizes.get(n, n) for n in x.sizes], dtype=x.dtype) for name, x in self.tensors.items()
        }

    def axes(self, inputs: Tensors) -> Axes:
        """A single token stays a fixed size, so that the layer takes its step form."""
        return {
            name: {axis: n for axis, n in enumerate(x.sizes) if isinstance(n, str) and inputs[name].shape[axis] > 1}
            for name, x in self.tensors.items()
        }

    def forward(self, inputs: Tensors) -> Tensors:
        given = tree_unflatten([inputs.get(f"x{place}", x) for place, x in enumerate(self.leaves)], self.structure)
        rooms = [x.shape[0] for x in given["rooms"]]
        sizes = {"entries": sum(rooms)}
        for name, own in self.axes(inputs).items():  # told first which sizes are equal, the tracer carries few symbols
            for axis, size in own.items():
                torch._check(inputs[name].shape[axis] == sizes.setdefault(size, inputs[name].shape[axis]))
        layout = Layout(given["vectors"][0].shape[2], given["live"])  # a row is one document, which the state counts
        call = given["call"]._replace(layout=layout)
        layer = copy.copy(self.held[0])
        if rooms:
            layer.keep = lambda state: given["keep"]
            layer.forward = partial(_advance, layer, Segments.of(layer.budget, rooms, given["state"]))
        elif self.has_state:
            layer.forward = partial(layer.run, state=given["state"])
        result = torch.func.functional_call(layer, given["weights"], (*given["vectors"], call))
        if not self.has_state:
            return {"output": result}
        after = tensors_of(result[1])
        return {"output": result[0]} | {name: after[name].clone() for name in given["state"]}  # no input is an output


def _advance(
    layer: Any, state: Segments, query: Tensor, key: Tensor, value: Tensor, call: HostCall
) -> tuple[Tensor, Segments]:
    """A decoder layer's `append` for one token, and its `compact` for any number."""
    tokens = Tokens.of(query, key, value, call)
    assert call.layout.live is not None
    live_counts = call.layout.live.sum(dim=1)
    if isinstance(tokens.length, int):
        state = state.with_own_entries()
        step = Step(Target.of(state, 1, shifted=True), state.memory, layer.readers(key, call.rotary, is_step=True))
        output = layer.step(step, tokens.placed_after(state.count), call)
        state = state.advanced(live_counts)
    else:
        output, state = layer.cross(tokens, live_counts, state, call)
    return call.layout.restore(output), state


def _is_always_exact(model: Any, layer: nn.Module) -> bool:
    """Whether the model's positions end within an encoder layer's exact tokens, so that no input reads its memory."""
    limit = position_limit(model.config.backbone_config)
    return limit is not None and limit <= getattr(layer, "exact_tokens", 0)


@contextmanager
def layers_apart(model: nn.Module) -> Iterator[dict[str, SharedLayer]]:
    """While a model is traced, its splat layers leave one node each. Yields what to trace for each type of node."""
    shared: dict[str, SharedLayer] = {}

    def leave_node(layer: Any, query: Tensor, key: Tensor, value: Tensor, call: Any) -> Tensor:
        arguments = _arguments(layer, (query, key, value), call)
        new, like = SharedLayer(layer, arguments), [query, *arguments["state"].values()]
        name = next((name for name, old in shared.items() if old.kind == new.kind), f"Layer{len(shared)}")
        shared.setdefault(name, new)
        output, *after = torch.onnx.ops.symbolic_multi_out(
            f"{DOMAIN}::{name}",
            [x for x in tree_leaves(arguments) if isinstance(x, Tensor)],
            dtypes=[x.dtype for x in like],
            shapes=[x.shape for x in like],
            version=1,
        )
        if after:
            state = call.cache.state
            tensors: dict[str, Any] = dict(zip(arguments["state"], after, strict=True))
            call.cache.state = replace(state, **tensors) if isinstance(state, Segments) else tensors
        return output

    modules = [module for module in attention_modules(model) if module.splat is not None]
    try:
        for module in modules:
            is_teacher = _is_always_exact(model, module.splat)
            module.splat_site.mode = "teacher" if is_teacher else partial(leave_node, module.splat)
        yield shared
    finally:
        for module in modules:
            module.splat_site.mode = "splat"
