"""Where tokens are: padding, packed documents, positions and rotation. Nothing here waits for the device.

Shapes: B batch, T tokens. A document starts at a live token whose position is 0.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .scan import decay_factor


def check_mask(attention_mask: Tensor, x: Tensor) -> None:
    if attention_mask.ndim != 2 or attention_mask.shape[0] != x.shape[0] or attention_mask.shape[1] < x.shape[1]:
        raise ValueError(
            f"attention_mask has shape {tuple(attention_mask.shape)} for {x.shape[0]} rows of {x.shape[1]} tokens. "
            "Pass [batch, cached + new tokens] with 1 for a live token, and mark packed documents with position_ids."
        )


def live_tokens(attention_mask: Tensor | None, x: Tensor) -> Tensor | None:
    """Which tokens of x [B, T, ·] are live, from a mask of any dtype whose last T columns are theirs."""
    if attention_mask is None:
        return None
    check_mask(attention_mask, x)
    return attention_mask[:, attention_mask.shape[1] - x.shape[1] :] != 0


def zero_padding(x: Tensor, live: Tensor | None) -> Tensor:
    """x [B, T, ·] with zeros at padded tokens, whatever they held."""
    return x if live is None else torch.where(live.unsqueeze(-1), x, 0)


def document_starts(position_ids: Tensor | None, live: Tensor | None, x: Tensor) -> Tensor | None:
    """Bool [B, T], or None when no positions are given."""
    if position_ids is None:
        return None
    if position_ids.ndim != 2 or position_ids.shape[1] != x.shape[1] or position_ids.shape[0] not in (1, x.shape[0]):
        raise ValueError(f"position_ids has shape {tuple(position_ids.shape)}. Pass {tuple(x.shape[:2])}.")
    starts = (position_ids == 0).expand(x.shape[:2])
    return starts if live is None else starts & live


def previous_tokens(
    x: Tensor, live: Tensor | None, starts: Tensor | None, carried: Tensor | None
) -> tuple[Tensor, Tensor]:
    """For each token of x [B, T, W], the live token before it in its document, or zeros.

    `carried` [B, 1, W] is the last live token of an earlier call. Its successor is returned as well.
    """
    x = pad(x, (0, 0, 1, 0)) if carried is None else torch.cat([carried.to(x.dtype), x], dim=1)
    if live is not None:
        latest = (pad(live, (1, 0)) * torch.arange(x.shape[1], device=x.device)).cummax(dim=1).values
        x = x.gather(1, latest.unsqueeze(-1).expand(x.shape))
    return zero_padding(x[:, :-1], None if starts is None else ~starts), x[:, -1:].clone()


def next_tokens(x: Tensor, live: Tensor | None, starts: Tensor | None) -> Tensor:
    """For each token of x [B, T, W], the live token after it in its document, or zeros."""
    followers = zero_padding(x, None if starts is None else ~starts)
    return previous_tokens(followers.flip(1), None if live is None else live.flip(1), None, None)[0].flip(1)


def rotary_frequencies(width: int, theta: float, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The angle per position of each of the width / 2 planes."""
    return theta ** (-torch.arange(width // 2, device=device, dtype=dtype) / (width // 2))


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Turn plane i of x [..., W], spanned by channels i and i + W/2, by angles [..., W/2]."""
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


def window_shares(positions: Tensor, centres: Tensor, widths: Tensor) -> Tensor:
    """How each of `positions` [...] divides itself among Gaussian windows, whose centres and σ are [..., M]."""
    bells = decay_factor(-0.5 * ((positions.unsqueeze(-1) - centres) / widths).square())
    return bells / bells.sum(dim=-1, keepdim=True).clamp_min(1e-9)
