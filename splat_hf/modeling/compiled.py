"""A decode step that compiles once, whatever the length of the prompt or of the conversation."""

from collections.abc import Callable
from typing import Any

import torch

from ..ops.slots import NEVER
from .cache import carried_cache
from .hosts.sites import attention_modules


def with_compiled_step(model: Any, options: dict[str, Any]) -> Callable[..., Any]:
    """The model's call, compiled for one unpadded token on a cache of splat layers. Anything else runs eagerly."""
    compiled, modules = torch.compile(model._call_impl, **options), attention_modules(model)
    limit = min(getattr(module, "splat_limit", NEVER) for module in model.modules())  # the eager call names it

    def call(*args: Any, **kwargs: Any) -> Any:
        tokens, mask, positions = (kwargs.get(name) for name in ("input_ids", "attention_mask", "position_ids"))
        layers = [layer for cache in carried_cache(kwargs).values() for layer in cache.layers]
        plain = all(getattr(x, "state", None) and not (x.record_past or x.is_compileable) for x in layers)
        plain = plain and bool(layers) and layers[0].state["keys"].dtype == model.dtype and layers[0].seen < limit
        plain = plain and not any(module.splat.anchors.is_meta for module in modules)  # offloaded
        plain = plain and not (tokens is None or positions is None or torch.is_grad_enabled()) and tokens.shape[1] == 1
        if not (plain and all(x is None or (x.ndim == 2 and x[:, -1].all()) for x in (mask, positions))):
            return model._call_impl(*args, **kwargs)
        # Copies, since a view of a longer row would be guarded by its stride.
        inputs = {name: kwargs[name].flatten().clone().view(-1, 1) for name in ("input_ids", "position_ids")}
        seen, count = layers[0].seen, inputs["input_ids"].new_full((), layers[0].seen)
        try:
            for layer, module in zip(layers, modules, strict=True):
                layer.given_step, layer.seen = _next_step(layer, module.splat, module.splat_site), count
            return compiled(**kwargs | inputs | {"attention_mask": None})
        finally:
            for layer in layers:
                layer.given_step, layer.seen = None, seen + (torch.is_tensor(layer.seen) and layer.seen is not count)

    return call


def _next_step(layer: Any, splat: Any, site: Any) -> Any:
    """Planned outside the graph, for a state that has all its room and so keeps its shapes."""
    keys = layer.state["keys"]
    frozen = keys.is_inference() and not torch.is_inference_mode_enabled()
    if frozen or not layer.planned or keys.shape[1] < sum(splat.store.room()):
        layer.planned = 0
        layer.state = splat.store.with_room(layer.writable_state(), layer.seen, NEVER)
        for tensor in layer.state.values() if keys.is_cuda else ():
            torch._dynamo.mark_static_address(tensor)
    return splat.next_step(layer, layer.state, NEVER, None if site.embedding is None else site.rotary(keys))
