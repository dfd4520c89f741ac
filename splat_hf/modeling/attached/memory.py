"""A decoder's splat memory: what its heads remember of the tokens that they no longer hold.

Shapes: B rows, H key/value heads, G query heads for each, Hq = H·G, S blocks of C tokens, W writes of up to C
evicted tokens, D head width, K anchors.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, threshold
from transformers import initialization as init

from ...configuration.attached import AttachedOptions
from ...ops.attend import UNSEEN, Read
from ...ops.layout import upload
from ...ops.precision import NEGLIGIBLE, cast, no_autocast, state_dtype
from ...ops.rotary import Rotary
from .compact import Evicted
from .layer import Address, AttachedAttention, HostCall, Reads


class FadingMemory(AttachedAttention):
    """Each key/value head's memory fades by a learned rate for each token that it takes in.

    If the host's own sight ends after `reach` tokens, the memory fades at least that fast.
    """

    def __init__(
        self, query_heads: int, key_heads: int, head_dim: int, options: AttachedOptions, reach: int | None
    ) -> None:
        super().__init__(query_heads, key_heads, head_dim, options)
        self.reach = reach
        self.log_rate = nn.Parameter(torch.empty(key_heads, 1))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        init.constant_(self.log_rate, -6.0)

    def run(self, query: Tensor, key: Tensor, value: Tensor, call: HostCall, state: Any) -> tuple[Tensor, Any]:
        """The output and the next state. A state of None is empty."""
        raise NotImplementedError

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, call: HostCall, replay: tuple[Any, int] | None = None
    ) -> Any:
        """A cache that is cropped calls again with `replay`: a state, and how many of the tokens it takes after all.

        That goes through the module's call, so that offloaded weights are loaded for it as well.
        """
        if replay is not None:
            state, count = replay
            first = (x[:, :, :count] for x in (query, key, value))
            shorter = call._replace(layout=call.layout.part(tokens=slice(count)), teacher=None)
            return self.run(*first, shorter, state)  # type: ignore[call-arg, arg-type]
        if call.cache is None:
            return self.run(query, key, value, call, None)[0]
        return call.cache.advance(
            lambda state, count: self.run(query, key, value, call, state),
            query.shape[2],
            lambda state, count: self(query, key, value, call, (state, count)),
        )

    def rate(self, like: Tensor) -> Tensor:
        """[H, 1]"""
        rate = self.log_rate.to(state_dtype(like)).exp()
        return rate if self.reach is None else rate + 1 / self.reach

    def write(self, memory: Tensor, evicted: Evicted, rotary: Rotary | None) -> Tensor:
        """The memory [B, H, 2K, D + 1] after each boundary, as [B, H, S, 2K, D + 1]."""
        counts = evicted.writes.counts
        shape = counts.shape[2], evicted.keys.shape[2] // counts.shape[2]
        rate = self.rate(memory).unsqueeze(2)
        codes, strength = self.address_keys(evicted.keys, rotary)
        values = pad(cast(evicted.values, memory.dtype), (0, 1), value=1.0).unflatten(2, shape)
        later_in_write = counts.unsqueeze(3) - 1 - torch.arange(shape[1], device=counts.device)
        weights = strength.unflatten(2, shape) * _faded(later_in_write, rate).unsqueeze(4)
        with no_autocast(memory):
            writes = (codes.unflatten(2, shape) * weights).mT @ values
            terms = torch.cat([memory.unsqueeze(2), writes], dim=2)
            return (_faded(evicted.writes.ages, rate) @ terms.flatten(3)).unflatten(3, memory.shape[2:])

    def read(self, memories: Tensor, query: Tensor, near: Read, address: Address) -> Reads:
        """Plain queries [B, Hq, S·C, D], each on its own block's memory in [B, H, S, 2K, D + 1]."""
        rows, heads, blocks, cells, width = memories.shape
        codes, appetite = address.precisely(query)
        codes = cast(codes, memories.dtype)
        with no_autocast(memories):
            if isinstance(blocks, int) and blocks == 1:  # a head's whole group then shares one matmul
                far = codes.reshape(rows * heads, -1, cells).bmm(memories.view(rows * heads, cells, width))
            else:
                far = codes.unflatten(1, (heads, -1)).unflatten(
                    3, (blocks, query.shape[2] // blocks)
                ) @ memories.unsqueeze(2)
        numerator, mass = far.reshape(*query.shape[:3], width).split_with_sizes([width - 1, 1], dim=3)
        return Reads(*near, numerator, mass, appetite, reaches=mass > 0)


def _faded(later_writes: Tensor, rate: Tensor) -> Tensor:
    """What is left of a write after that many later tokens, counted on the host. A negative count is no write."""
    exponent = (-later_writes).to(rate.dtype).masked_fill(later_writes < 0, UNSEEN)
    return threshold((upload(exponent, rate.device) * rate).exp(), NEGLIGIBLE, 0.0)
