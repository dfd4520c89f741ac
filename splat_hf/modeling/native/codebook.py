"""What the layers that own codebooks share."""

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


def check_input(x: Tensor, hidden_size: int) -> None:
    if x.ndim != 3 or x.shape[-1] != hidden_size or x.shape[1] == 0:
        raise ValueError(f"Expected [batch, length ≥ 1, hidden_size={hidden_size}], but got {tuple(x.shape)}.")


def split_tokens(x: Tensor | None, span: int, length: int) -> list:
    """x [B, T, ...] in spans of `span` tokens. None stays None in every span."""
    if x is None or length <= span:
        return [x] * -(-length // span)
    return list(x.split(span, dim=1))


def join_tokens(spans: list[Tensor]) -> Tensor:
    return spans[0] if len(spans) == 1 else torch.cat(spans, dim=1)
