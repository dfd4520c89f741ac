"""The attention function that a converted host calls in place of its own, and the hook that feeds it."""

import zlib
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import Cache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ...ops.attend import UNSEEN, Softmax, scores_of
from ...ops.rotary import Angles, Rotary, turn
from ..attached.layer import HostCall
from ..cache import SplatCacheLayer, state_layer
from .irregular import bias_block, mask_of_all, regular_call
from .mask import NOT_2D, LazyMask, document_positions
from .scaling import SCALED
from .sites import runs_splat

# The registries are global, and a process may hold checkpoints that carry different versions of this code.
IMPLEMENTATION = f"splat_{zlib.crc32(__name__.encode()):08x}"


def divert(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook that takes the cache from the host, which would append to it, for the splat layer.

    It takes an encoder's rotary angles too, since that layer rotates only what its window reads.
    """
    if not runs_splat(module):
        return None
    if module.config._attn_implementation != IMPLEMENTATION:
        raise ValueError(
            f"The backbone's attention was switched to {module.config._attn_implementation!r}, which would turn splat "
            "off. Call `set_attn_implementation` on the Splat model itself."
        )
    # Found by type, since its name and its place differ between hosts and between Transformers versions.
    kwargs = kwargs | {"splat_cache": None}
    for name, value in kwargs.items():
        if isinstance(value, Cache):
            kwargs[name] = None
            kwargs["splat_cache"] = state_layer(value, module.splat_site.layer)
    for place, value in enumerate(args):
        if isinstance(value, Cache):
            args = (*args[:place], None, *args[place + 1 :])
            kwargs["splat_cache"] = state_layer(value, module.splat_site.layer)
    if (module.training or SCALED in kwargs) and module.splat_site.scaling is not None:
        kwargs["splat_cache"] = module.splat_site.scaling.cache_for(module, kwargs)
    if module.splat_site.stack.path:  # only: irregular
        return args, kwargs
    kwargs["splat_angles"] = None if module.splat_site.stack.causal else kwargs.get("position_embeddings")
    if (angles := kwargs["splat_angles"]) is not None:  # only: not tabled
        kwargs["position_embeddings"] = torch.ones_like(angles[0]), torch.zeros_like(angles[1])
    return args, kwargs


def read_marks(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A forward pre-hook that learns the padding and the documents before the layers run, so that none waits."""
    if torch.compiler.is_compiling():
        return
    arguments = (*args, *kwargs.values())
    states = next(value for value in arguments if isinstance(value, Tensor))
    for mask in (value for value in arguments if isinstance(value, LazyMask)):
        mask.earlier = kwargs.get("splat_earlier")
        mask.layout(states.device, document_positions(kwargs)).facts()
        mask.is_padded()


def _is_better_eager(module: Any, cache: SplatCacheLayer | None) -> bool:
    """A decoder's layer decides by counts on the host, so a compiler leaves it out of its graph where it can."""
    if torch.compiler.is_exporting() or not (runs_splat(module) and hasattr(module.splat, "budget")):
        return False
    return (cache is None or cache.step is None) and _may_break_graph()


@torch.compiler.assume_constant_result
def _may_break_graph() -> bool:
    """False under `fullgraph=True`, of which torch has no public sign."""
    return not torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().one_graph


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
    if torch.compiler.is_compiling() and _is_better_eager(module, kwargs.get("splat_cache")):
        return _eager_attention(module, query, key, value, attention_mask, dropout, scaling, softcap, **kwargs)
    site = module.splat_site
    if attention_mask is None and site.stack.path:  # only: irregular
        attention_mask = mask_of_all(query, key, site.stack.causal and not site.cross)
    if not isinstance(attention_mask, LazyMask):
        raise ValueError(NOT_2D)
    attention_mask.earlier = kwargs.get("splat_earlier")
    softmax = Softmax(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap, dropout)
    if site.stack.path:  # only: irregular
        return _irregular_attention(module, query, key, value, attention_mask, softmax, kwargs)
    position_ids = kwargs.get("position_ids") if site.stack.causal else None
    if not runs_splat(module):
        return softmax_attention(module, query, key, value, attention_mask, position_ids, softmax)
    layout = attention_mask.layout(query.device, position_ids)
    rotary = None if site.embedding is None else layout.once("rotary", lambda: site.rotary(query))
    angles = None
    if rotary is not None and kwargs["splat_angles"] is not None:
        angles = layout.once("angles", lambda: _for_turning(kwargs["splat_angles"], rotary))

    def teacher(keys: Tensor = key, values: Tensor = value) -> Tensor:
        queries = query
        if angles is not None:
            cos, sin = (x.unsqueeze(1) for x in angles)
            queries = turn(query, cos, sin)
            keys = turn(keys, cos, sin)
        output, _ = softmax_attention(module, queries, keys, values, attention_mask, position_ids, softmax)
        return output.transpose(1, 2)

    layer = module.splat if isinstance(site.mode, str) else site.mode
    output = layer(query, key, value, HostCall(layout, softmax, rotary, kwargs["splat_cache"], teacher, angles))
    return output.transpose(1, 2).contiguous(), None


_eager_attention = torch.compiler.disable(attention)


def _for_turning(host_angles: Angles, rotary: Rotary) -> Angles:
    """The angles that were taken from an encoder's host, in the form of `turn`."""
    cos, sin = host_angles
    return cos, sin * rotary.frequencies.sign().to(sin.dtype)


def _irregular_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: LazyMask, softmax: Softmax, given: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    site, terms = module.splat_site, {"bias": given.get("position_bias"), "sinks": given.get("s_aux")}
    positions = document_positions(given) if site.stack.causal and not site.cross else None
    if not runs_splat(module):
        return softmax_attention(module, query, key, value, mask, positions, softmax, **terms)
    query, key, call = regular_call(site, query, key, value, mask, positions, softmax, given)

    def teacher(keys: Tensor = key, values: Tensor = value) -> Tensor:
        return softmax_attention(module, query, keys, values, mask, positions, softmax, **terms)[0].transpose(1, 2)

    layer = module.splat if isinstance(site.mode, str) else site.mode
    output = layer(query, key, value, call._replace(teacher=teacher))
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
