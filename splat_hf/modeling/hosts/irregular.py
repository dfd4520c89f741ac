"""Restates an irregular host's attention in the terms of the splat layer, which knows only Llama's and BERT's.

Shapes: B batch, Hq query heads, T tokens, D head width, R turned features.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function, sdpa_mask

from ...ops.attend import UNSEEN, Read, Softmax, by_distance, scores_of
from ...ops.layout import Layout
from ..attached.layer import HostCall
from .mask import QUERY_BLOCK, LazyMask
from .sites import Site


def keep_stock_attention(tower: Any) -> None:
    """Give a config of its own to a tower that is not converted but shares the host's, as Seamless's for speech do."""
    shared, own = tower.config, copy.copy(tower.config)
    own._attn_implementation_internal = "sdpa" if tower._supports_sdpa else "eager"
    for module in tower.modules():
        if getattr(module, "config", None) is shared:
            module.config = own


def share_bias_table(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook for T5's first layer, which would build a bias for each pair and hand it to the later ones.

    They get `HostCall.bias` in its place. Every distance beyond `relative_attention_max_distance` has the same bias.
    """
    reach = module.relative_attention_max_distance
    table = module.compute_bias(1, 2 * reach + 1, device=args[0].device, past_seen_tokens=reach)
    return args, kwargs | {"position_bias": table[0, :, 0]}


def bias_block(bias: Tensor, mask: LazyMask, queries: slice, keys: slice) -> Tensor:
    """The bias [1, Hq, queries, keys], from a table by distance or from the host's own bias for each pair."""
    if bias.ndim > 2:
        return bias[..., queries, keys]
    query, key = (torch.arange(part.start, part.stop, device=bias.device) for part in (queries, keys))
    return by_distance(bias, key + mask.arguments["kv_offset"] - mask.offset - query[:, None])[None]


def hand_on_positions(trunk: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook. A host with rotary on several axes does not tell its layers of those positions."""
    positions = kwargs.get("position_ids")
    return None if positions is None else (args, kwargs | {"splat_positions": positions})


def mask_of_all(query: Tensor, key: Tensor, causal: bool) -> LazyMask:
    """For a host that makes no mask, since its input has no padding."""
    return LazyMask(
        batch_size=len(query),
        q_length=query.shape[2],
        kv_length=key.shape[2],
        kv_offset=0,
        mask_function=causal_mask_function if causal else bidirectional_mask_function,
        allow_is_causal_skip=causal,
        allow_is_bidirectional_skip=not causal,
        device=query.device,
    )


class _Placed(Layout):
    """A layout whose tokens are turned by other positions than those that mark its documents: an image's repeat."""

    def __init__(self, layout: Layout, places: Tensor) -> None:
        vars(self).update(vars(layout), shared={})
        self.base, self.given, self.positions = layout, places, layout.compact_row(places)

    def part(self, rows: Any = slice(None), tokens: slice = slice(None)) -> Layout:
        return _Placed(self.base.part(rows, tokens), self.given[rows if len(self.given) > 1 else slice(None), tokens])


def regular_call(
    site: Site,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: LazyMask,
    positions: Tensor | None,
    softmax: Softmax,
    given: dict[str, Any],
) -> tuple[Tensor, Tensor, HostCall]:
    """The host's query and key, and what else it passed, to the arguments of the layer."""
    layout, extra = mask.layout(query.device, positions), None
    if (sinks := given.get("s_aux")) is not None:
        extra = value.new_zeros(()).expand_as(query), sinks.float()[:, None, None].expand(*query.shape[:3], 1)
    elif site.stack.causal and layout.length > 1 and not mask.arguments.get("allow_is_causal_skip", True):
        extra = _read_ahead(query, key, value, mask, softmax)
    call = HostCall(layout, softmax, cache=given.get("splat_cache"), bias=given.get("position_bias"), extra=extra)
    call = call._replace(padding_attends=site.stack.reads == "audio")
    if site.embedding is None or not site.stack.causal:
        return query, key, call
    # The layer takes one position's rotation off a token. So a token that has it on all axes is left with none.
    places = given.get("splat_positions", positions)
    if places is None or places is not positions:
        base = layout
        layout = base.once("placed", lambda: _Placed(base, _last_axis(places, mask, key)))
    rotary = layout.once(("rotary", site.embedding), lambda: site.rotary(query))
    if site.stack.interleaved:
        query, key = (in_halves(x, len(rotary.frequencies)) for x in (query, key))
    return query, key, call._replace(layout=layout, rotary=rotary)


def _last_axis(places: Tensor | None, mask: LazyMask, key: Tensor) -> Tensor:
    """[B or 1, T]. A host that tells of no positions counts its columns."""
    if places is None:
        return mask.offset + torch.arange(key.shape[2], device=key.device).unsqueeze(0)
    return (places[-1] if places.ndim == 3 else places).to(key.device)


def in_halves(x: Tensor, width: int) -> Tensor:
    """Reorder the first `width` features from planes of neighbours to Llama's, which pair i with i + width / 2."""
    return torch.cat([x[..., 0:width:2], x[..., 1:width:2], x[..., width:]], dim=-1)


def _read_ahead(query: Tensor, key: Tensor, value: Tensor, mask: LazyMask, softmax: Softmax) -> Read | None:
    """Each query's read of the later tokens that it may see, such as the rest of its image, if there are any."""
    length, groups, device = query.shape[2], query.shape[1] // key.shape[1], mask.arguments["device"]
    offset = int(mask.offset)
    row, token = torch.arange(len(query), device=device)[:, None], torch.arange(length, device=device)
    sees_next = mask.arguments["mask_function"](row, row[:1] * 0, offset + token[None, :-1], offset + token[None, 1:])
    ends = token[:-1][~sees_next.any(dim=0)].tolist()  # no query up to one of these sees beyond it
    if len(ends) == length - 1:
        return None
    output, log_total = torch.zeros_like(query), query.new_full((*query.shape[:3], 1), UNSEEN, dtype=torch.float32)
    arguments = mask.arguments | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    for before, last in zip([-1, *ends], [*ends, length - 1], strict=True):
        for start in range(before + 1, last, QUERY_BLOCK):
            queries, keys = slice(start, min(start + QUERY_BLOCK, last)), slice(start, last + 1)
            sizes = {"q_length": queries.stop - start, "kv_length": keys.stop - start, "kv_offset": offset + start}
            visible = sdpa_mask(attention_mask=mask.live, q_offset=offset + start, **arguments | sizes)
            k, v = (x[:, :, keys].nan_to_num().repeat_interleave(groups, dim=1) for x in (key, value))
            scores = torch.where(visible.triu(1).to(k.device), scores_of(query[:, :, queries], k, softmax), UNSEEN)
            output[:, :, queries] = scores.softmax(dim=-1).to(v.dtype) @ v
            log_total[:, :, queries] = scores.logsumexp(dim=-1, keepdim=True)
    return output, log_total
