"""The rivals of the model benchmark: a decoder on SDPA, and the same weights with splat layers attached."""

import functools
import importlib.util
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Cache, LlamaConfig

from ...evaluation.loading import is_encoder, load_config, load_model
from ...modeling.cache import cache_bytes, carried_cache
from .measure import Rival, Workload, relative_error

SMOLLM2_135M: dict[str, Any] = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
# The check's prompt reaches this far beyond the window, and its last few tokens are decoded one by one.
CHECKED_BEYOND, CHECKED_STEPS = 72, 3


def load_teacher(name: str | None, device: torch.device, dtype: torch.dtype) -> tuple[Any, str, dict[str, Any]]:
    """The softmax decoder to convert, its label, and the options to convert it with.

    With no name it has random weights. A converted checkpoint gives its host's weights and its own options.
    """
    if name is None:
        torch.manual_seed(0)
        teacher = AutoModelForCausalLM.from_config(LlamaConfig(**SMOLLM2_135M), attn_implementation="sdpa")
        return teacher.to(device, dtype).eval(), "SmolLM2-135M's shape, random weights", {}
    config, options = load_config(name), {}
    if is_encoder(config) or getattr(config, "backbone_config", config) is None:
        raise ValueError(f"{name} has no softmax decoder to compare with. Name a decoder, or one converted from it.")
    teacher = load_model(AutoModelForCausalLM, name, "cpu")
    if config.model_type == "splat":
        options = vars(config.attached_options())
        weights = {key: weight for key, weight in teacher.state_dict().items() if ".splat." not in key}
        teacher = AutoModelForCausalLM.from_config(config.backbone_config, attn_implementation="sdpa")
        teacher.load_state_dict(weights)
    return teacher.to(device, dtype).eval(), Path(name).resolve().name, options


def _run(model: Any, tokens: Tensor, cache: dict[str, Cache]) -> tuple[Tensor, dict[str, Cache]]:
    """The last token's logits, and the cache."""
    output = model(tokens, use_cache=True, logits_to_keep=1, **cache)
    return output.logits, carried_cache(output)


class _Model:
    """One model's workloads. Decoding continues the cache that the last prefill of that length left."""

    def __init__(self, model: Any, teacher: Any, window: int, batch: int) -> None:
        self.model, self.teacher, self.window, self.batch = model, teacher, window, batch
        self.caches: dict[int, dict[str, Cache]] = {}

    def _tokens(self, length: int) -> Tensor:
        generator = torch.Generator().manual_seed(length)
        tokens = torch.randint(self.model.config.vocab_size, (self.batch, length), generator=generator)
        return tokens.to(self.model.device)

    @functools.cached_property
    @torch.no_grad()
    def error(self) -> float:
        """How far decoding is from a prefill, and the model from its teacher within the window."""
        tokens = self._tokens(self.window + CHECKED_BEYOND)
        logits, cache = _run(self.model, tokens[:, :-CHECKED_STEPS], {})
        for token in tokens[:, -CHECKED_STEPS:].split(1, dim=1):
            logits, cache = _run(self.model, token, cache)
        errors = [relative_error(logits, _run(self.model, tokens, {})[0])]
        if self.window and self.model is not self.teacher:
            ours, theirs = (_run(model, tokens[:, : self.window], {})[0] for model in (self.model, self.teacher))
            errors.append(relative_error(ours, theirs))
        return max(errors)

    def _check(self, result: Tensor) -> float:
        return self.error if result.isfinite().all() else math.inf

    def prepare(self, task: str, length: int) -> Workload:
        tokens = self._tokens(length)

        def prefill() -> Tensor:
            self.caches.pop(length, None)
            logits, self.caches[length] = _run(self.model, tokens, {})
            return logits

        def backward(loss: Tensor) -> None:
            loss.backward()
            self.model.zero_grad()

        if task == "train":
            return Workload(lambda: self.model(tokens, labels=tokens, use_cache=False).loss, self._check, backward)
        if task == "prefill":
            return Workload(prefill, self._check, cache_bytes=lambda: cache_bytes(*self.caches[length].values()))
        if length not in self.caches:
            with torch.no_grad():
                prefill()
        cache = self.caches.pop(length)
        return Workload(lambda: _run(self.model, tokens[:, -1:], cache)[0], self._check)


def model_rivals(
    teacher: Any, convert: Callable[..., Any], options: dict[str, Any], batch: int, accelerated: bool
) -> list[Rival]:
    """The teacher, then its conversions with no softmax layer and with those of `options` (or else a quarter)."""
    pure = convert(teacher, **options | {"softmax_layers": []})
    hybrid = convert(teacher, **options | {"softmax_layers": options.get("softmax_layers") or None})

    def rival(name: str, model: Any, **traits: Any) -> Rival:
        return Rival(name, _Model(model, teacher, pure.config.window, batch).prepare, **traits)

    rivals = [rival("SDPA", teacher, quadratic=True), rival("splat", pure)]
    if kept := len(hybrid.config.softmax_layers):
        rivals.append(rival(f"splat, {kept} softmax", hybrid, quadratic=True))
    if not accelerated:  # a control: what the feed-forward's pieces gain with no splat layer at all
        control = convert(teacher, **options | {"softmax_layers": range(teacher.config.num_hidden_layers)})
        rivals.append(rival("SDPA, in pieces", control, quadratic=True, tasks=("prefill",)))
    if accelerated and importlib.util.find_spec("triton"):
        rivals.append(rival("splat, Triton", pure, triton=True, floor_of="splat"))
    return rivals
