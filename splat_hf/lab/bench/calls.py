"""A whole model's workloads, through the calls that users make: `generate` for a decoder, `forward` for an encoder.

A long pass is too dear to spend on warming up or checking. Both are done on a short input, and decoding continues the
cache that the prefill left. The teacher runs with the matmuls that a Splat model picks for itself.
"""

import copy
import functools
import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import Cache, LogitsProcessor, LogitsProcessorList

from ...modeling.cache import cache_bytes, carried_cache
from ...modeling.hosts.families import position_limit
from ...modeling.matmul import wide_matmuls
from .measure import DECODED, Meter, Workload, clock, relative_error

# The first tokens after a prompt are not timed: `generate` reads one as a prompt, and a CUDA graph takes two to record.
LEAD_IN = 3
# How many positions decoding needs beyond its prompt.
DECODE_ROOM = LEAD_IN + DECODED + 1
# The checked prompt reaches this far beyond the first eviction, and its last few tokens are read one by one.
CHECKED_BEYOND, CHECKED_STEPS = 72, 3
SHORT = 8  # tokens


class Stopwatch(LogitsProcessor):
    """Times the steps after the lead-in as one span, and keeps the latest logits."""

    def __init__(self) -> None:
        self.calls, self.times = 0, list[float]()

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self.calls, self.logits = self.calls + 1, scores
        if self.calls in (LEAD_IN, LEAD_IN + DECODED):
            self.times.append(clock(scores.device))
        return scores


class Calls:
    """What decoders and encoders share. `model` may be the `teacher` itself."""

    def __init__(self, model: Any, teacher: Any) -> None:
        self.model, self.teacher = model, teacher

    def tokens(self, batch: int, length: int) -> Tensor:
        generator = torch.Generator().manual_seed(length)
        return torch.randint(self.teacher.config.vocab_size, (batch, length), generator=generator).to(self.model.device)

    def output(self, model: Any, tokens: Tensor) -> Tensor:
        raise NotImplementedError

    def loss(self, tokens: Tensor) -> Tensor:
        raise NotImplementedError

    @torch.no_grad()
    def short_error(self) -> float:
        """How far the model is from its teacher within the window."""
        if not (window := getattr(self.model.config, "window", SHORT)):
            return 0.0
        tokens = self.tokens(1, min(window, position_limit(self.teacher.config) or window))
        return relative_error(self.output(self.model, tokens), self.output(self.teacher, tokens))

    def flops(self, module: Any) -> int:
        """Of one token in the weights of a part of the teacher: the work that would be left if attention were free."""
        with torch.no_grad(), Meter(attention=False) as meter:
            module(self.tokens(1, SHORT))
        return meter.flops // SHORT

    @functools.cached_property
    def measures(self) -> tuple[float, int, int]:
        """The error on a short input, which also warms the model up, and a token's FLOPs in the trunk and in all."""
        return self.short_error(), self.flops(self.teacher.base_model), self.flops(self.teacher)

    def check(self, result: Tensor) -> float:
        return self.measures[0] if result.isfinite().all() else math.inf

    def train(self, length: int, batch: int) -> Workload:
        def backward(loss: Tensor) -> None:
            loss.backward()
            self.model.zero_grad()

        tokens = self.tokens(batch, length)
        return Workload(lambda: self.loss(tokens), self.check, backward, flops=3 * tokens.numel() * self.measures[2])

    def prepare(self, task: str, length: int, batch: int) -> Workload:
        return getattr(self, task)(length, batch)


class EncoderCalls(Calls):
    def output(self, model: Any, tokens: Tensor) -> Tensor:
        with wide_matmuls(model) if model is self.teacher else nullcontext():
            return model(tokens, attention_mask=torch.ones_like(tokens)).last_hidden_state  # a tokenizer gives a mask

    def loss(self, tokens: Tensor) -> Tensor:
        return self.output(self.model, tokens)[..., 0].float().mean()

    def prefill(self, length: int, batch: int) -> Workload:
        tokens = self.tokens(batch, length)
        return Workload(lambda: self.output(self.model, tokens), self.check, flops=tokens.numel() * self.measures[1])


