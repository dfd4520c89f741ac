"""The host's own full attention, for those of an encoder's queries that do not go through the splat layer.

Shapes: B batch, Hq query heads, T tokens, D head width, N queries, M keys.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ...ops.attend import by_distance, hiding, plain_attend
from ...ops.layout import Layout, take
from ...ops.rotary import turn
from .layer import HostCall


def read_short_rows(query: Tensor, key: Tensor, value: Tensor, call: HostCall, most: int) -> tuple[Tensor, Tensor]:
    """Full attention [B, Hq, T, D], and the tokens [B, 1, T, 1] that take it: those of rows with at most `most` live.

    Only a row's first `most` live tokens are read, so a long input adds a fixed cost. Padding takes it too, if the
    whole batch is that short.
    """
    live, order, places = _arrangement(call.layout, key)
    is_short_row = live.sum(dim=1, keepdim=True) <= most
    is_short_batch = torch.ones_like(live).sum(dim=1, keepdim=True) <= most  # as a tensor, for a graph's sake
    takes = ((live & is_short_row) | is_short_batch)[:, None, :, None]
    first = order[:, torch.arange(_at_most(call.layout.length, most), device=key.device)]
    output = _attend_among(query, key, value, call, first, first)
    return take(output, places.clamp_max(most - 1)), takes


def read_from_padding(query: Tensor, key: Tensor, value: Tensor, call: HostCall) -> Tensor:
    """Full attention [B, Hq, T, D] that is right at the padding, and says nothing of the live tokens."""
    _, order, places = _arrangement(call.layout, key)
    facts = call.layout.facts()
    shortest = min(facts.live_counts) if facts and facts.live_counts else 0  # no row's padding comes before this
    output = _attend_among(query, key, value, call, order[:, shortest:], order)
    return take(output, (places - shortest).clamp_min(0))


def live_tokens(layout: Layout, key: Tensor) -> Tensor:
    """Which tokens are no padding, [B, T]."""
    return key.new_ones(key.shape[0], layout.length, dtype=torch.bool) if layout.live is None else layout.live


def _at_most(length: int, most: int) -> int:
    """The smaller of the two. An exporter would put conditions on such a size, unless it is read from a tensor."""
    if not torch.compiler.is_exporting():
        return min(length, most)
    size: Any = torch.ones(length, dtype=torch.long, device="cpu").sum().clamp_max(most).item()
    torch._check(size >= 1)
    return size


def _arrangement(layout: Layout, key: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each [B, T]: which tokens are live, the tokens with the live ones first, and each token's place among those."""
    live = live_tokens(layout, key)
    if layout.order is None or layout.places is None:
        tokens = torch.arange(layout.length, device=key.device).expand_as(live)
        return live, tokens, tokens
    return live, layout.order, layout.places


def _attend_among(query: Tensor, key: Tensor, value: Tensor, call: HostCall, queries: Tensor, keys: Tensor) -> Tensor:
    """What the tokens `queries` [B, N] read from the live ones among the tokens `keys` [B, M], as [B, Hq, N, D]."""
    if call.angles is not None:
        cos, sin = (x.unsqueeze(1) for x in call.angles)
        query = turn(query, cos, sin)
        key = turn(key, cos, sin)
    live = live_tokens(call.layout, key)
    query = take(query, queries)
    query = torch.where(live.gather(1, queries)[:, None, :, None] | query.isfinite(), query, 0)  # padding may be NaN
    visible = live.gather(1, keys)
    key, value = (torch.where(visible[:, None, :, None], take(x, keys), 0) for x in (key, value.to(key.dtype)))
    if key.shape[1] < query.shape[1]:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    is_first = torch.arange(keys.shape[1], device=keys.device) == 0  # always seen, so that no softmax is empty
    bias = hiding((visible | is_first)[:, None, None], query)
    if call.bias is not None:
        bias = bias + by_distance(call.bias, keys[:, None] - queries[:, :, None]).transpose(0, 1)
    softmax = call.softmax
    if softmax.softcap is not None or torch.compiler.is_exporting():
        return plain_attend(query, key, value, bias, softmax)[0]
    return scaled_dot_product_attention(query, key, value, bias.to(query.dtype), softmax.dropout, scale=softmax.scaling)
