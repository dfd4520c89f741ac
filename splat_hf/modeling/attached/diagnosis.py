"""An attached layer's reads of a whole input with no cache, for conversion and for health checks.

No checkpoint carries this, so it tells the kinds of layer by what they have, and not by their classes.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...ops.attend import Read
from ...ops.rotary import Rotary
from .budget import Budget
from .compact import Evicted, compact
from .layer import QUERIES, Address, Gate, HostCall, Reads
from .state import Segments
from .tokens import Tokens


def plain_vectors(query: Tensor, key: Tensor, call: HostCall) -> tuple[Tensor, Tensor]:
    """The queries and keys of a call with no cache, with no rotation on them."""
    if call.angles is not None or call.rotary is None:
        return query, key
    tokens = Tokens.of(query, key, key, call)
    tokens = tokens.placed_after(torch.zeros(1, dtype=torch.long, device=key.device))
    query, key = (call.layout.restore(tokens.plain(x, call.rotary)) for x in (tokens.query, tokens.key))
    return query, key


def rehearsal(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, call: HostCall, budget: Budget
) -> Callable[[], Reads]:
    """What gives a decoder layer's reads of one document a row under `budget`, with the parameters that it then has.

    The exact read and the evictions depend on none of them, and so are made only once.
    """
    state = Segments.empty(budget, (1,) * key.shape[1], value, layer.num_anchors)
    tokens = Tokens.of(query, key, value, call).placed_after(state.count)
    live = call.layout.live
    live_counts = state.count + (tokens.length if live is None else live.sum(dim=1).cpu())
    compaction = compact(state, tokens, live_counts, layer.keep(state), layer.scorer, call)
    plain_query = compaction.grid.spread(tokens.plain(tokens.query, call.rotary))

    def reads() -> Reads:
        address = layer.address(QUERIES, key, call.rotary)
        in_grid, _ = layer.reads_after(compaction, plain_query, address, call.rotary)
        return Reads(*(None if x is None else compaction.grid.collect(x) for x in in_grid))  # type: ignore[arg-type]

    return reads


def diagnose(layer: Any, query: Tensor, key: Tensor, value: Tensor, call: HostCall) -> dict[str, Tensor]:
    """The written codes, the anchors, and the mass and share of each read that found something.

    A decoder's layer with a window also gives `kept`, bool [B, H, T]: the tokens that sit in a slot at the end.
    """
    if hasattr(layer, "budget"):
        return _diagnose_decoder(layer, query, key, value, call)
    reads = layer.reads(query, key, value, call)[0] if hasattr(layer, "reads") else layer.read(query, key, value, call)
    codes = reads.write_codes.transpose(1, 2)[reads.writes.all(dim=1)[..., 0]]
    mass, share = _found(reads, layer.gate(reads.mass.dtype))
    return {"codes": codes, "anchors": layer.anchors.detach(), "mass": mass, "share": share}


def _found(reads: Reads, gate: Gate) -> tuple[Tensor, Tensor]:
    reaches = reads.reaches.expand_as(reads.mass)
    return reads.mass[reaches], gate.share(reads)[reaches]


def _diagnose_decoder(layer: Any, query: Tensor, key: Tensor, value: Tensor, call: HostCall) -> dict[str, Tensor]:
    """Run a copy of the layer that notes what it writes to the memory and what it reads there."""
    heads = key.shape[1]
    nothing = key.new_zeros(0, dtype=torch.float32)
    codes = [nothing.view(0, heads, 2 * layer.num_anchors)]
    found = [(nothing, nothing)]
    watcher = copy.copy(layer)

    def write(memory: Tensor, evicted: Evicted, rotary: Rotary | None) -> Tensor:
        counts = evicted.writes.counts.to(key.device)
        own = layer.address_keys(evicted.keys, rotary)[0].unflatten(2, (counts.shape[2], -1))
        in_all_heads = torch.arange(own.shape[3], device=key.device) < counts.amin(dim=1).unsqueeze(2)
        codes.append(own.permute(0, 2, 3, 1, 4)[in_all_heads].float())
        return layer.write(memory, evicted, rotary)

    def read(memories: Tensor, query: Tensor, near: Read, address: Address) -> Reads:
        reads = layer.read(memories, query, near, address)
        is_token = query.ne(0).any(dim=3, keepdim=True)  # padding and filler are zeros
        found.append(_found(reads._replace(reaches=reads.reaches & is_token), layer.gate(reads.mass.dtype)))
        return reads

    watcher.write = write
    watcher.read = read
    _, state = watcher.run(query, key, value, call._replace(teacher=None, cache=None), None)
    mass, share = (torch.cat(x) for x in zip(*found, strict=True))
    findings = {"codes": torch.cat(codes), "anchors": layer.anchors.detach(), "mass": mass, "share": share}
    return findings | {"kept": _kept(state, call)}


def _kept(state: Segments, call: HostCall) -> Tensor:
    """The tokens of each row's last document that hold a slot. Before any eviction, all beyond the window do."""
    layout = call.layout
    budget = state.budget
    rows, heads = state.held.shape
    kept = torch.zeros(rows, heads, layout.length, dtype=torch.bool, device=state.keys.device)
    for row in range(rows):
        end = layout.length if layout.live is None else int(layout.live[row].sum())
        first = end - int(state.count[row])
        positions = torch.arange(end - first, device=kept.device)
        if layout.positions is not None:
            positions = layout.positions.expand(rows, -1)[row, first:end]
        latest = int(state.count[row] - state.scored[row]) if state.scored[row] else budget.window
        for head, segment in enumerate(state.positions[row].split(state.parts.sizes)):
            slots = segment[budget.sinks : max(int(state.held[row, head]) - latest, 0)]
            kept[row, head, first:end] = torch.isin(positions, slots)
    return layout.restore(kept.unsqueeze(3))[..., 0] > 0
