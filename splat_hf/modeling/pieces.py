"""A long input goes through a generating model in pieces, since a host's activations grow with the tokens of a call.

This is done in `forward`, so it serves every route: a first or a later turn, any cache, beams, drafts and adapters.
"""

import functools
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .cache import cache_among, carried_cache, first_splat_layer

CPU_PIECE, DEVICE_PIECE = 1024, 16384  # tokens
# The arguments that have an entry for each new token, and the axis on which they have it.
TOKEN_AXES = {"input_ids": 1, "inputs_embeds": 1, "position_ids": -1, "token_type_ids": -1, "mm_token_type_ids": -1}
WHOLE_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")
MEDIA_IDS = ("image_token_id", "video_token_id", "audio_token_id")


def reading_in_pieces(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def in_pieces(model: Any, *args: Any, **given: Any) -> Any:
        if len(args) == 1 and "input_ids" not in given:
            return in_pieces(model, input_ids=args[0], **given)
        ends = [] if args or torch.compiler.is_compiling() else _piece_ends(model, given)
        if len(ends) < 2:
            return forward(model, *args, **given)
        caches = carried_cache(given)
        for first, end in pairwise([0, *ends[:-1]]):
            piece = _piece(given, first, end, ends[-1]) | {"logits_to_keep": 1, "return_dict": True}
            caches = carried_cache(forward(model, **piece | caches))
            _settle(*caches.values())
        return forward(model, **_piece(given, ends[-2], ends[-1], ends[-1]) | caches)

    return in_pieces


def _piece_ends(model: Any, given: dict[str, Any]) -> list[int]:
    """Where the pieces end. The first holds all images and sounds, and the last all tokens whose logits are wanted."""
    tokens = given.get("input_ids") if given.get("inputs_embeds") is None else given["inputs_embeds"]
    if tokens is None:
        return []
    length = tokens.shape[1]
    size = CPU_PIECE if tokens.is_cpu else DEVICE_PIECE
    if length <= size or not _may_split(model, given, length):
        return []
    first_end = max(size, _media_end(model, given, length), _switch_length(model.config))
    if not _are_known_ids(model, given.get("input_ids"), first_end):
        return []
    ends = range(first_end, length - given["logits_to_keep"] + 1, size)
    return [*ends, length]


def _are_known_ids(model: Any, ids: Tensor | None, first: int) -> bool:
    """Whether the embedding takes every id from column `first` on, and so no later piece would fail."""
    size = model.config.get_text_config(decoder=True).vocab_size
    return ids is None or bool(((ids[:, first:] >= 0) & (ids[:, first:] < size)).all())


def _may_split(model: Any, given: dict[str, Any], length: int) -> bool:
    """Whether pieces give what was asked for. A call that will be refused stays whole, and so changes nothing."""
    wanted, mask = given.get("logits_to_keep"), given.get("attention_mask")
    cache = cache_among(*given.values())
    if torch.is_grad_enabled() or type(wanted) is not int or not wanted or given.get("labels") is not None:
        return False
    if any(given.get(name, getattr(model.config, name, False)) for name in WHOLE_OUTPUTS):
        return False
    if given.get("use_cache") is False or (cache is None and not given.get("use_cache")):
        return False
    if mask is not None and given.get("position_ids") is None and hasattr(model.base_model, "rope_deltas"):
        return False  # Qwen2.5-VL would make a later piece's positions for the whole mask
    total = length + (0 if cache is None else int(cache.get_seq_length()))
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] >= total):
        return False
    limits = [getattr(module, "splat_limit", total) for module in model.modules()]
    if (layer := first_splat_layer(cache)) is not None and layer.get_max_length() > 0:
        limits.append(layer.get_max_length() + wanted - 1)
    return total <= min(limits) and not _stretches_softmax(model.config)


def _rotary_settings(config: Any) -> dict[str, Any]:
    return getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}


def _stretches_softmax(config: Any) -> bool:
    """Dynamic rotary scaling follows the length of the whole call, in the layers that are still the host's."""
    is_dynamic = "dynamic" in str(_rotary_settings(config))
    return is_dynamic and len(config.splat_layers) < config.get_text_config(decoder=True).num_hidden_layers


def _switch_length(config: Any) -> int:
    """Longrope has other angles for a call that reaches beyond the original length, so the first piece must."""
    settings = _rotary_settings(config)
    return settings["original_max_position_embeddings"] + 1 if settings.get("rope_type") == "longrope" else 0


def _is_shared(name: str, value: Any) -> bool:
    """Whether an argument is for every piece. Any other that holds data is an image, a sound or their sizes."""
    holds_data = value.ndim > 0 if isinstance(value, Tensor) else isinstance(value, dict | list | tuple)
    return name == "attention_mask" or not holds_data


def has_media(given: dict[str, Any]) -> bool:
    return not all(name in TOKEN_AXES or _is_shared(name, value) or not len(value) for name, value in given.items())


def _media_end(model: Any, given: dict[str, Any], length: int) -> int:
    if not has_media(given):
        return 0
    ids = [x for x in (getattr(model.config, name, None) for name in MEDIA_IDS) if x is not None]
    if not ids or given.get("input_ids") is None:
        return length
    columns = torch.isin(given["input_ids"], given["input_ids"].new_tensor(ids)).any(dim=0).nonzero()
    return int(columns[-1]) + 1 if len(columns) else length


def _piece(given: dict[str, Any], first: int, end: int, length: int) -> dict[str, Any]:
    piece = {name: value for name, value in given.items() if not first or _is_shared(name, value)}
    for name, axis in TOKEN_AXES.items():
        if (value := given.get(name)) is not None:
            piece[name] = value.narrow(axis, value.shape[axis] - length + first, end - first)
    is_static = any(cache.is_compileable for cache in carried_cache(given).values())
    if (mask := given.get("attention_mask")) is not None and not is_static:
        piece["attention_mask"] = mask[:, : mask.shape[1] - length + end]
    return piece


def _settle(cache: Any) -> None:
    """A cache that records for drafts would keep all that it needs to read each piece again."""
    layer = first_splat_layer(cache)
    if layer is not None and layer.takes_drafts:
        cache.crop(0)
