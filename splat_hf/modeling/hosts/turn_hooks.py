"""The hooks on a host's decoder that run `turns` around each call."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from ..marks import Marks
from ..turns import check_turn, current_marks, keep_rope_deltas, mask_of, note_turn, restore_rope_deltas
from .mask import Earlier, LazyMask


def tokens_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """A call's embeddings or ids."""
    return next((x for x in (kwargs.get("inputs_embeds"), *args[:1], kwargs.get("input_ids")) if x is not None), None)


def _cache_among(*values: Any) -> Cache | None:
    return next((value for value in values if isinstance(value, Cache)), None)


def _cache_after(kwargs: dict[str, Any], output: Any) -> Cache | None:
    """The cache that a call was given, or else the one that it made."""
    return _cache_among(*kwargs.values(), *(output.values() if isinstance(output, dict) else output))


def _mask_in(kwargs: dict[str, Any]) -> Tensor | None:
    """The 2-D mask. A wrapper may have made one for each type of layer already."""
    mask = kwargs.get("attention_mask")
    mask = next(iter(mask.values())) if isinstance(mask, dict) else mask
    return mask.live if isinstance(mask, LazyMask) else mask


def before_turn(trunk: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tokens, cache = tokens_of(args, kwargs), _cache_among(*args, *kwargs.values())
    if tokens is None or cache is None or torch.compiler.is_compiling():
        return None
    check_turn(trunk, cache, _mask_in(kwargs), tokens.shape[1])
    if (marks := current_marks(cache)) is None or len(marks.rows) != len(tokens):
        return None
    added: dict[str, Any] = {}
    if len(args) < 2 and kwargs.get("attention_mask") is None and any(row.padding for row in marks.rows):
        added["attention_mask"] = mask_of(marks, tokens.shape[1], tokens.device)  # cached padding stays padding
    if kwargs.get("position_ids") is not None:
        added["splat_earlier"] = earlier_of(marks)
    return args, kwargs | added


def earlier_of(marks: Marks) -> Earlier:
    lasts = (row.last_position(marks.seen) for row in marks.rows)
    starts = (row.last_start() for row in marks.rows)
    return Earlier([-1 if x is None else x for x in lasts], [x.column if x and x.position else 0 for x in starts])


def after_turn(trunk: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    if not torch.compiler.is_compiling() and (tokens := tokens_of(args, kwargs)) is not None:
        note_turn(trunk, _cache_after(kwargs, output), tokens, _mask_in(kwargs), kwargs.get("position_ids"))


def carry_rope_deltas(holder: nn.Module) -> None:
    """Make the `rope_deltas` that this module keeps on itself travel with each cache."""
    holder.register_forward_pre_hook(_restore_deltas, with_kwargs=True)
    holder.register_forward_hook(_keep_deltas, with_kwargs=True)


def _restore_deltas(holder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """`generate` has worked out a new conversation's own already, and then gives the positions."""
    cache = _cache_among(*kwargs.values())
    if not torch.compiler.is_compiling() and (kwargs.get("position_ids") is None or current_marks(cache)):
        restore_rope_deltas(holder, cache)


def _keep_deltas(holder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    keep_rope_deltas(holder, _cache_after(kwargs, output))
