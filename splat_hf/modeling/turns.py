"""Keeps a call that continues a cache in agreement with the calls that filled it.

`check_turn` runs before any layer has changed, and `note_turn` after all have. A compiler traces neither.

Shapes: B rows, T new tokens.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import Cache

from ..ops.layout import is_readable
from .cache import first_splat_layer
from .marks import Marks, Row, Runs


def adapted_modules(model: nn.Module) -> list[Any]:
    """The modules on which peft has put adapters."""
    return [module for module in model.modules() if "_active_adapter" in vars(module)]


def adapters_in_use(module: Any) -> list[str]:
    return [] if module.disable_adapters else getattr(module, "merged_adapters", None) or module.active_adapters


def active_adapters(model: nn.Module) -> str:
    """The names and scales of the adapters that now take part in the model's function."""
    active = set()
    for module in adapted_modules(model):
        hooks = (getattr(hook, "keywords", {}) for hook in reversed(module._forward_pre_hooks.values()))
        if by_row := next((given["adapter_names"] for given in hooks if "adapter_names" in given), None):
            return f"adapter_names={list(by_row)}"  # peft hands this argument of a call to its layers by such hooks
        scales = getattr(module, "scaling", None) or {}
        active |= {f"{name} (scale {scales[name]:g})" if name in scales else name for name in adapters_in_use(module)}
    return ", ".join(sorted(active))


def current_marks(cache: Cache | None) -> Marks | None:
    """None if the cache is empty, or took tokens that were not noted, as under `torch.compile`."""
    layer = first_splat_layer(cache)
    if layer is None or layer.marks is None or layer.marks.seen != int(layer.seen):
        return None
    return layer.marks


def padding_in(mask: Tensor, columns: int) -> list[Runs]:
    """Each row's runs of padding among its first columns."""
    changes = pad((mask[:, :columns] == 0).to(torch.int8), (1, 1)).diff(dim=1).nonzero().tolist()
    runs: list[list[tuple[int, int]]] = [[] for _ in mask]
    for (row, first), (_, end) in zip(changes[::2], changes[1::2], strict=True):
        runs[row].append((first, end))
    return [tuple(own) for own in runs]


def remembered_mask(cache: Cache | None, tokens: Tensor) -> Tensor | None:
    """For a call that gives no mask: that of the cached tokens, if some are padding, and of these live ones."""
    marks = None if torch.compiler.is_compiling() else current_marks(cache)
    if marks is None or not any(row.padding for row in marks.rows):
        return None
    mask = torch.ones(len(marks.rows), marks.seen + tokens.shape[1], dtype=torch.bool, device="cpu")
    for index, row in enumerate(marks.rows):
        for first, end in row.padding:
            mask[index, first:end] = False
    return mask.to(tokens.device)


def disagreeing_row(marks: Marks, mask: Tensor | None) -> int | None:
    """The first row whose cached tokens the mask pads otherwise than they were read. No mask pads none."""
    if not marks.knows_padding:
        return None
    given = [()] * len(marks.rows) if mask is None else padding_in(mask, marks.seen)
    pairs = enumerate(zip(marks.rows, given, strict=False))
    return next((index for index, (row, padding) in pairs if row.padding != padding), None)


def needs_check(cache: Cache | None) -> bool:
    """Not in a trace, and not in the steps of a generation, which follow from its first call."""
    layer = None if torch.compiler.is_compiling() else first_splat_layer(cache)
    return layer is not None and not (layer.generation is not None and layer.generation.has_begun)


def check_turn(trunk: nn.Module, cache: Cache | None, mask: Tensor | None, tokens: Tensor) -> None:
    """Refuse new tokens that one plain pass over the whole conversation would treat otherwise."""
    rows, length = tokens.shape[:2]
    if not torch.compiler.is_compiling() and (layer := first_splat_layer(cache)) is not None:
        layer.check_room(length)
    if not needs_check(cache) or (marks := current_marks(cache)) is None:
        return
    if rows != len(marks.rows):
        raise ValueError(f"This cache holds {len(marks.rows)} row(s), and the call has {rows}. Pass as many.")
    check_adapters(trunk, marks)
    if mask is not None and mask.ndim == 2 and mask.shape[1] >= marks.seen + length:
        check_padding(marks, mask)


