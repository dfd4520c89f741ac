"""Perplexity of a causal language model on windows of tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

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


def token_losses(model: Any, window: Tensor) -> Tensor:
    """The loss of each token of `window` [length] but the first, as [length - 1] on the CPU.

    The model reads the window in one pass, since some rotary scalings depend on the length of the input. Only its head
    runs in pieces, so that length × vocabulary logits never exist at once.
    """
    piece = max(1, LOGITS_BUDGET // model.config.get_text_config().vocab_size)
    window, waiting, losses = window.to(model.device), list[Tensor](), list[Tensor]()

    def next_piece(head: nn.Module, args: tuple[Tensor]) -> Tensor:
        if not losses:
            waiting.extend(args[0][:, :-1].split(piece, dim=1))
        return waiting.pop(0)

    with evaluating(model), model.get_output_embeddings().register_forward_pre_hook(next_piece):
        for targets in window[1:].split(piece):
            # A host may scale or cap its logits, so a later piece goes through `forward` in the place of one token.
            run, tokens = (model.forward, window[:1]) if losses else (model, window)
            logits = run(input_ids=tokens[None], use_cache=False).logits[0].float()
            losses.append(cross_entropy(logits, targets.to(logits.device), reduction="none").cpu())
    return torch.cat(losses)


def perplexity(model: Any, windows: Tensor) -> float:
    """exp of the mean next-token loss over `windows` [count, length], each read from an empty context."""
    if windows.ndim != 2 or not len(windows) or windows.shape[1] < 2:
        raise ValueError(f"Perplexity needs at least one window of two tokens; got shape {tuple(windows.shape)}.")
    return torch.stack([token_losses(model, window) for window in windows]).double().mean().exp().item()
