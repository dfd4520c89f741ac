"""The splat layer that is attached to a host's attention: the parameters and maths of decoders and encoders alike.

    near, lse = exact softmax over the sinks, the slots and the window
    far       = numerator / mass, a splat read of every other token
    output    = near + σ(log mass + a·q + b − c·(lse − l)) · (far + far·M − near)

While nothing lies beyond those the output is exactly `near`, which is what the host computes.

Shapes: B batch, H key/value heads, G query heads for each, Hq = H·G, T tokens, D head width, K anchors.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, threshold
from transformers import initialization as init

from ...configuration.attached import AttachedOptions
from ...ops.attend import Read, Softmax
from ...ops.layout import Layout
from ...ops.precision import NEGLIGIBLE, cast, matmul_dtype, no_autocast, state_dtype
from ...ops.rotary import Rotary, turn

TEMPERATURE = 0.1
WRITE_RANGE = 4.0  # write strengths lie within exp(±4), so no token can drown the memory
LEAST_MASS, LEAST_NORM = 1e-9, 1e-12
OPENING_RATE = 30.0  # lets a short run, at the learning rates of fine-tuning, open a shut gate
# Each KV head has G + 1 frames: one for each of its query heads, then one for its keys.
QUERIES, KEYS = slice(None, -1), slice(-1, None)


class HostCall(NamedTuple):
    """What a splat layer needs from the host, beside its queries, keys and values."""

    layout: Layout
    softmax: Softmax
    rotary: Rotary | None = None  # what a decoder's host has rotated its queries and keys by
    cache: Any = None  # a `SplatCacheLayer`
    # The host's own attention, [B, Hq, T, D]: over the call's keys and values, or over all those that it is given.
    teacher: Callable[..., Tensor] | None = None
    angles: tuple[Tensor, Tensor] | None = None  # for an encoder, which gets unrotated vectors: [B or 1, T, R]
    bias: Tensor | None = None  # [Hq, 2·R + 1], added to a score: by key minus query position, clamped to ±R, plus R
    extra: Read | None = None  # one more read in each query's exact softmax, [B, Hq, T, ·]
    padding_attends: bool = False  # whether an encoder's outputs at the padding are read, as CTC decoding does


class Reads(NamedTuple):
    """The two reads of each query, before they are mixed."""

    near: Tensor | None  # [B, Hq, T, D], or None with no window
    log_total: Tensor | None  # [B, Hq, T, 1]
    numerator: Tensor  # [B, Hq, T, D]
    mass: Tensor  # [B, Hq, T, 1]
    appetite: Tensor  # [B, Hq, T, 1]: a·q
    reaches: Tensor  # bool [B, Hq or 1, T, 1]: whether some token lies beyond the exact ones
    write_codes: Any = None  # [B, H, T, 2K]
    writes: Any = None  # bool [B, H or 1, T, 1]: whether that code was written


def by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """Vectors [B, n, T, D] times their heads' matrices [n, D, E].

    Broadcasting would copy the matrices for each row, so the rows of a decode step take the place of the tokens.
    """
    rows, _, length, _ = x.shape
    if isinstance(rows, int) and rows == 1:
        return x.squeeze(0).bmm(matrices).unsqueeze(0)
    if isinstance(length, int) and length == 1:
        return x.squeeze(2).transpose(0, 1).bmm(matrices).transpose(0, 1).unsqueeze(2)
    return x @ matrices


class Address(NamedTuple):
    """What addresses the vectors of n heads, worked out from the parameters."""

    center: Tensor  # [n, 1, D]
    frame: Tensor  # [n, D, D + 1 + 2K]: to the framed vector, its strength, and its products with ± each anchor
    angles: tuple[Tensor, Tensor] | None

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Unrotated vectors [B, n, T, D] to their codes [..., 2K], in the dtype of matmuls, and strengths [..., 1]."""
        codes, strength = self.precisely(x)
        return cast(codes, strength.dtype), strength

    def precisely(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The same, with the codes in the dtype of states."""
        x = x if self.angles is None else turn(x, *self.angles)
        width = x.shape[-1]
        framed = by_head(cast(x, self.frame.dtype) - self.center, self.frame)
        framed, strength, logits = framed.split_with_sizes([width, 1, framed.shape[-1] - width - 1], dim=-1)
        norm = torch.linalg.vector_norm(framed, dim=-1, keepdim=True, dtype=state_dtype(x))
        # A zero vector has no direction to train, and a code's tail must not reach the denormals, which are slow.
        logits = logits / threshold(norm, LEAST_NORM, math.inf)
        return logits.softmax(dim=-1).clamp_min(NEGLIGIBLE), strength


class Gate(NamedTuple):
    """What mixes the two reads, worked out from the parameters. The numbers are [Hq, 1, 1]."""

    value_map: Tensor  # [Hq, D, D]: the identity plus M
    gain: Any = None
    slope: Any = None
    offset: Any = None
    opening: Any = None

    def share(self, reads: Reads) -> Tensor:
        """The weight of the splat read in the output, [B, Hq, T, 1]."""
        if reads.log_total is None:
            return torch.ones_like(reads.mass)
        logit = torch.addcmul(self.offset, self.slope, reads.log_total, value=-1).addcmul(self.gain, reads.appetite)
        share = (logit + (reads.mass + LEAST_MASS).log()).sigmoid() * reads.reaches
        return share if self.opening is None else share * self.opening

    def __call__(self, reads: Reads) -> Tensor:
        dtype = self.value_map.dtype
        far = cast(by_head(cast(reads.numerator / (reads.mass + LEAST_MASS), dtype), self.value_map), dtype)
        return far if reads.near is None else torch.lerp(cast(reads.near, dtype), far, cast(self.share(reads), dtype))


class AttachedAttention(nn.Module):
    """Exact attention plus a splat memory, on the host's own queries, keys and values.

    `forward(query [B, Hq, T, D], key [B, H, T, D], value [B, H, T, D], call)` returns [B, Hq, T, D].
    """

    def __init__(self, query_heads: int, key_heads: int, head_dim: int, options: AttachedOptions) -> None:
        super().__init__()
        self.window, self.sinks, self.num_anchors = options.window, options.sinks, options.num_anchors
        self.address_turn, self.address_gain = options.window * options.turned_keys, options.address_gain
        frames = (key_heads, query_heads // key_heads + 1)
        self.center = nn.Parameter(torch.empty(*frames, 1, head_dim))
        self.frame = nn.Parameter(torch.empty(*frames, head_dim, head_dim))
        self.strength = nn.Parameter(torch.empty(*frames, head_dim, 1))  # a for queries; for keys, the write's g
        self.anchors = nn.Parameter(torch.empty(key_heads, options.num_anchors, head_dim))
        self.log_temperature = nn.Parameter(torch.empty(key_heads))
        self.value_map = nn.Parameter(torch.empty(query_heads, head_dim, head_dim))
        if self.window:
            self.gate_bias = nn.Parameter(torch.empty(query_heads, 1, 1))
            # Logs, since some hosts' scores are in the tens of thousands, and a step must not depend on that scale.
            self.gate_log_slope = nn.Parameter(torch.empty(query_heads, 1, 1))  # c
            self.gate_log_gain = nn.Parameter(torch.empty(query_heads, 1, 1))  # the length of a's unit
            self.gate_center = nn.Parameter(torch.empty(query_heads, 1, 1))
        # An uncalibrated memory would only add noise. A factor of 0 shuts it out exactly, and still has a gradient.
        shut = self.window and not options.calibrated
        self.opening = nn.Parameter(torch.empty(query_heads, 1, 1)) if shut else None

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Transformers' `init` functions leave alone a parameter that was loaded from a checkpoint."""
        init.zeros_(self.center)
        init.copy_(self.frame, torch.eye(self.frame.shape[-1], device=self.frame.device).expand_as(self.frame))
        init.zeros_(self.strength)
        init.normal_(self.anchors, std=self.anchors.shape[-1] ** -0.5)
        init.constant_(self.log_temperature, math.log(TEMPERATURE))
        init.zeros_(self.value_map)
        if self.window:
            init.constant_(self.gate_bias, -1.7)
            init.zeros_(self.gate_log_slope)
            init.zeros_(self.gate_log_gain)
            init.zeros_(self.gate_center)
        if self.opening is not None:
            init.zeros_(self.opening)

    def address_parameters(self) -> Iterator[nn.Parameter]:
        return self.parameters()

    def extra_repr(self) -> str:
        return f"window={self.window}, sinks={self.sinks}, num_anchors={self.num_anchors}"

    def address(self, frames: slice, like: Tensor, rotary: Rotary | None) -> Address:
        """That of the QUERIES or of the KEYS, for vectors like these."""
        anchors, frame, cold = (x.to(state_dtype(like)) for x in (self.anchors, self.frame, -self.log_temperature))
        anchors, frame, angles = normalize(anchors, dim=-1) * cold.exp()[:, None, None], frame[:, frames], None
        if rotary is not None and (self.address_turn or self.address_gain != 1):  # only: not tabled
            cos, sin = rotary.angles(rotary.frequencies.new_full([1], -self.address_turn * (frames == KEYS)))
            angles = self.address_gain * cos, self.address_gain * sin
        with no_autocast(frame):
            logits = frame @ anchors.mT.unsqueeze(1)
        frame = torch.cat([frame, self.strength[:, frames], logits, -logits], dim=-1)
        center, frame = (x.flatten(0, 1).to(matmul_dtype(like)) for x in (self.center[:, frames].clone(), frame))
        return Address(center, frame, angles)

    def address_keys(self, key: Tensor, rotary: Rotary | None) -> tuple[Tensor, Tensor]:
        """Their codes [B, H, T, 2K] and write strengths [B, H, T, 1]."""
        codes, strength = self.address(KEYS, key, rotary)(key)
        return codes, (torch.tanh(strength / WRITE_RANGE) * WRITE_RANGE).exp().to(codes.dtype)

    def address_apart(self, query: Tensor, key: Tensor, rotary: Rotary | None) -> tuple[Tensor, ...]:  # only: encoder
        """Query codes [B, Hq, T, 2K] and a·q [B, Hq, T, 1], and then `address_keys`."""
        return *self.address(QUERIES, query, rotary)(query), *self.address_keys(key, rotary)

    def gate(self, dtype: torch.dtype) -> Gate:
        value_map = (self.value_map + torch.eye(self.value_map.shape[1], device=self.value_map.device)).to(dtype)
        if not self.window:
            return Gate(value_map)
        gain, slope = (x.to(state_dtype(value_map)).exp() for x in (self.gate_log_gain, self.gate_log_slope))
        opening = None if self.opening is None else torch.tanh(OPENING_RATE * self.opening)
        return Gate(value_map, gain, slope, self.gate_bias + slope * self.gate_center, opening)

    def mix(self, reads: Reads, dtype: torch.dtype) -> Tensor:
        return self.gate(dtype)(reads)
