"""A model as a function from named tensors to named tensors, which is all that a graph can be.

Shapes: B batch, T new tokens, H key/value heads, D head width.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import Cache, DynamicCache, DynamicLayer

from ..configuration.stacks import text_config
from ..modeling.attached.state import Segments
from ..modeling.cache import SplatCacheLayer
from ..modeling.hosts.families import input_kind
from ..modeling.hosts.sites import attention_modules
from ..modeling.native.trunk import CACHE_NAME

Tensors = dict[str, Tensor]
Axes = dict[str, dict[int, str]]  # the names of each tensor's open sizes
STATE, NEXT = "state.", "next_"


class OnePass(nn.Module):
    """An encoder, or any other model that does not generate: its inputs to its outputs."""

    has_state = False

    def __init__(self, model: Any, image_size: Sequence[int] | None = None) -> None:
        super().__init__()
        self.model, self.host, self.image_size = model, text_config(model.config), image_size
        self.is_converted = model.config.backbone_config is not None
        self.eval()

    def sample(self, batch: int, length: int) -> Tensors:
        """Random inputs. Each row after the first ends in padding."""
        host, generator = self.host, torch.Generator().manual_seed(length)
        if input_kind(host) == "images":
            size = self.image_size or host.image_size
            size = [size] * 2 if isinstance(size, int) else size
            return {"pixel_values": torch.randn(batch, host.num_channels, *size, generator=generator)}
        mask = torch.arange(length) * batch < length * torch.arange(batch, 0, -1).unsqueeze(1)
        ids = torch.randint(host.vocab_size, mask.shape, generator=generator)
        inputs = {"input_ids": torch.where(mask, ids, host.pad_token_id or 0), "attention_mask": mask.long()}
        if getattr(host, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = torch.randint(2, mask.shape, generator=generator)
        return inputs

    def example(self, length: int) -> Tensors:
        """What is traced."""
        return self.sample(3, length)

    def axes(self, inputs: Tensors) -> Axes:
        return {name: {0: "batch", 1: "length"} if x.ndim == 2 else {0: "batch"} for name, x in inputs.items()}

    def forward(self, inputs: Tensors) -> Tensors:
        options = {"use_cache": False} if "decoder" in self.model.config.splat_kind else {}
        outputs = self.model(**inputs, **options, return_dict=True)
        return {name: value for name, value in outputs.items() if isinstance(value, Tensor)}


class WithState(OnePass):
    """A decoder: new tokens, their mask and the state, to their logits and the next state. Zeros are an empty state.

    count [B]               the live tokens so far, which gives the positions
    LAYER.NAME [B, ...]     whatever a splat layer keeps
    LAYER.keys, .values     [B, H, ·, D] of a softmax layer: all that is past, or a sliding window's latest
    mask [B, ·]             which of those are live
    """

    has_state = True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        cache = DynamicCache(config=self.host)
        for index in model.config.splat_layers:
            cache.layers[index] = SplatCacheLayer(static_length=-1)
        softmax = {index: layer for index, layer in enumerate(cache.layers) if not hasattr(layer, "is_splat")}
        # How many earlier tokens each softmax layer holds; 0 if it holds them all.
        self.reach = {index: layer.sliding_window - 1 if layer.is_sliding else 0 for index, layer in softmax.items()}
        self.grows, self.depth = 0 in self.reach.values(), len(cache.layers)
        layers = {module.splat_site.layer: module.splat for module in attention_modules(model)}
        self.budgets = {index: layer.budget for index, layer in layers.items() if hasattr(layer, "budget")}
        self.empty = self._empty_state()
        self.not_zero = [name for name, x in self.empty.items() if x.any()]

    @torch.no_grad()
    def _empty_state(self) -> Tensors:
        """One row, as a token of padding leaves it."""
        nothing = torch.zeros(1, 1, dtype=torch.long)
        cache = _Past(self._layers({}), 0, 0)
        self.model(input_ids=nothing, attention_mask=nothing, use_cache=True, **{CACHE_NAME: cache})
        state = {"count": nothing[0]}
        if self.reach:
            state["mask"] = nothing.new_zeros(1, 0 if self.grows else max(self.reach.values()))
        for index, layer in enumerate(cache.layers):
            if index in self.reach:
                for name, x in {"keys": layer.keys, "values": layer.values}.items():
                    state[f"{index}.{name}"] = x.new_zeros(1, x.shape[1], self.reach[index], x.shape[3])
            elif index in self.budgets:  # the padding has left its own key behind, in an entry that is not in use
                state |= {f"{index}.{name}": torch.zeros_like(x) for name, x in _tensors(layer.state).items()}
            else:
                state |= {f"{index}.{name}": x for name, x in layer.state.items()}
        return state

    def _layers(self, state: Tensors) -> list[Any]:
        layers: list[Any] = []
        for index in range(self.depth):
            own = {name.partition(".")[2]: x for name, x in state.items() if name.startswith(f"{index}.")}
            layer: Any = DynamicLayer() if index in self.reach else SplatCacheLayer(static_length=-1)
            layer.is_sliding, layer.is_initialized = bool(self.reach.get(index)), bool(own)
            if own and index in self.reach:
                layer.keys, layer.values = own["keys"], own["values"]
            elif own:
                layer.state = {name: x.clone() for name, x in own.items()}  # the layer changes these in place
                layer.seen = state["count"].max()
                if budget := self.budgets.get(index):
                    layer.state = Segments.of(budget, budget.full_sizes(), layer.state)
            layers.append(layer)
        return layers

    def _growing_axes(self) -> Axes:
        whole = [index for index, reach in self.reach.items() if not reach]
        axes = {f"{STATE}{index}.{name}": {2: "past"} for index in whole for name in ("keys", "values")}
        return axes | ({f"{STATE}mask": {1: "past"}} if whole else {})

    def zeros(self, batch: int, past: int = 0) -> Tensors:
        state, growing = {}, self._growing_axes()
        for name, x in self.empty.items():
            sizes = [past if axis in growing.get(STATE + name, {}) else size for axis, size in enumerate(x.shape)]
            state[STATE + name] = x.new_zeros(batch, *sizes[1:])
        return state

    def example(self, length: int) -> Tensors:
        return self.sample(3, length) | self.zeros(3, past=5)

    def axes(self, inputs: Tensors) -> Axes:
        """A single token stays a fixed size, so that the layers take their step form."""
        tokens = {0: "batch"} if inputs["input_ids"].shape[1] == 1 else {0: "batch", 1: "length"}
        growing = self._growing_axes()
        return {name: {0: "batch"} | growing.get(name, {}) if name.startswith(STATE) else tokens for name in inputs}

    def forward(self, inputs: Tensors) -> Tensors:
        state = {name: inputs[STATE + name] for name in self.empty}
        count, live = state["count"], (inputs["attention_mask"] != 0).long()
        for name in self.not_zero:
            state[name] = torch.where(
                (count == 0).view(-1, *[1] * (state[name].ndim - 1)), self.empty[name], state[name]
            )
        after, longest = {"count": count + live.sum(dim=1)}, max(self.reach.values(), default=0)
        arguments = {"input_ids": inputs["input_ids"], "attention_mask": live}
        if self.is_converted:  # a native model counts live tokens by itself
            arguments["position_ids"] = (count.unsqueeze(1) + live.cumsum(dim=1) - 1).clamp_min(0)
        if self.reach:
            mask = torch.cat([state["mask"], live], dim=1)
            after["mask"] = mask if self.grows else _latest(mask, longest, dim=1)
            arguments["attention_mask"] = pad(mask, (longest, 0)) if self.grows and longest else mask
        columns = arguments["attention_mask"].shape[1] - live.shape[1]
        cache = _Past(self._layers(state), columns, columns - longest)
        with ExitStack() as hooks:
            for module in (module for module in attention_modules(self.model) if module.splat is None):
                hooks.enter_context(module.register_forward_pre_hook(_one_document, with_kwargs=True))
            logits = self.model(**arguments, use_cache=True, return_dict=True, **{CACHE_NAME: cache}).logits
        for index, layer in enumerate(cache.layers):
            own = {"keys": layer.keys, "values": layer.values} if index in self.reach else _tensors(layer.state)
            after |= {f"{index}.{name}": _latest(x, self.reach.get(index), dim=2) for name, x in own.items()}
        return {"logits": logits} | {NEXT + STATE + name: after[name] for name in self.empty}


class _Past(Cache):
    """Lines up layers that hold different numbers of tokens under one mask, whose first `columns` are the past's."""

    is_compileable = False  # a host takes that for a cache of fixed length

    def __init__(self, layers: list[Any], columns: int, held: int) -> None:
        super().__init__(layers=layers)
        self.columns, self.held = columns, held

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.columns

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        layer = self.layers[layer_idx]
        held = layer.get_seq_length() if layer.is_sliding else self.held
        return held + query_length, self.columns - held


def _tensors(state: Segments | Tensors) -> Tensors:
    """A graph's segments have sizes that serve every length."""
    return state.resized(state.budget.full_sizes()).tensors() if isinstance(state, Segments) else state


def _one_document(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Given no positions, a softmax layer's graph holds no search for packed documents."""
    return args, kwargs | {"position_ids": None} if "position_ids" in kwargs else kwargs


def _latest(x: Tensor, count: int | None, dim: int) -> Tensor:
    return x.index_select(dim, torch.arange(count) + (x.shape[dim] - count)) if count else x
