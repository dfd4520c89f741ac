"""Decides which forward passes scale a decoder's budget to their rows.

A row that fits the budget evicts nothing, so training on it would teach the model nothing of its slots or its memory.
The decision travels in the pass's keyword arguments, so a layer that is recomputed for backward gets the same one.
"""

import inspect
from typing import Any

import torch
from torch import nn
from transformers import Cache, PreTrainedConfig

from ..attached.scaled import ScaledPass

SCALED = "splat_scaled"  # the keyword argument


class BudgetScaling:
    """A model has one, which reads its config's `scale_budget` at each pass."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self.config = config
        self.has_reference = False

    def is_on(self, module: nn.Module) -> bool:
        return module.training and self.config.scale_budget and not self.has_reference

    def before_decoder(self, decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A forward pre-hook. Only here can a caller's cache be told from one that the host is about to make."""
        if not self.is_on(decoder):
            return None
        brings_cache = any(isinstance(value, Cache) for value in (*args, *kwargs.values()))
        reads_prompt = kwargs.get("use_cache") and not torch.is_grad_enabled()
        return args, {SCALED: not (brings_cache or reads_prompt)} | kwargs

    def cache_for(self, module: nn.Module, kwargs: dict[str, Any]) -> Any:
        """What a layer gets as its cache. A decoder whose `forward` was called directly has run no hook to decide."""
        cache = kwargs["splat_cache"]
        is_scaled = kwargs.get(SCALED, self.is_on(module) and cache is None)
        return ScaledPass(cache) if is_scaled and self.config.window else cache

    def note_trainer(self) -> None:
        """Learn whether the trainer that has just called `model.train()` compares the model with a reference.

        DPO, KTO and GRPO score the difference from an evaluated model, or from what `generate` wrote. A smaller budget
        would be a part of that difference. Their passes look like any other, so only the caller can tell.
        """
        frame = inspect.currentframe()
        while frame is not None and frame.f_code.co_name != "training_step":
            frame = frame.f_back
        self.has_reference = frame is not None and hasattr(frame.f_locals.get("self"), "ref_model")
