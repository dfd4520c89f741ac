"""What the layers that own codebooks share."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from transformers import initialization


class CodebookLayer(nn.Module):
    """A module with `anchors` [codebooks, K, D]: a parameter when trained, a saved buffer when frozen."""

    anchors: Tensor

    def __init__(self, shape: tuple[int, int, int], trained: bool) -> None:
        super().__init__()
        if trained:
            self.anchors = nn.Parameter(torch.empty(shape))
        else:
            self.register_buffer("anchors", torch.empty(shape))

    def reset_splat_parameters(self) -> None:
        """Initialise this module's own tensors, except those that Transformers has already loaded."""
        initialization.copy_(self.anchors, normalize(torch.randn_like(self.anchors, dtype=torch.float32), dim=-1))


def optional_parameter(wanted: bool, *shape: int) -> nn.Parameter | None:
    return nn.Parameter(torch.empty(shape)) if wanted else None


def are_plain(*projections: nn.Module) -> bool:
    """Whether these may act on other rows than tokens. An adapter may not: it can hold a bias, or dropout."""
    return all(type(projection) is nn.Linear for projection in projections)


def check_input(x: Tensor, hidden_size: int) -> None:
    if x.ndim != 3 or x.shape[-1] != hidden_size or x.shape[1] == 0:
        raise ValueError(f"Expected [batch, length ≥ 1, hidden_size={hidden_size}], but got {tuple(x.shape)}.")


def refuse_open_length(x: Tensor, block: str) -> None:  # only: decoder
    if torch.compiler.is_exporting() and isinstance(x.shape[1], torch.SymInt):
        raise ValueError(f"{block} solves chunk after chunk, so it cannot be exported with a dynamic length.")


def split_tokens(span: int, x: Tensor, *others: Tensor | None) -> list[tuple]:
    """Tensors [B, T, ...] in spans of `span` tokens, as one tuple a span. None stays None in every span."""
    if torch.compiler.is_exporting() or x.shape[1] <= span:
        return [(x, *others)]
    count = -(-x.shape[1] // span)
    return list(zip(*([None] * count if t is None else t.split(span, dim=1) for t in (x, *others)), strict=True))


def join_tokens(spans: Iterator[Tensor], length: int) -> Tensor:
    """Spans [B, ·, ...] of `length` tokens in all. Without gradients each is dropped as soon as it is copied."""
    first = next(spans)
    if first.shape[1] == length:
        return first
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return torch.cat([first, *spans], dim=1)
    joined, end = first.new_empty(len(first), length, *first.shape[2:]), 0
    for span in itertools.chain([first], spans):
        joined[:, end : (end := end + span.shape[1])] = span
    return joined
