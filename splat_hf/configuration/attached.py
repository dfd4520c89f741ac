"""The options of a converted checkpoint, and which of a host's layers they apply to."""

import math
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from .stacks import is_decoder, stack_config, stacks_of

# A model made of sliding layers alone is converted only if they are at least this wide.
WIDE_WINDOW = 1024
LIMITS = {"window": (0, 2**17), "sinks": (0, 2**12), "num_anchors": (1, 2**12), "slots": (0, 2**20)}
DECODER_LIMITS = {"block_size": (1, 2**14), "exact_tokens": (0, 2**28), "teacher_length": (2, 2**28)}
SLOTS_A_BLOCK_TOKEN, LEAST_BLOCK, MOST_BLOCK = 8, 16, 1024  # the rule of the default `block_size`
DECODER_WINDOW = 32  # a decoder's query sees its own block so far too


@dataclass
class AttachedOptions:
    """How splat attention is attached to a host. `with_defaults` gives the defaults that suit that host.

    Args:
        window: each token attends exactly to at least this many latest tokens, itself included (encoders: on both
            sides).
        sinks: and to this many first tokens of its document.
        slots: and, in a decoder, to this many chosen tokens in between, on average over the KV heads.
        softmax_layers: the layers that keep full softmax attention.
        num_anchors: anchors in each KV head's codebook.
        slot_shares: for each layer and KV head, its weight in sharing out the slots. None: equal shares, no scorer.
        block_size: a decoder evicts only after every this many tokens. None: a power of two near an eighth of `slots`.
        exact_tokens: a row of up to this many tokens gets the host's own attention: a decoder evicts nothing, and an
            encoder reads no memory. None: `sinks` + `slots` + `window` in a decoder, and `window` in an encoder.
        teacher_length: the tokens that the teacher was made for. Rotary positions move back when they reach it.
        calibrated: whether the layers were fitted to the host. If not, their gates start shut.
        untrained: whether those gates were still shut when the model was made or last saved.
        turned_keys, address_gain: address a key as seen from a window further on, and rotated features at this scale.
    """

    window: int = 64
    sinks: int = 4
    softmax_layers: list[int] = field(default_factory=list)
    num_anchors: int = 64
    slots: int = 0
    slot_shares: list[list[float]] | None = None
    block_size: int | None = None
    exact_tokens: int | None = None
    teacher_length: int | None = None
    calibrated: bool = False
    untrained: bool = True
    turned_keys: bool = False
    address_gain: float = 1.0

    def __post_init__(self) -> None:
        for name, (least, most) in LIMITS.items():
            require_count(name, getattr(self, name), least, most)
        for name, (least, most) in DECODER_LIMITS.items():
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), least, most)
        for name in ("block_size", "exact_tokens"):
            if getattr(self, name) is not None and not self.window:
                raise ValueError(f"`{name}` has no effect with window=0. Remove it for pure splat, or give a window.")
        for name in ("sinks", "slots"):
            if getattr(self, name) and not self.window:
                raise ValueError(
                    f"`{name}` has no effect with window=0. Set {name}=0 for pure splat, or give a window."
                )
        layers = self.softmax_layers
        if not isinstance(layers, list | tuple | range) or any(type(index) is not int for index in layers):
            raise ValueError(f"`softmax_layers` is {layers!r}. Use a list of layer indices.")
        self.softmax_layers = sorted(set(layers))

    def block(self) -> int:
        """`block_size`, or its default."""
        if self.block_size is not None:
            return self.block_size
        nearest = 2 ** round(math.log2(max(self.slots / SLOTS_A_BLOCK_TOKEN, LEAST_BLOCK)))
        return min(nearest, MOST_BLOCK, (self.teacher_length or 2 * MOST_BLOCK) // 2)

    def exact(self) -> int:
        """A decoder's `exact_tokens`, or its default: what the budget holds when it is spread evenly."""
        return self.sinks + self.slots + self.window if self.exact_tokens is None else self.exact_tokens

    def exact_in_encoder(self) -> int:
        """The longest row that gets an encoder's full attention. A row that fits the window always does."""
        return max(self.exact_tokens or 0, self.window)

    def shift_length(self, host: PreTrainedConfig) -> int:
        """The length at which positions move back by half. The window must lie within the half that is kept."""
        return max(self.teacher_length or teacher_length(host), 2 * self.window)

    def check_against(self, host: PreTrainedConfig) -> None:
        first, count = stacks_of(host)[0], stacks_of(host)[-1].layers.stop
        for stack in stacks_of(host):  # only: irregular
            require_count("splat_stacks: layers", len(stack.layers), 1, 2**12)
            require_count("splat_stacks: heads", max(stack.heads, stack.key_heads), 1, 2**12)
        for index in self.softmax_layers:
            if not 0 <= index < count:
                raise ValueError(f"`softmax_layers` holds {index}, which is out of range. Use 0 to {count - 1}.")
        reach, shares = host_reach(host), self.slot_shares
        if reach is not None and self.window > reach:
            raise ValueError(f"`window` is {self.window}, but this model sees {reach} tokens. Use a smaller window.")
        if self.slots and not first.causal:  # only: encoder
            raise ValueError("`slots` has no effect on an encoder, which keeps no cache. Remove it.")
        if self.block_size is not None and not first.causal:
            raise ValueError("`block_size` has no effect on an encoder, which keeps no cache. Remove it.")
        if self.block_size and self.teacher_length and self.block_size > self.teacher_length // 2:
            raise ValueError(
                f"`block_size` is {self.block_size}, but this model's teacher takes {self.teacher_length} tokens. "
                "Use half of that at most."
            )
        if shares is not None and (
            [len(layer) for layer in shares] != [first.key_heads] * len(first.layers)
            or not all(0 <= share < math.inf for layer in shares for share in layer)
        ):
            raise ValueError("`slot_shares` needs one number of at least 0 for each layer and KV head.")

    def head_slots(self, host: PreTrainedConfig) -> dict[int, list[int]]:
        """The slots of each splat layer's heads. They average `slots` exactly, over the first stack."""
        splat, first = [i for i in convertible_layers(host) if i not in self.softmax_layers], stacks_of(host)[0]
        layers, heads = [index for index in splat if index in first.layers], first.key_heads
        shares = [x + 1e-12 for i in layers for x in (self.slot_shares[i] if self.slot_shares else [1] * heads)]
        # No head needs more slots than a table of learned positions has rows.
        most = math.inf if getattr(stack_config(host), "rope_parameters", None) else max(host_length(host), self.slots)
        counts, slots, weight = [0] * len(shares), self.slots * len(shares), sum(shares)
        for head in sorted(range(len(shares)), key=lambda head: -shares[head]):
            counts[head] = int(min(round(slots * shares[head] / max(weight, shares[head])), most))
            slots, weight = slots - counts[head], weight - shares[head]
        return {layer: counts[place * heads : (place + 1) * heads] for place, layer in enumerate(splat)}


def require_count(name: str, value: Any, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"`{name}` is {value!r}. Use a whole number from {least} to {most:,}.")


def with_defaults(
    given: dict[str, Any], host: PreTrainedConfig, format_version: int | None = None, max_distance: int | None = None
) -> dict[str, Any]:
    """Fill in the options that depend on the host, or that a checkpoint of an older format lacks."""
    if stacks_of(host)[0].causal:
        # Format 2 scored a key beyond `max_distance` as if it stood there. No position shifts within that distance.
        given = {"teacher_length": max(teacher_length(host), (max_distance or 0) + 1)} | given
    if format_version == 1:  # only: package
        # Its frames were fitted to keys turned back by the query that evicts them, with the rotary's scale left on.
        # Recording that leaves every weight as it is, so its adapters and Trainer checkpoints still fit.
        rope = getattr(host, "rope_parameters", None) or {}
        sort = host.layer_types[convertible_layers(host)[0]] if rope and "rope_type" not in rope else None
        kind, layer = rope.get(sort, rope).get("rope_type", "default"), {"layer_type": sort} if sort else {}
        gain = 1.0 if kind == "default" else ROPE_INIT_FUNCTIONS[kind](host, **layer)[1] ** 2
        fitted = {"calibrated": True, "untrained": False, "address_gain": gain}
        if rope and is_decoder(host):
            fitted |= {"turned_keys": True}
        return fitted | given
    slots = max(host_length(host) // 16, 128) if stacks_of(host)[0].causal and given.get("window", 1) else 0
    small = is_decoder(host) or given.get("window", 1)  # beside a window, more anchors cost far more than they gain
    defaults = {"slots": slots} | ({"num_anchors": 16} if small else {})
    return defaults | ({"window": DECODER_WINDOW} if is_decoder(host) else {}) | given


def teacher_length(host: PreTrainedConfig) -> int:
    """One more than the greatest distance between two tokens that the host's first stack has met."""
    return max(min(host_length(host), getattr(stack_config(host), "max_position_embeddings", None) or 2**28), 2)


def host_length(host: PreTrainedConfig) -> int:
    """The furthest that the host's first stack was made to look."""
    if limit := stacks_of(host)[0].limit:  # only: irregular
        return limit
    return host_reach(host) or getattr(stack_config(host), "max_position_embeddings", None) or 4096


def _sliding(host: PreTrainedConfig, index: int) -> list[bool]:
    config = stack_config(host, index)
    if kinds := getattr(config, "layer_types", None):
        return [kind != "full_attention" for kind in kinds]
    return [getattr(config, "sliding_window", None) is not None] * len(stacks_of(host)[index].layers)


def host_reach(host: PreTrainedConfig) -> int | None:
    """How many tokens the decoder layers that we convert can see in the host, if they cannot see all."""
    width = getattr(stack_config(host), "sliding_window", None)
    wide = width and width >= WIDE_WINDOW and stacks_of(host)[-1].causal
    return width if wide and all(_sliding(host, 0)) else None


def convertible_layers(host: PreTrainedConfig) -> list[int]:
    """The layers that can become splat. A host's sliding layers are linear already, and stay as they are.

    The exception is a model like Mistral 7B v0.1, whose every layer slides over thousands of tokens.
    """
    wide, stacks = host_reach(host) is not None, enumerate(stacks_of(host))
    layers = (pair for index, stack in stacks for pair in zip(stack.layers, _sliding(host, index), strict=False))
    return [layer for layer, sliding in layers if wide or not sliding]
