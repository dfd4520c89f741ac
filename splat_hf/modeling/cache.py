"""The constant-size cache layer that splat layers keep inside a stock Transformers `Cache`."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, StaticCache

State = dict[str, Tensor]
Run = Callable[[State | None, int], tuple[Tensor, State]]


class SplatCacheLayer(CacheLayerMixin):
    """A dict of batch-first tensors whose size has a bound, however many tokens it has seen.

    A state cannot forget a token. So while generation may still reject tokens (`record_past`), each call keeps the
    state before it and the function that advanced it, and `crop` runs that function again on the accepted tokens.

    Args:
        static_length: the length of the static cache that this layer sits in, if it sits in one (-1: no limit). The
            token count is then a tensor and the state keeps its addresses, so that a compiled step can be reused.
    """

    is_sliding = False
    is_croppable = True
    is_splat = True  # checkpoints carry their own copy of this class, so `isinstance` cannot tell
    supports_early_init = False

    def __init__(self, static_length: int | None = None) -> None:
        self.static_length = static_length
        self.is_compileable = static_length is not None
        self.record_past = False
        self.reset()

    @property
    def keys(self) -> None:
        """Whatever rebuilds a cache from its keys and values would silently drop the state."""
        if self.state is not None:
            raise AttributeError("A splat cache has a state in place of keys and values. Copy it with copy.deepcopy.")

    values = keys

    def reset(self) -> None:
        self.state: State | None = None
        self.seen: Any = 0
        self.history: list[tuple[State | None, Run, int]] = []
        # What a layer has worked out for its next steps, and how many of them are left. It can always do so again.
        self.plan: State = {}
        self.planned = self.planned_with = 0  # and the version of the weights that it used
        self.given_step: Any = None  # see `compiled`
        self.is_initialized = False

    def advance(self, run: Run, length: int, replay: Run | None = None) -> Tensor:
        """Take `length` new tokens. `run(state, count)` processes the first `count` and may change `state` in place."""
        if self.record_past:
            before = self.state and {name: tensor.clone() for name, tensor in self.state.items()}
            self.history.append((before, replay or run, length))
        elif self.history:
            self.history.clear()
        output, state = run(self.writable_state(), length)
        self._store(state, length)
        return output

    def writable_state(self) -> State | None:
        """The state, copied if autograd or an earlier `inference_mode` forbids changing it in place."""
        if self.state is None or torch.compiler.is_compiling() or self.planned or torch.is_inference_mode_enabled():
            return self.state
        if any(tensor.is_inference() or tensor.grad_fn is not None for tensor in self.state.values()):
            self.state = {name: tensor.clone() for name, tensor in self.state.items()}
        return self.state

    def _store(self, state: State, length: int) -> None:
        if self.static_length is None:
            self.state, self.seen = state, self.seen + length
        elif self.state is None:
            self.state = state
            self.seen = torch.full((), length, device=next(iter(state.values())).device)
            if not torch.compiler.is_compiling():
                for tensor in (*state.values(), self.seen):
                    torch._dynamo.mark_static_address(tensor)
        else:
            for name, tensor in state.items():
                if tensor is not self.state[name]:
                    self.state[name].copy_(tensor)
            self.seen.add_(length)
        self.is_initialized = True

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    def stop_recording(self) -> None:
        self.record_past = False
        self.history.clear()

    def crop(self, tokens_to_remove: int) -> None:
        """Drop the last `-tokens_to_remove` tokens, and make the others permanent."""
        excess = -int(tokens_to_remove)
        if not 0 <= excess <= sum(length for *_, length in self.history):
            raise ValueError(
                f"A splat cache cannot crop({tokens_to_remove}): it takes back only a negative count of tokens, seen "
                "since `activate_past_recording()` or the last crop. To reuse a prompt, `copy.deepcopy` its cache."
            )
        while excess:
            self.state, run, length = self.history.pop()
            self.seen, self.planned = self.seen - length, 0
            kept, excess = max(length - excess, 0), max(excess - length, 0)
            if kept:
                self._store(run(self.state, kept)[1], kept)
        self.history.clear()

    def _map_state(self, function: Callable[[Tensor], Tensor]) -> None:
        self.history.clear()
        if self.state is not None:
            self.state = {name: function(tensor) for name, tensor in self.state.items()}
            self.plan = {name: function(tensor) for name, tensor in self.plan.items()}

    def batch_select_indices(self, indices: Tensor) -> None:
        self._map_state(lambda tensor: tensor[torch.as_tensor(indices, device=tensor.device)])

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map_state(lambda tensor: tensor.repeat_interleave(repeats, dim=0))

    def get_seq_length(self) -> int:
        return self.seen

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """What a softmax layer in this place would report: the model sizes one mask for all its layers."""
        return self.static_length or self.seen + query_length, 0

    def get_max_length(self) -> int:
        return self.static_length or -1

    def offload(self) -> None:
        """The state is small, so it stays on its device."""

    prefetch = offload

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("This cache was filled by a splat layer, and a softmax layer cannot continue it.")

    lazy_initialization = update


def state_layer(cache: Cache, index: int) -> SplatCacheLayer:
    """The splat layer at `cache.layers[index]`, put in the place of the stock layer on first use."""
    cache = getattr(cache, "self_attention_cache", cache)  # only: irregular
    layers = cache.layers
    while len(layers) <= index:
        layers.append(cache.layer_class_to_replicate())
    stock = layers[index]
    if not getattr(stock, "is_splat", False):
        if isinstance(stock, CacheLayerMixin) and stock.is_initialized and stock.get_seq_length() > 0:
            raise ValueError(f"Layer {index} of this cache was filled by a softmax layer. Start from an empty cache.")
        lengths = [layer.max_cache_len for layer in layers if hasattr(layer, "max_cache_len")]
        lengths += [layer.static_length for layer in layers if getattr(layer, "static_length", None)]
        layers[index] = SplatCacheLayer(max(lengths, default=-1 if isinstance(cache, StaticCache) else None))
    return layers[index]


def carried_cache(output: Mapping[str, Any]) -> dict[str, Cache]:
    """A model output's cache as a keyword argument of the next call. Its name differs between Transformers versions."""
    return {name: value for name, value in output.items() if isinstance(value, Cache)}


def cache_bytes(cache: Cache) -> int:
    """The bytes of keys, values and states that `cache` holds."""
    tensors: list[Tensor | None] = []
    for layer in cache.layers:
        if getattr(layer, "is_splat", False):
            tensors += [*(layer.state or {}).values(), *layer.plan.values()]
        else:
            tensors += [getattr(layer, "keys", None), getattr(layer, "values", None)]
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)
