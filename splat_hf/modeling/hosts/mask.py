"""The attention mask of a converted model, kept unbuilt until a layer says which form it needs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.masking_utils import sdpa_mask

from ...ops.layout import Layout, is_readable, upload

QUERY_BLOCK = 512
NOT_2D = (
    "A converted model takes a 2-D attention_mask, not a 4-D one. "
    "To pack documents into a row, restart position_ids at 0 for each."
)


def document_positions(given: dict[str, Any]) -> Tensor | None:
    """The positions [B or 1, T] that count tokens, if the host has any."""
    found = (given.get(name) for name in ("position_ids", "splat_positions"))
    return next((positions for positions in found if positions is not None and positions.ndim == 2), None)


def check_mask(mask: Tensor, seen: int, length: int) -> None:
    if mask.ndim != 2:
        raise ValueError(NOT_2D)
    if mask.shape[1] < seen + length:
        raise ValueError(
            f"attention_mask covers {mask.shape[1]} tokens, but there are {seen} cached and {length} new ones. "
            "Pass the mask of the whole sequence."
        )


class Earlier(NamedTuple):
    """What each row's cached tokens say about documents."""

    last_positions: list[int]  # −1 where none is known
    starts: list[int]  # the column at which the current document began above position 0, or else 0


class Documents(NamedTuple):
    key_ranks: Tensor  # [B or 1, keys]: the live tokens before each key
    earliest: Tensor  # [B or 1, queries]: the rank at which each query's document starts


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
        self.layouts: dict[tuple[torch.device, bool], Layout] = {}
        self.single_block: list[tuple[slice, slice, Tensor | None]] = []
        self.known_padded: bool | None = None
        self.earlier: Earlier | None = None  # the layers hand it on from their keyword arguments

    def is_padded(self) -> bool:
        """Whether any token may be padding, cached ones included. Only the first call waits for the device."""
        if self.known_padded is None:
            self.known_padded = self.live is not None and not (is_readable(self.live) and bool(self.live.all()))
        return self.known_padded

    def layout(self, device: torch.device, position_ids: Tensor | None) -> Layout:
        key = device, position_ids is None
        if key not in self.layouts:
            live = None if self.live is None else self._of_queries(self.live).to(device)
            positions = None if position_ids is None else position_ids.to(device)
            # The host says that it has seen packed documents by forbidding SDPA's own causal mask.
            packed = live is None and not self.arguments.get("allow_is_causal_skip", True)
            length, dynamic = self.arguments["q_length"], isinstance(self.offset, int)
            packed = packed and dynamic and length == self.arguments["kv_length"]
            previous = None
            if self.earlier is not None and positions is not None:
                previous = upload(torch.tensor(self.earlier.last_positions, device="cpu"), device)
            self.layouts[key] = Layout(length, live, positions, packed, previous)
        return self.layouts[key]

    def _of_queries(self, per_token: Tensor) -> Tensor:
        length = self.arguments["q_length"]
        if isinstance(self.offset, Tensor):
            return per_token[:, self.offset + torch.arange(length, device=per_token.device)]
        check_mask(per_token, self.offset, length)
        return per_token[:, self.offset : self.offset + length]

    def blocks(self, position_ids: Tensor | None, fused: bool, whole: bool) -> Iterator[tuple[slice, slice, Any]]:
        """Queries, the keys that they may see, and the bool mask [B, 1, ·, ·] of those, or None if SDPA needs none."""
        if self.single_block:
            yield from self.single_block
            return
        length = self.arguments["q_length"]
        documents = None if position_ids is None else self._documents(position_ids)
        may_skip = fused and documents is None and not self.is_padded() and not torch.compiler.is_compiling()
        if whole or torch.compiler.is_compiling() or length <= QUERY_BLOCK or (may_skip and self._is_square()):
            queries, keys = slice(0, length), slice(0, self.arguments["kv_length"])
            self.single_block.append((queries, keys, self._mask(queries, keys, documents, may_skip)))
            yield from self.single_block
            return
        for start in range(0, length, QUERY_BLOCK):
            queries = slice(start, min(start + QUERY_BLOCK, length))
            keys = self._keys_in_reach(queries)
            yield queries, keys, self._mask(queries, keys, documents, may_skip=False)

    def _is_square(self) -> bool:
        """Whether the keys are the queries' own, and no sliding window hides any."""
        count, local = self.arguments["kv_length"], self.arguments.get("local_size")
        return self.arguments["q_length"] == count and not (local and count >= local)

    def _keys_in_reach(self, queries: slice) -> slice:
        count, local = self.arguments["kv_length"], self.arguments.get("local_size")
        if not local or not isinstance(self.offset, int):
            return slice(0, count)
        lead = self.offset - self.arguments["kv_offset"]
        return slice(max(lead + queries.start - local, 0), min(lead + queries.stop + local, count))

    def _mask(self, queries: slice, keys: slice, documents: Documents | None, may_skip: bool) -> Tensor | None:
        arguments = self.arguments | {
            "q_length": queries.stop - queries.start,
            "q_offset": self.offset + queries.start,
            "kv_length": keys.stop - keys.start,
            "kv_offset": self.arguments["kv_offset"] + keys.start,
            "attention_mask": self.live if self.is_padded() else None,
        }
        if not may_skip:
            arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        mask = sdpa_mask(**arguments)
        if documents is None:
            return mask
        return mask & (documents.key_ranks[:, None, None, keys] >= documents.earliest[:, None, queries, None])

    def _documents(self, position_ids: Tensor) -> Documents | None:
        """None if each row is known to be one document. A mask or a cache blinds the host to documents."""
        first, device = self.arguments["kv_offset"], self.arguments["device"]
        facts = self.layout(position_ids.device, position_ids).facts()
        began_above_0 = self.earlier is not None and any(self.earlier.starts)
        counts_columns = facts is not None and isinstance(self.offset, int) and facts.first_position == self.offset
        if counts_columns and not began_above_0:
            return None
        end = first + self.arguments["kv_length"]
        if self.live is None:
            live = torch.ones(1, end, dtype=torch.bool, device=device)
        else:
            live = pad(self.live, (0, max(end - self.live.shape[1], 0)))
        ranks, layout = live.cumsum(1) - 1, self.layout(live.device, position_ids)
        own = self._of_queries(ranks)
        # A query at position p sees at most p live tokens back.
        earliest = own - position_ids.to(device)
        if began_above_0 and self.earlier is not None:
            columns = upload(torch.tensor(self.earlier.starts, device="cpu"), ranks.device).unsqueeze(1)
            earliest = torch.maximum(earliest, ranks.expand(len(columns), -1).gather(1, columns))
        if layout.starts is not None:
            starts = layout.starts if layout.places is None else layout.starts.gather(1, layout.places)
            earliest = torch.maximum(earliest, (own * starts).cummax(dim=1)[0])
        return Documents(ranks[:, first:end], earliest * self._of_queries(live))
