"""Where a call's tokens lie among the slots of a KV cache, and which document each slot belongs to.

Shapes: B batch, T new tokens, S cache slots (the new tokens included).
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, StaticLayer

from ...ops.position import check_columns, check_mask, document_starts, next_positions


class _WithLedger(CacheLayerMixin):
    """Keys and values do not tell where documents began, so a stock cache layer that meets positions gains a ledger.

    Row s of `ledger` [B, S + 1, 3] holds the `next_positions` and the document's number after s slots. A crop needs
    nothing, as rows beyond the cache's length are written again before they are read.
    """

    keys: Any
    values: Any
    ledger: Any = None

    def reset(self) -> None:
        super().reset()
        self.ledger = None

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.is_initialized:
            tensors = (self.keys, self.values, self.ledger)
            rows = torch.as_tensor(indices, device=self.keys.device)
            self.keys, self.values, self.ledger = (None if tensor is None else tensor[rows] for tensor in tensors)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            self.batch_select_indices(torch.arange(len(self.keys)).repeat_interleave(repeats))


class DynamicLayerWithLedger(_WithLedger, DynamicLayer):
    pass


class StaticLayerWithLedger(_WithLedger, StaticLayer):
    pass


_WITH_LEDGER = {DynamicLayer: DynamicLayerWithLedger, StaticLayer: StaticLayerWithLedger}


def give_ledger(layer: Any, ledger: Tensor) -> None:
    layer.__class__, layer.ledger = _WITH_LEDGER.get(type(layer), type(layer)), ledger
    if layer.is_compileable and not torch.compiler.is_compiling():
        torch._dynamo.mark_static_address(ledger)


class Placement(NamedTuple):
    """Where a call's tokens go, and what they may see."""

    slots: Tensor  # [T]
    positions: Tensor  # [B or 1, T]
    live: Tensor | None  # [B, T]
    documents: Tensor | None  # [B, S]: each slot's document, -1 if hidden. None if all are live and in one document.


def place(x: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, layer: Any) -> Placement:
    """Locate x [B, T, ·] after the tokens that the cache's `layer` holds. Column s of the mask is about slot s."""
    batch, length, _ = x.shape
    seen, size, is_static = 0, length, False
    if layer is not None:
        seen, size, is_static = layer.get_seq_length(), layer.get_mask_sizes(length)[0], layer.is_compileable
    slots, ledger = torch.arange(length, device=x.device) + seen, getattr(layer, "ledger", None)
    if attention_mask is None and position_ids is None and ledger is None and not is_static:
        return Placement(slots, slots.unsqueeze(0), None, None)
    columns = torch.arange(size + 1, device=x.device).expand(batch, -1)
    filled = columns[:, :-1] <= slots[-1]
    if attention_mask is not None:
        check_mask(attention_mask, x)
        if not is_static:
            check_columns(attention_mask, seen, length)
        filled = filled & pad(attention_mask != 0, (0, size - attention_mask.shape[1]))
    live = filled[:, slots]
    if ledger is None:
        ranks = pad(filled.cumsum(dim=1), (1, 0))
        if position_ids is None:
            return Placement(slots, ranks[:, slots], live, filled.long() - 1)
        ledger = torch.stack([ranks, columns, torch.zeros_like(ranks)], dim=-1)
    elif not is_static:
        ledger = pad(ledger, (0, 0, 0, size + 1 - ledger.shape[1]))
    carried, document = ledger[:, slots[:1]].split(2, dim=-1)
    bounds = next_positions(position_ids, live, x, carried)
    positions = bounds[:, :-1, 0] if position_ids is None else position_ids
    starts: Any = document_starts(positions, live, x, bounds)
    ledger.index_copy_(1, slots + 1, torch.cat([bounds[:, 1:], document + starts.cumsum(dim=1).unsqueeze(-1)], dim=-1))
    if layer is not None and getattr(layer, "ledger", None) is not ledger:
        give_ledger(layer, ledger)
    return Placement(slots, positions, live, torch.where(filled, ledger[:, 1:, 2], -1))
