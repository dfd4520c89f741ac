"""The rivals of the model benchmark: a decoder on SDPA, and the same weights with splat layers attached."""

import copy
import functools
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Cache, LlamaConfig

from ...conversion import convert
from ...evaluation.loading import is_encoder, load_config, load_model
from ...modeling.cache import cache_bytes, carried_cache
from ...modeling.hosts.families import position_limit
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
# The check's prompt reaches this far beyond the window and the slots, and its last few tokens are decoded one by one.
CHECKED_BEYOND, CHECKED_STEPS = 72, 3


def _run(model: Any, tokens: Tensor, cache: dict[str, Cache]) -> tuple[Tensor, dict[str, Cache]]:
    """The last token's logits, and the cache."""
    output = model(tokens, use_cache=True, logits_to_keep=1, **cache)
    return output.logits, carried_cache(output)


class _Model:
    """One model's workloads. Decoding continues the cache that the last prefill of that length left."""

    def __init__(self, model: Any, teacher: Any, converted: Any, batch: int) -> None:
        self.model, self.teacher, self.window, self.batch = model, teacher, converted.window, batch
        beyond = converted.window + converted.slots + CHECKED_BEYOND
        self.checked_length = min(beyond, position_limit(teacher.config) or beyond)
        self.caches: dict[int, dict[str, Cache]] = {}

    def _tokens(self, length: int) -> Tensor:
        generator = torch.Generator().manual_seed(length)
        tokens = torch.randint(self.model.config.vocab_size, (self.batch, length), generator=generator)
        return tokens.to(self.model.device)

    @functools.cached_property
    @torch.no_grad()
    def error(self) -> float:
        """How far decoding is from a prefill, and the model from its teacher within the window."""
        tokens = self._tokens(self.checked_length)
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
    name: str | None, batch: int, device: torch.device, dtype: torch.dtype, longest: int, steps: int
) -> tuple[str, list[Rival]]:
    """A label, a teacher and its conversion, which must hold `longest` tokens and `steps` more.

    A converted checkpoint is timed as it is, beside its host's weights on SDPA. A softmax decoder, or with no name
    one of random weights, gets the default conversion.
    """
    torch.manual_seed(0)
    config = LlamaConfig(**SMOLLM2_135M) if name is None else load_config(name)
    if is_encoder(config) or (host := getattr(config, "backbone_config", config)) is None:
        raise ValueError(f"{name} has no softmax decoder to compare with. Name a decoder, or one converted from it.")
    if (limit := position_limit(host)) is not None and longest + steps > limit:
        raise ValueError(f"{name} has {limit} learned positions. Use --lengths of at most {limit - steps}.")
    teacher = (
        AutoModelForCausalLM.from_config(config) if name is None else load_model(AutoModelForCausalLM, name, "cpu")
    )
    if host is config:
        model = convert(teacher)
    else:
        model, teacher = teacher, AutoModelForCausalLM.from_config(copy.deepcopy(host), attn_implementation="sdpa")
        teacher.load_state_dict({key: weight for key, weight in model.state_dict().items() if ".splat." not in key})
    teacher, model = teacher.to(device, dtype).eval(), model.to(device, dtype).eval()
    label = Path(name).resolve().name if name else "SmolLM2-135M's shape, random weights"
    return f"Converted model: {label}", [
        Rival("SDPA", _Model(teacher, teacher, model.config, batch).prepare, quadratic=True),
        Rival("splat", _Model(model, teacher, model.config, batch).prepare, bool(model.config.softmax_layers)),
    ]
