"""Trace a converted model's splat layer once, and not once for each of its layers.

Tracing one takes most of a minute. So the host is traced with a single node in the place of each, and the layer is
traced apart, as a function whose arguments include its weights and the sizes of its heads.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from ..modeling.attached.store import BLANKS, Store
from ..modeling.cache import SplatCacheLayer
from ..modeling.hosts.sites import attention_modules
from ..ops.layout import Layout
from .onnx_modules import Axes, Tensors

DOMAIN = "splat"


class _FullStore(Store):
    """`slots` holds each head's whole room, which it has from the first token."""

    def room(self, tokens: int = 0) -> list[int]:
        return self.slots


@dataclass
class _Argument:
    """A tensor, whose sizes are numbers, or names where they are open."""

    dtype: torch.dtype
    sizes: list[Any]

    @classmethod
    def like(cls, x: Tensor) -> "_Argument":
        return cls(x.dtype, [n if isinstance(n, int) else "length" if i else "batch" for i, n in enumerate(x.shape)])


def _arguments(layer: Any, vectors: tuple[Tensor, ...], call: Any) -> dict[str, Any]:
    """What a layer reads. A number that may differ between layers is a tensor here, or the size of one."""
    state = {} if call.cache is None else call.cache.state
    softmax = call.softmax._replace(scaling=vectors[0].new_full((), call.softmax.scaling))
    rooms = layer.store.room() if state and layer.window else []
    return {
        "vectors": vectors,
        "live": call.layout.live,
        "call": call._replace(layout=None, softmax=softmax, cache=None, teacher=None),
        "state": state,
        "rooms": [torch.zeros(room, dtype=torch.bool) for room in rooms],
        "weights": dict(layer.named_parameters()) | dict(layer.named_buffers()),
    }


class SharedLayer(nn.Module):
    """Any layer of one `kind`, as a function from the tensors of `_arguments` to its output and its next state."""

    def __init__(self, layer: Any, arguments: dict[str, Any]) -> None:
        super().__init__()
        self.held = [layer]  # its weights are arguments, so it is no submodule
        self.has_state, described = bool(arguments["state"]), tree_map_only(Tensor, _Argument.like, arguments)
        self.rooms = {f"room{head}": 100 + head for head in range(len(arguments["rooms"]))}  # as they are traced
        for x, name in zip(described["rooms"], self.rooms, strict=True):
            x.sizes[0] = name
        for name in BLANKS if self.rooms else ():
            described["state"][name].sizes[1] = "entries"
        self.leaves, self.structure = tree_flatten(described)
        self.tensors = {f"x{place}": x for place, x in enumerate(self.leaves) if isinstance(x, _Argument)}
        self.kind = described, self.rooms and (layer.store.cap, layer.store.reach)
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
        layer, rooms, cache = copy.copy(self.held[0]), [x.shape[0] for x in given["rooms"]], SplatCacheLayer()
        sizes = {"entries": sum(rooms)}
        for name, own in self.axes(inputs).items():  # told first which sizes are equal, the tracer carries few symbols
            for axis, size in own.items():
                torch._check(inputs[name].shape[axis] == sizes.setdefault(size, inputs[name].shape[axis]))
        if rooms:
            layer.store = _FullStore(**vars(layer.store) | {"slots": rooms})
        cache.state = {name: x.clone() for name, x in given["state"].items()}  # a step changes them in place
        layout = Layout(given["vectors"][0].shape[2], given["live"])  # a row is one document, which the state counts
        call = given["call"]._replace(layout=layout, cache=cache if self.has_state else None)
        output = torch.func.functional_call(layer, given["weights"], (*given["vectors"], call))
        return {"output": output} | {name: cache.state[name] for name in given["state"]}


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
            call.cache.state = dict(zip(arguments["state"], after, strict=True))
        return output

    modules = [module for module in attention_modules(model) if module.splat is not None]
    try:
        for module in modules:
            module.splat_site.mode = partial(leave_node, module.splat)
        yield shared
    finally:
        for module in modules:
            module.splat_site.mode = "splat"
