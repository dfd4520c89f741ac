"""An attached layer's reads of a whole input with no cache, for conversion and for health checks.

No checkpoint carries this, so it works on the layers of a checkpoint's own code too.
"""

from typing import Any

import torch
from torch import Tensor

from .decoder import compacted
from .layer import HostCall, Reads
from .store import Store, by_query


def exact_read(layer: Any, query: Tensor, key: Tensor, value: Tensor, call: HostCall, store: Store) -> Any:
    """The arguments of a decoder layer's `reads`. They do not depend on the layer's parameters."""
    tokens = compacted(query, key, value, call)
    return tokens, *layer.exact(tokens, layer.fitting(None, tokens.value), 0, key.shape[2], call, store)


def diagnose(layer: Any, query: Tensor, key: Tensor, value: Tensor, call: HostCall) -> dict[str, Tensor]:
    """The written codes, the anchors, and the mass and share of each read that found something.

    A decoder's layer also gives `kept`, bool [B, H, T]: the tokens that sit in a slot at the end.
    """
    if not hasattr(layer, "store"):
        return _findings(layer, layer.read(query, key, value, call))
    (tokens, exact, state), layout = exact_read(layer, query, key, value, call, layer.store), call.layout
    rank, count, length = state["ranks"], state["count"].unsqueeze(1), layout.length
    token = rank - count + (length if layout.live is None else layout.live.sum(dim=1, keepdim=True))
    token = torch.where((rank >= layer.sinks) & (rank < count - layer.window), token, -1)
    kept = by_query(token, layer.store.room(length), length)[0] >= 0
    findings = _findings(layer, layer.reads(tokens, exact, state, call))
    return findings | {"kept": layout.restore(kept[..., None])[..., 0] > 0}


def _findings(layer: Any, reads: Reads) -> dict[str, Tensor]:
    reaches = reads.reaches.expand_as(reads.mass)
    return {
        "codes": reads.write_codes.transpose(1, 2)[reads.writes.all(dim=1)[..., 0]],
        "anchors": layer.anchors.detach(),
        "mass": reads.mass[reaches],
        "share": layer.gate(reads.mass.dtype).share(reads)[reaches],
    }
