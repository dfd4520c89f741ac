"""The attention mask of a converted model, kept unbuilt until a layer says which form it needs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.masking_utils import sdpa_mask

from ...ops.layout import Layout, is_readable

QUERY_BLOCK = 512


class LazyMask:
    """Stands in for the host's 4-D mask during one forward pass, and holds the arguments that would build it.

    Splat layers take a `Layout` from it. The host's own attention takes the mask a block of queries at a time, so
    neither form has a size of length × length.
    """

    def __init__(self, attention_mask: Tensor | None = None, q_offset: Any = 0, **arguments: Any) -> None:
        self.live = attention_mask
        # A static cache advances this tensor in place while the layers run.
        self.offset = q_offset.clone() if isinstance(q_offset, Tensor) else q_offset
        self.arguments = arguments
        self.layouts: dict[torch.device, Layout] = {}
        self.single_block: list[tuple[slice, slice, Tensor | None]] = []

    def layout(self, device: torch.device, position_ids: Tensor | None) -> Layout:
        if device not in self.layouts:
            live = None if self.live is None else self._of_queries(self.live).to(device)
            positions = None if position_ids is None else position_ids.to(device)
            # The host says that it has seen packed documents by forbidding SDPA's own causal mask.
            packed = live is None and not self.arguments.get("allow_is_causal_skip", True)
            length, dynamic = self.arguments["q_length"], isinstance(self.offset, int)
            packed = packed and dynamic and length == self.arguments["kv_length"]
            self.layouts[device] = Layout(length, live, positions, gaps_split=packed, may_wait=dynamic)
        return self.layouts[device]

    def _of_queries(self, per_token: Tensor) -> Tensor:
        length = self.arguments["q_length"]
        if isinstance(self.offset, Tensor):
            return per_token[:, self.offset + torch.arange(length, device=per_token.device)]
        if per_token.shape[1] < self.offset + length:
            raise ValueError(
                f"attention_mask covers {per_token.shape[1]} tokens, but there are {self.offset} cached and {length} "
                "new ones. Pass the mask of the whole sequence."
            )
        return per_token[:, self.offset : self.offset + length]

    def blocks(self, position_ids: Tensor | None, fused: bool, whole: bool) -> Iterator[tuple[slice, slice, Any]]:
        """Queries, the keys that they may see, and the bool mask [B, 1, ·, ·] of those, or None if SDPA needs none."""
        if self.single_block:
            yield from self.single_block
            return
        arguments = dict(self.arguments)
        length, count, first = (arguments[name] for name in ("q_length", "kv_length", "kv_offset"))
        local = arguments.get("local_size")
        # As in stock Transformers, a pass may wait once for the device to learn that it needs no mask.
        may_read = is_readable(torch.empty(0, device=arguments["device"]))
        documents = None if position_ids is None else self._documents(position_ids, may_read)
        if documents is not None or not (fused and may_read):
            arguments.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        plain = fused and may_read and documents is None and length == count and not (local and count >= local)
        whole = whole or torch.compiler.is_compiling() or length <= QUERY_BLOCK
        if whole or (plain and (self.live is None or bool(self.live.all()))):
            size = length
        else:
            size = QUERY_BLOCK
            arguments.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        for start in [0] if whole else range(0, length, size):  # a range would fix an exported length
            queries, keys = slice(start, min(start + size, length)), slice(0, count)
            if size < length and local and isinstance(self.offset, int):
                lead = self.offset - first
                keys = slice(max(lead + start - local, 0), min(lead + queries.stop + local, count))
            arguments.update(
                q_length=queries.stop - start, kv_length=keys.stop - keys.start, kv_offset=first + keys.start
            )
            mask = sdpa_mask(attention_mask=self.live, q_offset=self.offset + start, **arguments)
            if documents is not None:
                mask = mask & (documents[0][:, None, None, keys] >= documents[1][:, None, queries, None])
            if size == length:
                self.single_block.append((queries, keys, mask))
            yield queries, keys, mask

    def _documents(self, position_ids: Tensor, may_read: bool) -> tuple[Tensor, Tensor] | None:
        """How many live tokens precede each key and each query's document. A mask or cache blinds the host to this."""
        first, device = self.arguments["kv_offset"], self.arguments["device"]
        end = first + self.arguments["kv_length"]
        if self.live is None:
            live = torch.ones(1, end, dtype=torch.bool, device=device)
        else:
            live = pad(self.live, (0, max(end - self.live.shape[1], 0)))
        ranks, layout = live.cumsum(1) - 1, self.layout(live.device, position_ids)
        own = self._of_queries(ranks)
        # The cache does not record documents, but a query at position p sees at most p live tokens back.
        earliest = own - position_ids.to(device)
        if layout.starts is not None:
            starts = layout.starts if layout.places is None else layout.starts.gather(1, layout.places)
            earliest = torch.maximum(earliest, (own * starts).cummax(dim=1)[0])
        earliest = earliest * self._of_queries(live)
        return None if may_read and not (earliest > 0).any() else (ranks[:, first:end], earliest)
