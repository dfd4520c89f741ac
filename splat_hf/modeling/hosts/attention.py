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
from .irregular import bias_block, document_positions, mask_of_all, regular_call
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
    caches = [value for value in (*args, *kwargs.values()) if isinstance(value, Cache)]
    args = tuple(None if isinstance(value, Cache) else value for value in args)
    kwargs = {name: None if isinstance(value, Cache) else value for name, value in kwargs.items()}
    kwargs["splat_cache"] = state_layer(caches[0], module.splat_site.layer) if caches else None
    if module.splat_site.stack.path:  # only: irregular
        return args, kwargs  # it keeps its angles, and `regular_call` undoes them
    kwargs["splat_angles"] = kwargs.get("position_embeddings")
    if (angles := kwargs["splat_angles"]) is not None:  # only: not tabled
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
    site = module.splat_site
    if attention_mask is None and site.stack.path:  # only: irregular
        attention_mask = mask_of_all(query, key, site.stack.causal and not site.cross)
    if not isinstance(attention_mask, LazyMask):
        raise ValueError(
            "A converted model takes a 2-D attention_mask, not a 4-D one. "
            "To pack documents into a row, restart position_ids at 0 for each."
        )
    softmax = Softmax(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap, dropout)
    if site.stack.path:  # only: irregular
        return _irregular_attention(module, query, key, value, attention_mask, softmax, kwargs)
    position_ids = kwargs.get("position_ids") if site.stack.causal else None
    if not runs_splat(module):
        return softmax_attention(module, query, key, value, attention_mask, position_ids, softmax)
    layout, rotary, angles = attention_mask.layout(query.device, position_ids), None, kwargs["splat_angles"]
    if angles is not None:  # only: not tabled
        rotary = layout.once("rotary", lambda: site.rotary(query))
        angles = layout.once("angles", lambda: (angles[0], angles[1] * rotary.frequencies.sign().to(angles[1].dtype)))

    def teacher() -> Tensor:
        q, k = (x if angles is None else turn(x, angles[0].unsqueeze(1), angles[1].unsqueeze(1)) for x in (query, key))
        return softmax_attention(module, q, k, value, attention_mask, position_ids, softmax)[0].transpose(1, 2)

    layer = module.splat if isinstance(site.mode, str) else site.mode
    output = layer(query, key, value, HostCall(layout, softmax, rotary, kwargs["splat_cache"], teacher, angles))
    return output.transpose(1, 2).contiguous(), None


def _irregular_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: LazyMask, softmax: Softmax, given: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    site, terms = module.splat_site, {"bias": given.get("position_bias"), "sinks": given.get("s_aux")}
    positions = document_positions(given) if site.stack.causal and not site.cross else None

    def exact() -> tuple[Tensor, Tensor | None]:
        return softmax_attention(module, query, key, value, mask, positions, softmax, **terms)

    if not runs_splat(module):
        return exact()
    *vectors, call = regular_call(site, query, key, value, mask, positions, softmax, given)
    layer = module.splat if isinstance(site.mode, str) else site.mode
    output = layer(*vectors, value, call._replace(teacher=lambda: exact()[0].transpose(1, 2)))
    return output.transpose(1, 2).contiguous(), None


def softmax_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: LazyMask,
    positions: Tensor | None,
    softmax: Softmax,
    bias: Tensor | None = None,  # only: irregular
    sinks: Tensor | None = None,  # only: irregular
) -> tuple[Tensor, Tensor | None]:
    """The host's own attention. SDPA has no soft cap or learned sink, so a layer with either is always written out."""
    site, groups = module.splat_site, query.shape[1] // key.shape[1]
    eager, options = site.kernel == "eager", {"is_causal": site.stack.causal and not site.cross}
    fused, outputs, weights = not eager and softmax.softcap is None, [], None
    fused = fused and sinks is None  # only: irregular
    for queries, keys, visible in mask.blocks(positions, fused, whole=eager):
        q, k, v = query[:, :, queries], key[:, :, keys], value[:, :, keys]
        visible = visible if visible is None else visible.to(query.device)
        if bias is not None:  # only: irregular
            options["position_bias"] = bias_block(bias, mask, queries, keys)
        if fused:
            outputs += sdpa_attention_forward(module, q, k, v, visible, softmax.dropout, softmax.scaling, **options)[:1]
            continue
        assert visible is not None
        scores = scores_of(q, k.repeat_interleave(groups, dim=1), softmax)
        scores = scores if bias is None else scores + options["position_bias"]  # only: irregular
        scores = torch.where(visible, scores, UNSEEN)
        weights = scores.softmax(dim=-1).to(value.dtype)
        if sinks is not None:  # only: irregular
            weights = weights * (scores.logsumexp(dim=-1, keepdim=True) - sinks[:, None, None]).sigmoid().to(weights)
        output = nn.functional.dropout(weights, softmax.dropout) @ v.repeat_interleave(groups, dim=1)
        outputs.append(output.transpose(1, 2).contiguous())
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1), weights if eager else None


AttentionInterface.register(IMPLEMENTATION, attention)
AttentionMaskInterface.register(IMPLEMENTATION, LazyMask)
