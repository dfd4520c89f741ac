"""The attention function that a converted host calls in place of its own, and the hook that feeds it."""

import inspect
import zlib
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import Cache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ...ops.window import Softmax
from ..attached.layer import HostCall
from ..cache import state_layer
from .mask import LazyMask

# The registries are global, and a process may hold checkpoints that carry different versions of this code.
IMPLEMENTATION = f"splat_{zlib.crc32(__name__.encode()):08x}"


def attention_modules(model: nn.Module) -> list[Any]:
    """The modules that dispatch through Transformers' attention interface, in layer order."""
    return [
        module
        for module in model.modules()
        if "ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(type(module).forward).__code__.co_names
    ]


def divert_cache(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook. The host would append to the cache itself, and never show it to an attention function."""
    if module.splat is None:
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
    kwargs["splat_cache"] = None if cache is None else state_layer(cache, module.splat_index)
    kwargs["splat_rotary"] = kwargs.get("position_embeddings")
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
    teacher = partial(softmax_attention, module, query, key, value, attention_mask, position_ids, softmax)
    if module.splat is None:
        return teacher()
    layout = attention_mask.layout(query, position_ids)
    call = HostCall(layout, softmax, kwargs["splat_rotary"], kwargs["splat_cache"], teacher)
    return module.splat(query, key, value, call).transpose(1, 2).contiguous(), None


def softmax_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: LazyMask,
    position_ids: Tensor | None,
    softmax: Softmax,
) -> tuple[Tensor, Tensor | None]:
    """The host's own attention. SDPA has no soft cap, so a capped layer is always eager."""
    fused = module.softmax_kernel == "sdpa" and softmax.softcap is None
    visible = mask.dense(position_ids, may_skip=fused)
    visible = None if visible is None else visible.to(query.device)
    if fused:
        return sdpa_attention_forward(
            module, query, key, value, visible, dropout=softmax.dropout, scaling=softmax.scaling
        )
    groups = query.shape[1] // key.shape[1]
    scores = query @ key.repeat_interleave(groups, dim=1).mT * softmax.scaling
    if softmax.softcap is not None:
        scores = torch.tanh(scores / softmax.softcap) * softmax.softcap
    weights = torch.where(visible, scores, torch.finfo(scores.dtype).min)  # type: ignore[arg-type]
    weights = weights.softmax(dim=-1, dtype=torch.promote_types(scores.dtype, torch.float32)).to(value.dtype)
    output = nn.functional.dropout(weights, softmax.dropout) @ value.repeat_interleave(groups, dim=1)
    return output.transpose(1, 2).contiguous(), weights


def lazy_mask(**arguments: Any) -> LazyMask:
    return LazyMask(**arguments)


AttentionInterface.register(IMPLEMENTATION, attention)
AttentionMaskInterface.register(IMPLEMENTATION, lazy_mask)
