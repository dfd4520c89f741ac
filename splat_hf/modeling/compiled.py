"""A converted decoder's compiled step, which compiles once, whatever the length of the conversation.

The graph only appends one token. All that depends on a count is done here first, eagerly: a row at a boundary is
tidied, the segments grow if they must, and each layer is told where its token goes.
"""

import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .cache import SplatCacheLayer, cache_among, state_layer
from .hosts.sites import attention_modules
from .hosts.turn_hooks import earlier_of
from .turns import check_turn, current_marks, note_turn

WRITTEN = ("keys", "values", "positions")  # the fields of a state that the graph writes to


class Buffers:
    """One layer's entries at fixed addresses, which the conversation that is being decoded borrows.

    A CUDA graph is recorded again whenever a tensor that it writes to has moved. With these, turns, beams and new
    conversations all replay the same few recordings, one for each size of the segments.
    """

    def __init__(self) -> None:
        self.storage: dict[str, Tensor] = {}
        self.lent_keys: Tensor | None = None
        self.borrower: Callable[[], SplatCacheLayer | None] = lambda: None

    def lend(self, layer: SplatCacheLayer) -> None:
        if layer.state.keys is self.lent_keys:
            return
        self._take_back()
        entries = {name: self._copied(name, getattr(layer.state, name)) for name in WRITTEN}
        layer.state = replace(layer.state, **entries)
        self.lent_keys = entries["keys"]
        self.borrower = weakref.ref(layer)

    def _take_back(self) -> None:
        """A conversation that is still alive gets entries of its own."""
        borrower = self.borrower()
        if borrower is not None and borrower.history:  # it may yet go back to a state that lies here
            self.storage = {}
        elif borrower is not None and getattr(borrower.state, "keys", None) is self.lent_keys:
            borrower.state = borrower.state.with_own_entries()

    def _copied(self, name: str, entries: Tensor) -> Tensor:
        storage = self.storage.get(name)
        alike = storage is not None and (storage.dtype, storage.device) == (entries.dtype, entries.device)
        if storage is None or not alike or len(storage) < entries.numel():
            with torch.inference_mode(False):  # a later call may run outside it
                storage = self.storage[name] = entries.new_empty(entries.numel())
        return storage[: entries.numel()].view_as(entries).copy_(entries)


class CompiledStep:
    """A model's call: `compiled` for one token that continues each row or pads it, and `eager` for anything else.

    With `any_length`, the model has only splat layers and a dynamic cache, whose length is then kept out of the graph.
    """

    def __init__(
        self, model: Any, compiled: Callable[..., Any], eager: Callable[..., Any], any_length: bool = False
    ) -> None:
        self.model = model
        self.compiled = compiled
        self.eager = eager
        self.any_length = any_length
        causal = (module for module in attention_modules(model) if module.splat_site.stack.causal)
        self.modules = [module for module in causal if module.splat is not None]
        self.by_thread = vars(model).setdefault("_compiled_buffers", threading.local())
        self.limit = min(getattr(module, "splat_limit", torch.inf) for module in model.modules())
        self.prefix = "decoder_" if self.model.config.is_encoder_decoder else ""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        cache = cache_among(*kwargs.values())
        layers = [] if cache is None else [state_layer(cache, module.splat_site.layer) for module in self.modules]
        inputs = (kwargs.get(self.prefix + name) for name in ("input_ids", "attention_mask", "position_ids"))
        tokens, mask, positions = inputs
        if args or not layers or not self._can_append(layers) or tokens is None or tokens.shape[1] != 1:
            return self.eager(*args, **kwargs)
        live_counts = self._live_counts(cache, len(tokens), mask, positions)
        if live_counts is None:
            return self.eager(**kwargs)
        check_turn(self.model.base_model, cache, mask, tokens)
        output = self._run_graph(layers, kwargs)
        for layer in layers:
            if layer.record_past:
                layer.history.append((layer.state, None, 1))
            layer.store(layer.state.advanced(live_counts), 1)
        note_turn(self.model.base_model, cache, tokens, mask, positions)
        return output

    def _run_graph(self, layers: list[SplatCacheLayer], kwargs: dict[str, Any]) -> Any:
        seen = layers[0].seen
        rotaries: dict[Any, Any] = {}
        if not hasattr(self.by_thread, "buffers"):  # each thread has its own, as it has its own CUDA graphs
            self.by_thread.buffers = [Buffers() for _ in self.modules]
        try:
            for module, layer, buffers in zip(self.modules, layers, self.by_thread.buffers, strict=True):
                _prepare(module, layer, buffers, rotaries)
            return self.compiled(**(_without_length(kwargs, layers) if self.any_length else kwargs))
        finally:
            for layer in layers:
                layer.step = None
                layer.seen = seen if self.any_length else layer.seen

    def _can_append(self, layers: list[SplatCacheLayer]) -> bool:
        if torch.is_grad_enabled() or any(layer.state is None or layer.history for layer in layers):
            return False
        if self.any_length and (layers[0].is_compileable or layers[0].record_past):
            return False
        is_offloaded = any(module.splat.anchors.is_meta for module in self.modules)
        return not is_offloaded and layers[0].state.values.dtype == self.modules[0].splat.anchors.dtype

    def _live_counts(self, cache: Any, rows: int, mask: Any, positions: Tensor | None) -> Tensor | None:
        """1 for each row whose token is live, and 0 for padding. None if the graph cannot take these tokens."""
        marks = current_marks(cache)
        if marks is None or len(marks.rows) != rows or marks.seen >= self.limit:
            return None
        if positions is None and self.any_length:
            return None
        if mask is None and not self.any_length and any(row.padding for row in marks.rows):
            return None
        if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] > marks.seen):
            return None
        live = [True] * rows if mask is None else (mask[:, marks.seen] != 0).tolist()
        if positions is not None and positions.ndim == 2:
            earlier = earlier_of(marks)
            pairs = zip(positions[:, 0].expand(rows).tolist(), earlier.last_positions, live, strict=True)
            starts_document = any(is_live and position <= max(last, 0) for position, last, is_live in pairs)
            if starts_document or (any(earlier.starts) and not self.any_length):
                return None
        return torch.tensor(live, dtype=torch.long, device="cpu")


def _prepare(module: Any, layer: SplatCacheLayer, buffers: Buffers, rotaries: dict[Any, Any]) -> None:
    """Give the cache layer its `step`. Layers that share a rotary embedding and a device share their `rotaries`."""
    site = module.splat_site
    state = layer.writable_state()
    source = site.embedding, state.values.device
    if source not in rotaries:
        rotaries[source] = None if site.embedding is None else site.rotary(state.values)
    rotary = rotaries[source]
    layer.state = module.splat.room_for_step(state, rotary)
    if layer.state.keys.is_cuda:
        buffers.lend(layer)
    layer.step = module.splat.compiled_step(layer.state, rotary)
    for name in WRITTEN:
        entries = getattr(layer.step.target, name)
        torch._dynamo.mark_dynamic(entries, 0)
        if entries.is_cuda:
            torch._dynamo.mark_static_address(entries, guard=False)


def _without_length(kwargs: dict[str, Any], layers: list[SplatCacheLayer]) -> dict[str, Any]:
    """The step's arguments with no mask, whose size is the length. The layers count in a tensor meanwhile."""
    # Copies, since a view of a longer row would be guarded by its stride.
    inputs = {name: kwargs[name].flatten().clone().view(-1, 1) for name in ("input_ids", "position_ids")}
    seen = inputs["input_ids"].new_full((), layers[0].seen)
    for layer in layers:
        layer.seen = seen
    return kwargs | inputs | {"attention_mask": None}
