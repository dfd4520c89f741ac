"""The attention mask of a converted model, kept unbuilt until a layer says which form it needs."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.masking_utils import sdpa_mask

from ...ops.layout import Layout


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether Python can branch on a tensor's values without waiting for a device or breaking a graph."""
    return tensor.device.type == "cpu" and not torch.compiler.is_compiling()


class LazyMask:
    """Stands in for the host's 4-D mask during one forward pass, and holds the arguments that would build it.

    Splat layers take a `Layout` from it, which is linear in size. Only softmax layers build the dense mask.
    Both are made once and shared by the layers.
    """

    def __init__(self, attention_mask: Tensor | None = None, q_offset: Any = 0, **arguments: Any) -> None:
        self.live = attention_mask
        # A static cache advances this tensor in place while the layers run.
        self.offset = q_offset.clone() if isinstance(q_offset, Tensor) else q_offset
        self.arguments = arguments
        self.layouts: dict[torch.device, Layout] = {}
        self.dense_masks: list[Tensor | None] = []

    def layout(self, query: Tensor, position_ids: Tensor | None) -> Layout:
        """Where the live tokens and the document starts are among the queries [B, H, T, D]."""
        if query.device not in self.layouts:
            batch, _, length, _ = query.shape
            live = None if self.live is None else self._of_queries(self.live, length).to(query.device)
            starts = None if position_ids is None else (position_ids == 0).to(query.device).expand(batch, length)
            if live is not None and is_free_to_read(live) and live.all():
                live = None
            self.layouts[query.device] = Layout(batch, length, query.device, live, starts)
        return self.layouts[query.device]

    def _of_queries(self, per_token: Tensor, length: int) -> Tensor:
        if isinstance(self.offset, Tensor):
            return per_token[:, self.offset + torch.arange(length, device=per_token.device)]
        if per_token.shape[1] < self.offset + length:
            raise ValueError(
                f"attention_mask covers {per_token.shape[1]} tokens, but there are {self.offset} cached and {length} "
                "new ones. Pass the mask of the whole sequence."
            )
        return per_token[:, self.offset : self.offset + length]

    def dense(self, position_ids: Tensor | None, may_skip: bool) -> Tensor | None:
        """The boolean mask [B, 1, queries, keys], or, if `may_skip`, None where SDPA needs no mask."""
        if not self.dense_masks:
            # As in stock Transformers, a prompt may wait once for the device to learn that it needs no mask.
            is_prompt = self.arguments["q_length"] > 1 and not torch.compiler.is_compiling()
            may_read = is_prompt or is_free_to_read(torch.empty(0, device=self.arguments["device"]))
            documents = None if position_ids is None else self._same_document(position_ids, may_read)
            arguments = dict(self.arguments)
            if documents is not None or not (may_skip and may_read):
                arguments.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
            mask = sdpa_mask(attention_mask=self.live, q_offset=self.offset, **arguments)
            self.dense_masks.append(mask if documents is None else mask & documents)
        return self.dense_masks[0]

    def _same_document(self, position_ids: Tensor, may_read: bool) -> Tensor | None:
        """A query at position p sees at most p live tokens back. The host checks this only with no mask or cache."""
        length, first = self.arguments["q_length"], self.arguments["kv_offset"]
        end = first + self.arguments["kv_length"]
        if self.live is None:
            live = torch.ones(1, end, dtype=torch.bool, device=self.arguments["device"])
        else:
            live = pad(self.live, (0, max(end - self.live.shape[1], 0)))
        ranks = live.cumsum(1) - 1
        earliest = (self._of_queries(ranks, length) - position_ids.to(live.device)) * self._of_queries(live, length)
        if may_read and not (earliest > 0).any():
            return None
        return (ranks[:, None, first:end] >= earliest[:, :, None]).unsqueeze(1)
