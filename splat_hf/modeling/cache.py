"""The constant-size cache layer that splat layers keep inside a stock Transformers `Cache`."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, Protocol, Self

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicLayer, QuantizedLayer, StaticCache

from .marks import Marks

DRAFT_TOKENS = 64  # that a draft model can take back after a crop: with another tokenizer, it revises earlier tokens
State = dict[str, Tensor]
Run = Callable[[Any, int], tuple[Tensor, Any]]


class ValueState(Protocol):
    """A state with named fields. Its layer returns a new one at each call, and the old one stays valid."""

    def tensors(self) -> State: ...

    def with_tensors(self, tensors: State) -> Self: ...


def tensors_of(state: State | ValueState | None) -> State:
    if state is None:
        return {}
    return state if isinstance(state, dict) else state.tensors()


def _mapped(state: State | ValueState, function: Callable[[Tensor], Tensor]) -> State | ValueState:
    tensors = {name: function(tensor) for name, tensor in tensors_of(state).items()}
    return tensors if isinstance(state, dict) else state.with_tensors(tensors)


class SplatCacheLayer(CacheLayerMixin):
    """Batch-first tensors whose size has a bound, however many tokens it has seen: a dict of them, or a `ValueState`.

    A state cannot forget a token. So while generation may still reject tokens (`record_past`), each call keeps the
    state before it and the function that advanced it, and `crop` runs that function again on the accepted tokens.

    Args:
        static_length: the length of the static cache that this layer sits in, if it sits in one (-1: no limit). The
            token count is then a tensor and a dict keeps its addresses, so that a compiled step can be reused.
    """

    is_sliding = False
    is_croppable = True
    is_splat = True  # checkpoints carry their own copy of this class, so `isinstance` cannot tell
    supports_early_init = False

    def __init__(self, static_length: int | None = None) -> None:
        self.static_length = static_length
        self.is_compileable = static_length is not None
        self.record_past = False
        self.takes_drafts = False  # whether it records for assisted decoding, and not because its user asked
        self.lookback = 0  # the tokens that stay revocable after a crop
        self.generation: Any = None  # while `generate` runs, its `Progress`
        self.reset()

    @property
    def keys(self) -> None:
        """Whatever rebuilds a cache from its keys and values would silently drop the state."""
        if self.state is not None:
            raise AttributeError("A splat cache has a state in place of keys and values. Copy it with copy.deepcopy.")

    values = keys

    def reset(self) -> None:
        self.state: Any = None
        self.seen: Any = 0
        self.history: list[tuple[Any, Run | None, int]] = []
        self.marks: Marks | None = None  # the first splat layer of a cache keeps them for all
        self.step: Any = None  # while a compiled step runs, what it appends to; see `compiled`
        self.is_initialized = False

    def advance(self, run: Run, length: int, replay: Run | None = None) -> Tensor:
        """Take `length` new tokens. `run(state, count)` processes the first `count` and may change `state` in place."""
        state = self.writable_state()
        if self.record_past:
            before = _mapped(state, Tensor.clone) if isinstance(state, dict) else state
            self.history.append((before, replay or run, length))
        elif self.history:
            self.history.clear()
        output, state = run(state, length)
        self.store(state, length)
        return output

    def writable_state(self) -> Any:
        """The state, copied if autograd or an earlier `inference_mode` forbids changing it in place."""
        if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
            return self.state
        if self.state is None:
            return None
        for tensor in self.state.values() if isinstance(self.state, dict) else (self.state.keys, self.state.values):
            if tensor.grad_fn is not None or tensor.is_inference():
                self.state = _mapped(self.state, Tensor.clone)
                break
        return self.state

    def store(self, state: State | ValueState, length: int) -> None:
        """Keep the state that follows `length` more tokens."""
        if self.static_length is None:
            self.seen = self.seen + length
        elif self.state is None:
            self._begin_static(state, length)
        else:
            self.seen.add_(length)
            state = self._in_place(state)
        self.state = state
        self.is_initialized = True

    def _begin_static(self, state: State | ValueState, length: int) -> None:
        self.seen = torch.full((), length, device=next(iter(tensors_of(state).values())).device)
        if not torch.compiler.is_compiling():
            for tensor in (self.seen, *(state.values() if isinstance(state, dict) else ())):
                torch._dynamo.mark_static_address(tensor)

    def _in_place(self, state: Any) -> Any:
        if not isinstance(state, dict):
            return state
        for name, tensor in state.items():
            if tensor is not self.state[name]:
                self.state[name].copy_(tensor)
        return self.state

    def check_room(self, length: int) -> None:
        """A softmax layer would write past the end of a static cache. Tokens that may be rejected need no room."""
        if self.static_length is None or self.static_length < 0:
            return
        if int(self.seen) + (1 if self.record_past else length) > self.static_length:
            raise RuntimeError(
                f"Static cache is full: it holds {int(self.seen)} of {self.static_length} tokens, and {length} more "
                "were given. Pass a greater `max_cache_len` when the cache is made."
            )

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    def record_drafts(self, lookback: int = 0) -> None:
        self.record_past = self.takes_drafts = True
        self.lookback = lookback

    def stop_recording(self) -> None:
        self.record_past = self.takes_drafts = False
        self.lookback = 0
        self.history.clear()

    def can_crop(self, tokens_to_remove: int) -> bool:
        return 0 <= -int(tokens_to_remove) <= sum(length for *_, length in self.history)

    def check_crop(self, tokens_to_remove: int) -> None:
        if not self.can_crop(tokens_to_remove):
            raise ValueError(
                f"A splat cache cannot crop({tokens_to_remove}): it takes back only a negative count of tokens, seen "
                "since `activate_past_recording()` or the last crop. To reuse a prompt, `copy.deepcopy` its cache."
            )

    def crop(self, tokens_to_remove: int) -> None:
        """Drop the last `-tokens_to_remove` tokens, and make the others permanent."""
        self.check_crop(tokens_to_remove)
        excess = -int(tokens_to_remove)
        while excess:
            state, run, length = self.history.pop()
            # A compiled step may have made that copy, and would overwrite it when it runs again.
            self.state = state if self.static_length is None else self._in_place(state)
            self.seen -= length
            kept = max(length - excess, 0)
            excess = max(excess - length, 0)
            if kept and run is not None:
                self.advance(run, kept)
        while self.history and sum(length for *_, length in self.history[1:]) >= self.lookback:
            del self.history[0]
        if self.marks is not None and tokens_to_remove:
            self.marks = self.marks.cropped(int(self.seen))

    def batch_select_indices(self, indices: Tensor) -> None:
        self.history.clear()
        indices_on = functools.cache(lambda device: torch.as_tensor(indices, device=device))
        if self.state is not None:
            self.state = _mapped(self.state, lambda tensor: tensor[indices_on(tensor.device)])
        if self.marks is not None:
            numbers = torch.arange(len(self.marks.rows), device="cpu")
            self.marks = self.marks.with_rows(numbers[indices_on(numbers.device)].tolist())

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.state is not None:
            rows = len(next(iter(tensors_of(self.state).values())))
            self.batch_select_indices(torch.arange(rows, device="cpu").repeat_interleave(repeats))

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
        if isinstance(stock, QuantizedLayer):
            raise ValueError(
                "A quantized cache would leave the splat layers as they are. For a smaller cache, load the model with "
                "fewer `slots` or in half precision."
            )
        lengths = [layer.max_cache_len for layer in layers if hasattr(layer, "max_cache_len")]
        lengths += [layer.static_length for layer in layers if getattr(layer, "static_length", None)]
        layers[index] = SplatCacheLayer(max(lengths, default=-1 if isinstance(cache, StaticCache) else None))
        layers[index].record_past = getattr(cache, "was_asked_to_record", False)
    return layers[index]


def _splat_layers(cache: Cache | None) -> Iterator[SplatCacheLayer]:
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
    return (layer for layer in layers if getattr(layer, "is_splat", False))


def first_splat_layer(cache: Cache | None) -> SplatCacheLayer | None:
    return next(_splat_layers(cache), None)


def empty_cache(cache: Cache) -> None:
    """Forget every token. In Transformers 5.17, `reset` leaves a dynamic layer its length."""
    for layer in getattr(cache, "self_attention_cache", cache).layers:
        layer.reset()
        if isinstance(layer, DynamicLayer):
            layer.keys = layer.values = None
            layer.is_initialized = False


def _check_other_layers(cache: Cache) -> None:
    for layer in cache.layers:
        if not (hasattr(layer, "crop") and getattr(layer, "is_croppable", True)):
            raise ValueError(f"This cache cannot crop, since it holds a {type(layer).__name__}. Use a dynamic cache.")


def _extend_stock_cache() -> None:
    """Two methods of `Cache` pass a call to each layer in turn, which is not enough. Other caches behave as before."""
    stock_crop, stock_activate = Cache.crop, Cache.activate_past_recording
    if hasattr(stock_crop, "knows_splat_layers"):  # each checkpoint has its own copy of this file
        return

    @functools.wraps(stock_crop)
    def crop(cache: Cache, *args: Any, **kwargs: Any) -> None:
        """Ask before any layer is cropped. A draft model that cannot go back so far will read its text again."""
        (count,) = (*args, *kwargs.values())
        for layer in _splat_layers(cache):
            if getattr(layer, "lookback", 0) and not layer.can_crop(count):
                return empty_cache(cache)
            if hasattr(layer, "check_crop"):  # the layers of a 0.3.0 checkpoint's own code check as they crop
                layer.check_crop(count)
        if count and first_splat_layer(cache) is not None:
            _check_other_layers(cache)
        return stock_crop(cache, *args, **kwargs)

    @functools.wraps(stock_activate)
    def activate_past_recording(cache: Cache, *args: Any, **kwargs: Any) -> None:
        """An empty cache has no splat layer yet that could hear of this."""
        cache.was_asked_to_record = True
        stock_activate(cache, *args, **kwargs)

    crop.knows_splat_layers = True  # type: ignore[attr-defined]
    Cache.crop = crop
    Cache.activate_past_recording = activate_past_recording


_extend_stock_cache()


def cache_among(*values: Any) -> Cache | None:
    """Found by type, since its name and its place differ between hosts and between Transformers versions."""
    return next((value for value in values if isinstance(value, Cache)), None)


def carried_cache(output: Mapping[str, Any]) -> dict[str, Cache]:
    """A model output's cache as a keyword argument of the next call. Its name differs between Transformers versions."""
    return {name: value for name, value in output.items() if isinstance(value, Cache)}


def cache_bytes(cache: Cache) -> int:
    """The bytes of keys, values and states that `cache` holds."""
    tensors: list[Tensor | None] = []
    for layer in cache.layers:
        if getattr(layer, "is_splat", False):
            tensors += tensors_of(layer.state).values()
        else:
            tensors += [getattr(layer, "keys", None), getattr(layer, "values", None)]
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)
