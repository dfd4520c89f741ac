"""The attention function that a converted host calls in place of its own, and the hook that feeds it."""

import zlib
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import Cache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ...ops.attend import UNSEEN, Softmax, scores_of
from ...ops.rotary import turn
from ..attached.layer import HostCall
from ..cache import state_layer
from .mask import LazyMask
from .sites import runs_splat

# The registries are global, and a process may hold checkpoints that carry different versions of this code.
IMPLEMENTATION = f"splat_{zlib.crc32(__name__.encode()):08x}"


def divert(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook that takes the cache and the rotary angles from the host, and hands them to the splat layer.

    The host would append to the cache itself. Scores and addresses need vectors that hold no position.
    """
    if not runs_splat(module):
        return None
    if module.config._attn_implementation != IMPLEMENTATION:
        raise ValueError(
            f"The backbone's attention was switched to {module.config._attn_implementation!r}, which would turn splat "
            "off. Call `set_attn_implementation` on the Splat model itself."
        )
    # Found by type, since its name differs between hosts and between Transformers versions.
    cache = None
    for value in (*args, *kwargs.values()):
        if isinstance(value, Cache):
            cache = value
    args = tuple(None if isinstance(value, Cache) else value for value in args)
    kwargs = {name: None if isinstance(value, Cache) else value for name, value in kwargs.items()}
    kwargs["splat_cache"] = None if cache is None else state_layer(cache, module.splat_site.layer)
    kwargs["splat_angles"] = angles = kwargs.get("position_embeddings")
    if angles is not None:
        kwargs["position_embeddings"] = torch.ones_like(angles[0]), torch.zeros_like(angles[1])
    return args, kwargs


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Query [B, Hq, T, D], key and value [B, H, T, D] to the output [B, T, Hq, D] and, if eager, the weights."""
    if not isinstance(attention_mask, LazyMask):
        raise ValueError(
            "A converted model takes a 2-D attention_mask, not a 4-D one. "
            "To pack documents into a row, restart position_ids at 0 for each."
        )
    softmax = Softmax(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap, dropout)
    position_ids = kwargs.get("position_ids") if module.is_causal else None
    if not runs_splat(module):
        return softmax_attention(module, query, key, value, attention_mask, position_ids, softmax)
    site, layout, rotary = module.splat_site, attention_mask.layout(query.device, position_ids), None
    if (angles := kwargs["splat_angles"]) is not None:
        rotary = layout.once("rotary", lambda: site.rotary(query))
        angles = layout.once("angles", lambda: (angles[0], angles[1] * rotary.frequencies.sign().to(angles[1].dtype)))

    def teacher() -> Tensor:
        turned = [
            x if angles is None else turn(x, angles[0].unsqueeze(1), angles[1].unsqueeze(1)) for x in (query, key)
        ]
        return softmax_attention(module, turned[0], turned[1], value, attention_mask, position_ids, softmax)[
            0
        ].transpose(1, 2)

    layer = module.splat if isinstance(site.mode, str) else site.mode
    output = layer(query, key, value, HostCall(layout, softmax, rotary, kwargs["splat_cache"], teacher, angles))
    return output.transpose(1, 2).contiguous(), None


def softmax_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: LazyMask, positions: Tensor | None, softmax: Softmax
) -> tuple[Tensor, Tensor | None]:
    """The host's own attention. SDPA has no soft cap, so a capped layer is always written out."""
    eager, groups = module.splat_site.kernel == "eager", query.shape[1] // key.shape[1]
    fused, outputs, weights = not eager and softmax.softcap is None, [], None
    for queries, keys, visible in mask.blocks(positions, fused, whole=eager):
        q, k, v = query[:, :, queries], key[:, :, keys], value[:, :, keys]
        visible = visible if visible is None else visible.to(query.device)
        if fused:
            outputs += sdpa_attention_forward(module, q, k, v, visible, softmax.dropout, softmax.scaling)[:1]
            continue
        assert visible is not None
        scores = torch.where(visible, scores_of(q, k.repeat_interleave(groups, dim=1), softmax), UNSEEN)
        weights = scores.softmax(dim=-1).to(value.dtype)
        output = nn.functional.dropout(weights, softmax.dropout) @ v.repeat_interleave(groups, dim=1)
        outputs.append(output.transpose(1, 2).contiguous())
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1), weights if eager else None


def lazy_mask(**arguments: Any) -> LazyMask:
    return LazyMask(**arguments)


AttentionInterface.register(IMPLEMENTATION, attention)
AttentionMaskInterface.register(IMPLEMENTATION, lazy_mask)