class CompiledEncoderCalls(EncoderCalls):
    """Checked against the same model uncompiled, at the timed shape: another shape would be another compilation."""

    def prefill(self, length: int, batch: int) -> Workload:
        tokens, compiled = self.tokens(batch, length), torch.compile(self.model, dynamic=False)

        @torch.no_grad()
        def check(states: Tensor) -> float:
            return max(self.check(states), relative_error(states, self.output(self.model, tokens)))

        return super().prefill(length, batch)._replace(forward=lambda: self.output(compiled, tokens), check=check)


class DecoderCalls(Calls):
    def __init__(self, model: Any, teacher: Any) -> None:
        super().__init__(model, teacher)
        self.caches: dict[int, dict[str, Cache]] = {}  # of each length's last prefill, as a keyword of `generate`

    def output(self, model: Any, tokens: Tensor, **cache: Cache) -> Tensor:
        return model(tokens, use_cache=True, logits_to_keep=1, **cache).logits[:, -1]

    def loss(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, labels=tokens, use_cache=False).loss

    @torch.no_grad()
    def short_error(self) -> float:
        """And how far its steps are from one pass, on a prompt that outgrows the slots."""
        if self.model.config.model_type != "splat":
            return super().short_error()
        options = self.model.config.attached_options()
        beyond = options.exact() + options.block() + CHECKED_BEYOND
        tokens = self.tokens(1, min(beyond, position_limit(self.teacher.config) or beyond))
        cache = carried_cache(self.model(tokens[:, :-CHECKED_STEPS], use_cache=True, logits_to_keep=1))
        steps = [self.output(self.model, token, **cache) for token in tokens[:, -CHECKED_STEPS:].split(1, dim=1)]
        return max(super().short_error(), relative_error(steps[-1], self.output(self.model, tokens)))

    def generate(self, tokens: Tensor, count: int, **options: Any) -> tuple[Any, Stopwatch]:
        watch = Stopwatch()
        options |= {"max_new_tokens": count, "return_dict_in_generate": True, "attention_mask": torch.ones_like(tokens)}
        with nullcontext() if self.model.config.model_type == "splat" else wide_matmuls(self.model):
            return self.model.generate(tokens, logits_processor=LogitsProcessorList([watch]), **options), watch

    def prefill(self, length: int, batch: int) -> Workload:
        tokens, static = self.tokens(batch, length), self.model.generation_config.cache_implementation == "static"

        def forward() -> Tensor:
            self.caches.pop(length, None)
            output, watch = self.generate(tokens, 1, **{"max_cache_len": length + DECODE_ROOM} if static else {})
            self.caches[length] = carried_cache(output)
            return watch.logits

        def held() -> int:
            return cache_bytes(*self.caches[length].values())

        return Workload(forward, self.check, cache_bytes=held, flops=tokens.numel() * self.measures[1])

    def decode(self, length: int, batch: int) -> Workload:
        """Each row starts from a copy of one prompt's cache, and a token of its own."""
        if length not in self.caches:
            self.prefill(length, 1).forward()
        tokens, last = self.tokens(batch, length + 1), dict[str, Any]()

        def prompt(rows: int) -> dict[str, Cache]:
            return {name: repeat_first_row(cache, rows, tokens.device) for name, cache in self.caches[length].items()}

        def forward() -> Tensor:
            cache = prompt(batch)
            output, watch = self.generate(tokens, LEAD_IN + DECODED, cache_implementation=None, **cache)
            last.update(read=output.sequences[:1, length:-1], times=watch.times, held=cache_bytes(*cache.values()))
            return watch.logits

        @torch.no_grad()
        def check(logits: Tensor) -> float:
            at_once = self.output(self.model, last["read"], **prompt(1))
            return max(self.check(logits), relative_error(logits[:1], at_once))

        def seconds() -> float:
            return last["times"][1] - last["times"][0]

        return Workload(forward, check, None, lambda: last["held"], batch * DECODED * self.measures[2], seconds)


def repeat_first_row(cache: Cache, rows: int, device: torch.device) -> Cache:
    """A new cache, laid out as if that many rows had been read into it."""
    cache = copy.deepcopy(cache)
    cache.reorder_cache(torch.zeros(rows, dtype=torch.long, device=device))
    if cache.is_compileable:  # a CUDA graph may write only to tensors that are marked so
        for leaf in tree_leaves([vars(layer) for layer in cache.layers]):
            if isinstance(leaf, Tensor):
                torch._dynamo.mark_static_address(leaf)
    return cache
