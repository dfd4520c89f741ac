"""A language model's logits, a piece at a time: those of a whole long row would take more memory than all the rest.

Shapes: B rows, T tokens, D the width that the head reads, V the vocabulary.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..evaluation.perplexity import LOGITS_BUDGET
from .inputs import Batch
from .teacher import mismatch, on_device, outputs


def head_inputs(model: Any, batch: Batch) -> Tensor:
    """What the head reads, [B, T, D]."""
    found: list[Tensor] = []

    def keep(head: Any, args: tuple[Tensor]) -> Tensor:
        found.append(args[0])
        return args[0][:, :1]

    with model.get_output_embeddings().register_forward_pre_hook(keep):
        model(**on_device(model, batch), use_cache=False)
    return found[0]


def log_probabilities(model: Any, states: Tensor) -> Tensor:
    """[1, T, V] for states [1, T, D]. A host may scale or cap its logits, so they take one token's place in a pass."""
    with model.get_output_embeddings().register_forward_pre_hook(lambda head, args: states):
        return outputs(model, {"input_ids": torch.zeros(1, 1, dtype=torch.long)})


def pieces_of(model: Any, per_token: Tensor) -> Iterator[Tensor]:
    """[B, T, ...] as runs [1, ·, ...] whose logits fit the budget."""
    size = max(LOGITS_BUDGET // model.config.get_text_config().vocab_size, 1)
    return iter(per_token.flatten(0, 1).unsqueeze(0).split(size, dim=1))


def divergence(model: Any, student: Tensor, teacher: Tensor, scale: float) -> Tensor:
    """`scale` times the mean KL divergence between what the frozen head makes of two states [B, T, D].

    Each piece's gradient is worked out at once, so that backward keeps no logits.
    """
    tokens = student.shape[0] * student.shape[1]
    losses: list[Tensor] = []
    slopes: list[Tensor] = []
    for own, wanted in zip(pieces_of(model, student.detach()), pieces_of(model, teacher), strict=True):
        with torch.no_grad():
            target = log_probabilities(model, wanted)
        own.requires_grad_()
        loss = mismatch(log_probabilities(model, own), target, {}) * (scale * own.shape[1] / tokens)
        slopes += torch.autograd.grad(loss, own)
        losses.append(loss.detach())
    along = (student.float() * torch.cat(slopes, dim=1).view(student.shape)).sum()
    return torch.stack(losses).sum().to(along.device) + (along - along.detach())


def next_token_losses(model: Any, states: Tensor, ids: Tensor) -> Tensor:
    """The loss of each token of `ids` [1, T] but the first, as [1, T − 1] on the CPU."""
    losses = []
    for own, wanted in zip(pieces_of(model, states[:, :-1]), pieces_of(model, ids[:, 1:]), strict=True):
        found = log_probabilities(model, own)
        losses.append(-found.gather(2, wanted.to(found.device).unsqueeze(2)).squeeze(2).cpu())
    return torch.cat(losses, dim=1)
