"""The hooks on a host's decoder that run `turns` around each call."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from ..cache import cache_among
from ..marks import Marks
from ..pieces import has_media
from ..turns import (
    check_turn,
    current_marks,
    keep_rope_deltas,
    needs_check,
    note_turn,
    remembered_mask,
    restore_rope_deltas,
)
from .mask import Earlier, LazyMask, check_mask
from .sites import attention_modules, runs_splat


def tokens_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """A call's embeddings or ids."""
    return next((x for x in (kwargs.get("inputs_embeds"), *args[:1], kwargs.get("input_ids")) if x is not None), None)


def _cache_after(kwargs: dict[str, Any], output: Any) -> Cache | None:
    """The cache that a call was given, or else the one that it made."""
    return cache_among(*kwargs.values(), *(output.values() if isinstance(output, dict) else output))


def _mask_in(kwargs: dict[str, Any]) -> Tensor | None:
    """The 2-D mask. A wrapper may have made one for each type of layer already."""
    mask = kwargs.get("attention_mask")
    mask = next(iter(mask.values())) if isinstance(mask, dict) else mask
    return mask.live if isinstance(mask, LazyMask) else mask


def before_turn(trunk: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tokens, cache = tokens_of(args, kwargs), cache_among(*args, *kwargs.values())
    if tokens is None or cache is None or torch.compiler.is_compiling():
        return None
    mask = _mask_in(kwargs)
    check_turn(trunk, cache, mask, tokens)
    if needs_check(cache):
        _check_as_the_layers_would(trunk, cache, mask, tokens.shape[1])
    added: dict[str, Any] = {}
    if len(args) < 2 and kwargs.get("attention_mask") is None:
        added["attention_mask"] = remembered_mask(cache, tokens)
    if kwargs.get("position_ids") is not None and (marks := current_marks(cache)) is not None:
        added["splat_earlier"] = earlier_of(marks)
    return args, kwargs | {name: value for name, value in added.items() if value is not None}


def _check_as_the_layers_would(trunk: nn.Module, cache: Cache, mask: Tensor | None, length: int) -> None:
    """A splat layer refuses these too, but by then an earlier layer has taken the tokens."""
    if mask is not None:
        check_mask(mask, int(cache.get_seq_length()), length)
    layers = getattr(cache, "self_attention_cache", cache).layers
    for module in attention_modules(trunk):
        if hasattr(module.splat, "check_budget") and runs_splat(module) and module.splat_site.layer < len(layers):
            module.splat.check_budget(getattr(layers[module.splat_site.layer], "state", None))


def earlier_of(marks: Marks) -> Earlier:
    lasts = (row.last_position(marks.seen) for row in marks.rows)
    starts = (row.last_start() for row in marks.rows)
    return Earlier([-1 if x is None else x for x in lasts], [x.column if x and x.position else 0 for x in starts])


def after_turn(trunk: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    if not torch.compiler.is_compiling() and (tokens := kwargs.get("splat_ids", tokens_of(args, kwargs))) is not None:
        note_turn(trunk, _cache_after(kwargs, output), tokens, _mask_in(kwargs), kwargs.get("position_ids"))


def hand_on_ids(wrapper: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook. A wrapper gives its language model embeddings, even of a call that is only text."""
    if torch.compiler.is_compiling() or kwargs.get("input_ids") is None or has_media(kwargs):
        return None
    return args, kwargs | {"splat_ids": kwargs["input_ids"]}


def carry_rope_deltas(holder: nn.Module) -> None:
    """Make the `rope_deltas` that this module keeps on itself travel with each cache."""
    holder.register_forward_pre_hook(_restore_deltas, with_kwargs=True)
    holder.register_forward_hook(_keep_deltas, with_kwargs=True)


def _restore_deltas(holder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """`generate` has worked out a new conversation's own already, and then gives the positions."""
    cache = cache_among(*kwargs.values())
    if not torch.compiler.is_compiling() and (kwargs.get("position_ids") is None or current_marks(cache)):
        restore_rope_deltas(holder, cache)


def _keep_deltas(holder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    keep_rope_deltas(holder, _cache_after(kwargs, output))