def check_padding(marks: Marks, mask: Tensor | None) -> None:
    if (row := disagreeing_row(marks, mask)) is not None:
        runs = ", ".join(f"{first} to {end - 1}" for first, end in marks.rows[row].padding) or "none"
        raise ValueError(
            f"attention_mask has changed for cached tokens of row {row}, whose columns of padding are: {runs}. A "
            "splat state cannot unread a token. Mask just those columns, or start from an empty cache."
        )


def check_adapters(trunk: nn.Module, marks: Marks) -> None:
    if (adapters := active_adapters(trunk)) != marks.adapters:
        raise ValueError(
            f"This cache was filled with other adapters: {marks.adapters or 'none'}, and now {adapters or 'none'}. "
            "Switch back, or start from an empty cache."
        )


def note_turn(
    trunk: nn.Module, cache: Cache | None, tokens: Tensor, mask: Tensor | None, positions: Tensor | None
) -> None:
    """Note the tokens that the cache has just taken, unless that is done. They are ids [B, T] or embeddings."""
    layer = None if torch.compiler.is_compiling() else first_splat_layer(cache)
    if layer is None or not is_readable(tokens) or (layer.marks is not None and layer.marks.seen == int(layer.seen)):
        return
    rows, length = tokens.shape[:2]
    seen = int(layer.seen) - length
    marks = layer.marks
    if marks is None or marks.seen != seen or len(marks.rows) != rows:
        marks = Marks(seen, (Row(),) * rows, active_adapters(trunk), is_text=not seen, knows_padding=not seen)
    if not marks.knows_padding and mask is not None and mask.shape[1] > length:
        marks = _with_padding_of(mask, marks)
    live = [[True] * length] * rows
    if mask is not None:
        live = (mask[:, seen : seen + length] if mask.shape[1] > length else mask).tolist()
    by_row: list[Any] = [None] * rows
    if positions is not None and positions.ndim == 2:  # with more axes, they mark no documents
        by_row = positions.expand(rows, length).tolist()
    after = tuple(row.after(seen, *own) for row, *own in zip(marks.rows, live, by_row, strict=True))
    layer.marks = replace(marks, seen=seen + length, rows=after, is_text=marks.is_text and tokens.ndim == 2)


def _with_padding_of(mask: Tensor, marks: Marks) -> Marks:
    """For a past that was not noted, the mask is taken at its word."""
    pairs = zip(marks.rows, padding_in(mask, marks.seen), strict=True)
    return replace(marks, rows=tuple(row._replace(padding=padding) for row, padding in pairs), knows_padding=True)


def restore_rope_deltas(holder: Any, cache: Cache | None) -> None:
    """Qwen2.5-VL keeps these on itself, for whichever conversation it has read last."""
    if (marks := current_marks(cache)) is not None:
        deltas = [[row.rope_delta] for row in marks.rows]
        holder.rope_deltas = None if marks.rows[0].rope_delta is None else torch.tensor(deltas, device=holder.device)
    elif cache is None or not cache.get_seq_length():
        holder.rope_deltas = None


def keep_rope_deltas(holder: Any, cache: Cache | None) -> None:
    layer = None if torch.compiler.is_compiling() else first_splat_layer(cache)
    if layer is None or layer.marks is None:
        return
    rows = layer.marks.rows
    deltas = [None] if holder.rope_deltas is None else holder.rope_deltas.flatten().tolist()
    own = (row._replace(rope_delta=deltas[index * len(deltas) // len(rows)]) for index, row in enumerate(rows))
    layer.marks = replace(layer.marks, rows=tuple(own))
