"""Perplexity of a causal language model on windows of tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import Cache

from ..modeling.cache import carried_cache

LOGITS_BUDGET = 2**26  # elements held at once: 256 MiB in fp32


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn dropout and gradients off, then give every module its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def perplexity(model: Any, windows: Tensor) -> float:
    """exp of the mean next-token loss over `windows` [count, length], each read from an empty context.

    A long window goes through the cache in pieces, so its length × vocabulary logits never exist at once.
    """
    if windows.ndim != 2 or not len(windows) or windows.shape[1] < 2:
        raise ValueError(f"Perplexity needs at least one window of two tokens; got shape {tuple(windows.shape)}.")
    piece = max(1, LOGITS_BUDGET // model.config.get_text_config().vocab_size)
    total = torch.zeros((), dtype=torch.float64)
    with evaluating(model):
        for window in windows.to(model.device):
            carried: dict[str, Cache] = {}
            for inputs, targets in zip(window[:-1].split(piece), window[1:].split(piece), strict=True):
                output = model(input_ids=inputs[None], use_cache=len(window) - 1 > piece, **carried)
                carried = carried_cache(output)
                logits = output.logits[0].float()
                total += cross_entropy(logits, targets.to(logits.device), reduction="sum").item()
    return (total / windows[:, 1:].numel()).exp().item()
