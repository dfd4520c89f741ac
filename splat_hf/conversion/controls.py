"""What a converted model is compared with: other ways to spend the bytes of its cache, on the same host weights."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity

from ..configuration.attached import AttachedOptions
from ..configuration.stacks import is_decoder
from ..modeling.hosts.model import new_layer
from ..ops.rotary import turn
from .teacher import in_mode, splat_sites

CONVERTED, SLOTS_ALONE, KEYDIFF, WINDOW = "converted", "slots alone", "KeyDiff", "plain window"
ENTRY_NUMBERS = 8  # bytes beside an entry's key and value: its level and its position


class KeyDiff(nn.Module):
    """Keeps the keys least like the mean key (Park et al., 2025): here the mean of those up to each one's arrival."""

    def __init__(self, site: Any) -> None:
        super().__init__()
        self.site, self.total = site, torch.zeros(())

    def forward(self, key: Tensor, value: Tensor, rank: Tensor) -> Tensor:
        key = key.float() * (rank >= 0).unsqueeze(-1)
        key = key if self.site.embedding is None else turn(key, *self.site.rotary(key).angles(rank))
        sums = key.cumsum(dim=2) + self.total.to(key.device) * (rank[:, :, :1, None] != 0)
        self.total = sums[:, :, -1:]
        return -64 * cosine_similarity(key, sums, dim=-1)


def _with_same_boundaries(options: AttachedOptions) -> AttachedOptions:
    """A control has a few slots more, which must not move the defaults that follow them."""
    if not options.window or options.teacher_length is None:
        return options
    return dataclasses.replace(options, block_size=options.block(), exact_tokens=options.exact())


@contextmanager
def control(model: Any, name: str, slots: int | None = None) -> Iterator[None]:
    """Run the model as this variant, in the bytes that the converted model takes with `slots`.

    An encoder runs without its exact tokens, within which every variant would be the teacher.
    """
    options, host = model.config.attached_options(), model.config.backbone_config
    options.slots = options.slots if slots is None else slots
    if not is_decoder(host):
        options.exact_tokens = None
    if name != CONVERTED:
        options = _with_same_boundaries(options)
        # The splat memory shrinks to one anchor behind a shut gate, and a decoder gets its bytes as exact entries.
        width = next(iter(splat_sites(model).values())).splat.anchors.shape[-1]
        spare = (options.num_anchors - 1) * 2 * (width + 1) * 4 / (2 * width * model.dtype.itemsize + ENTRY_NUMBERS)
        spare = round(spare) * model.can_generate()
        sizes = (
            {"slots": options.slots + spare}
            if options.window
            else {"window": max(spare - 4, 1), "sinks": min(spare, 4), "block_size": 1}
        )
        shares = options.slot_shares if name == SLOTS_ALONE else None
        options = dataclasses.replace(options, **sizes, slot_shares=shares, num_anchors=1, calibrated=False)  # type: ignore[arg-type]
    counts = options.head_slots(host)

    def variant(module: Any) -> nn.Module:
        layer: Any = new_layer(module, options, counts[module.splat_site.layer])
        if not module.splat_site.stack.causal:  # the boundaries that were kept are only its decoder's
            layer.exact_tokens = layer.window
        if name == CONVERTED:
            layer.load_state_dict(module.splat.state_dict())
        elif name != WINDOW:
            layer.scorer = KeyDiff(module.splat_site) if name == KEYDIFF else module.splat.scorer
        return layer

    with torch.random.fork_rng([]), in_mode(model, variant):
        yield
