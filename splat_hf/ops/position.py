"""Where tokens are: padding, packed documents, positions and rotation. Nothing here waits for the device.

Shapes: B batch, T tokens. A document starts at each live token whose position does not follow on from the one before.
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


def check_columns(attention_mask: Tensor, cached: int, length: int) -> None:
    if attention_mask.shape[1] != cached + length:
        raise ValueError(
            f"attention_mask has {attention_mask.shape[1]} columns for {cached} cached and {length} new tokens. "
            "Pass one column for each of them."
        )


def zero_padding(x: Tensor, live: Tensor | None) -> Tensor:
    """x [B, T, ·] with zeros at padded tokens, whatever they held."""
    return x if live is None else torch.where(live.unsqueeze(-1), x, 0)


def _latest_live(live: Tensor) -> Tensor:
    """[B, T + 1]: before each token and after the last, 1 + the index of the latest live token, or 0."""
    return (pad(live, (1, 0)) * torch.arange(live.shape[1] + 1, device=live.device)).cummax(dim=1).values


def next_positions(position_ids: Tensor | None, live: Tensor | None, x: Tensor, carried: Tensor | None) -> Tensor:
    """[B, T + 1, 2]: before each token of x and after the last, the lowest and highest position that would follow on.

    The two differ after padding, which positions may skip or count. `carried` [B, 1, 2] ends an earlier call's result.
    """
    batch, length = x.shape[:2]
    first = x.new_zeros(batch, 1, 2, dtype=torch.long) if carried is None else carried
    columns = torch.arange(length + 1, device=x.device).unsqueeze(-1)
    if position_ids is None:
        return first + (columns if live is None else columns - pad((~live).cumsum(dim=1).unsqueeze(-1), (0, 1, 1, 0)))
    if position_ids.ndim != 2 or position_ids.shape[1] != length or position_ids.shape[0] not in (1, batch):
        raise ValueError(f"position_ids has shape {tuple(position_ids.shape)}. Pass {(batch, length)}.")
    bounds = torch.cat([first, (position_ids.long() + 1).unsqueeze(-1).expand(batch, -1, 2)], dim=1)
    if live is None:
        return bounds
    latest = _latest_live(live).unsqueeze(-1)
    return bounds.gather(1, latest.expand(bounds.shape)) + pad(columns - latest, (1, 0))


def document_starts(
    position_ids: Tensor | None, live: Tensor | None, x: Tensor, bounds: Tensor | None = None
) -> Tensor | None:
    """Bool [B, T], or None when no positions are given. A call that continues another brings its `next_positions`."""
    if position_ids is None:
        return None
    lowest, highest = (next_positions(position_ids, live, x, None) if bounds is None else bounds)[:, :-1].unbind(-1)
    starts = (position_ids < lowest) | (position_ids > highest)
    return starts if live is None else starts & live


def previous_tokens(
    x: Tensor, live: Tensor | None, starts: Tensor | None, carried: Tensor | None
) -> tuple[Tensor, Tensor]:
    """For each token of x [B, T, W], the live token before it in its document, or zeros.

    `carried` [B, 1, W] is the last live token of an earlier call. Its successor is returned as well.
    """
    x = pad(x, (0, 0, 1, 0)) if carried is None else torch.cat([carried.to(x.dtype), x], dim=1)
    if live is not None:
        x = x.gather(1, _latest_live(live).unsqueeze(-1).expand(x.shape))
    return zero_padding(x[:, :-1], None if starts is None else ~starts), x[:, -1:].clone()


def neighbour_indices(x: Tensor, live: Tensor | None, starts: Tensor | None) -> Tensor:
    """[B, T, 2]: where the live tokens before and after each token of x [B, T, ·] are in its document, or -1."""
    numbers = torch.arange(1, x.shape[1] + 1, device=x.device).expand(x.shape[:2]).unsqueeze(-1)
    followers = zero_padding(numbers, None if starts is None else ~starts)
    after = previous_tokens(followers.flip(1), None if live is None else live.flip(1), None, None)[0].flip(1)
    return torch.cat([previous_tokens(numbers, live, starts, None)[0], after], dim=-1) - 1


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
