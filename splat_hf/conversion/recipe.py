"""The settings of a conversion."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from ..configuration.attached import (
    DECODER_WINDOW,
    AttachedOptions,
    convertible_layers,
    host_length,
    require_count,
    with_defaults,
)
from ..configuration.stacks import is_decoder, stacks_of
from ..modeling.hosts.families import input_kind, position_limit
from .extension import check_extension

TRAINED = ("splat", "lora", "full")
DECODER_TOKENS, ENCODER_TOKENS = 49_152, 300_000
DECODER_LENGTH, ENCODER_LENGTH, SEQ2SEQ_LENGTH = 2048, 256, 512
EXACT_WINDOWS = 8  # up to this many windows of text, full attention is faster than a window and a memory
LIMITS = {"tokens": (1, 2**32), "length": (2, 2**20), "max_length": (2, 2**17), "seed": (0, 2**31)}


class Usual(NamedTuple):
    """The defaults that depend on what the host is for. Anchors left at None are those of `with_defaults`."""

    window: int = 64
    softmax_share: float = 0.0
    num_anchors: int | None = None
    tokens: int = ENCODER_TOKENS


def usual_for(host: PreTrainedConfig) -> Usual:
    if host.model_type == "whisper":  # every clip has as many frames, and a third of its heads read them all
        return Usual(min(256, host.max_source_positions // 4), softmax_share=1 / 2, num_anchors=64, tokens=900_000)
    if host.is_encoder_decoder and input_kind(host) == "text":  # small errors in the encoder change the answers
        return Usual(window=128, softmax_share=1 / 4)
    if is_decoder(host):
        return Usual(window=DECODER_WINDOW)
    # One layer of full attention makes a long text quadratic. An image or a clip has a bounded length.
    return Usual() if input_kind(host) == "text" else Usual(softmax_share=1 / 4)


@dataclass
class Recipe:
    """What to attach and how hard to train it. A field left at None gets the default that suits the model.

    Args:
        window, sinks, slots, block_size, exact_tokens, num_anchors: see `AttachedOptions`.
        softmax_layers: the layers that keep full attention, or how many.
        tokens: the tokens that transfer and distillation read, together.
        length: the tokens in each training sequence.
        max_length: the tokens to which a table of learned positions is extended. Distillation then reads such rows too.
        train: what distillation changes: the "splat" parameters, those and a "lora", or the "full" weights.
            By default a model with a decoder is not distilled.
        column, split: which text of a table or a data set to read.
    """

    window: int | None = None
    sinks: int | None = None
    softmax_layers: int | Sequence[int] | None = None
    slots: int | None = None
    num_anchors: int | None = None
    tokens: int | None = None
    length: int | None = None
    train: str | None = None
    column: str | None = None
    split: str | None = None
    seed: int = 0
    max_length: int | None = None
    block_size: int | None = None
    exact_tokens: int | None = None

    @classmethod
    def of(cls, **options: Any) -> "Recipe":
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(options.keys() - known):
            raise ValueError(f"Unknown option {unknown[0]!r}. Remove it, or use one of: {', '.join(known)}.")
        return cls(**options)

    def __post_init__(self) -> None:
        if self.sinks is None:
            self.sinks = 0 if self.window == 0 else 4
        for name, (least, most) in LIMITS.items():
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), least, most)
        if self.train not in (None, *TRAINED):
            raise ValueError(f"`train` is {self.train!r}. Use one of: {', '.join(TRAINED)}.")

    def window_of(self, host: PreTrainedConfig) -> int:
        return usual_for(host).window if self.window is None else self.window

    def exact_tokens_of(self, host: PreTrainedConfig) -> int | None:
        """An encoder of text is its teacher up to several windows. None leaves the default of `AttachedOptions`."""
        if self.exact_tokens is not None or is_decoder(host) or input_kind(host) != "text":
            return self.exact_tokens
        return EXACT_WINDOWS * self.window_of(host) or None

    def near_tokens(self, host: PreTrainedConfig) -> int:
        return self.window_of(host) + (self.sinks or 0)

    def check_against(self, host: PreTrainedConfig, training: bool) -> None:
        options = AttachedOptions(**self.attached_options(host, measured=False))
        options.check_against(host)
        if self.max_length is not None:
            check_extension(host, self.max_length)
        if training and set(choosable_layers(host)) <= set(options.softmax_layers):
            raise ValueError("`softmax_layers` names every layer, so there is nothing to train. Keep fewer.")

    def kept_count(self, host: PreTrainedConfig) -> int | None:
        """How many layers to keep as softmax, or None if they are named."""
        available = len(choosable_layers(host))
        count = int(available * usual_for(host).softmax_share) if self.softmax_layers is None else self.softmax_layers
        if type(count) is not int:
            return None
        if not 0 <= count < available:
            raise ValueError(
                f"`softmax_layers` asks for a count of {count} layers, but this model has {available} to convert. "
                f"Keep 0 to {available - 1} of them. Layers are named by a list: [3] in Python, `3,` in a command."
            )
        return count

    def attached_options(self, host: PreTrainedConfig, measured: bool) -> dict[str, Any]:
        """The fields of `AttachedOptions`. Layers that a measurement will choose start out as splat."""
        kept, count, layers = self.softmax_layers, self.kept_count(host), choosable_layers(host)
        if count is not None:
            kept = [] if measured else [layers[(2 * i + 1) * len(layers) // (2 * count)] for i in range(count)]
        anchors = usual_for(host).num_anchors if self.num_anchors is None else self.num_anchors
        sizes = {"window": self.window_of(host), "sinks": self.sinks, "slots": self.slots, "num_anchors": anchors}
        sizes |= {"block_size": self.block_size, "exact_tokens": self.exact_tokens_of(host)}
        given = {name: size for name, size in sizes.items() if size is not None}
        if (
            measured and len(stacks_of(host)) > 1 and not host.is_encoder_decoder
        ):  # images cannot calibrate a text tower
            kept, given = [*stacks_of(host)[0].layers, *kept], given | {"slots": 0}  # type: ignore[misc]
        state = {"softmax_layers": kept, "calibrated": measured, "untrained": not measured}
        options = {"slots": 0} | with_defaults(given, host) | state
        if self.max_length and "teacher_length" in options:
            options["teacher_length"] = self.max_length
        return options

    def budget(self, host: PreTrainedConfig) -> int:
        return self.tokens or (DECODER_TOKENS if is_decoder(host) and not self.max_length else usual_for(host).tokens)

    def sequence_length(self, host: PreTrainedConfig) -> int | None:
        """The tokens in a training row of text. Those of an image or a clip are counted once the model has read one."""
        if input_kind(host) != "text":
            if self.length is not None:
                raise ValueError(f"`length` has no effect on a model of {input_kind(host)}. Remove it.")
            return None
        limit = longest_input(host)
        default = DECODER_LENGTH if is_decoder(host) else SEQ2SEQ_LENGTH if host.is_encoder_decoder else ENCODER_LENGTH
        length = self.length or min(max(default, 4 * self.window_of(host)), limit)
        if length > limit:
            raise ValueError(f"`length` is {length}, but this model sees {limit} tokens. Use a shorter length.")
        return self.beyond_window(length, host)

    def beyond_window(self, length: int, host: PreTrainedConfig) -> int:
        """A training row must reach beyond the window, for the splat memory to have anything to learn."""
        if length <= (near := self.near_tokens(host)) + 1:
            raise ValueError(
                f"Sequences of {length} tokens fit into the window and sinks ({near}), so the splat memory would "
                "learn nothing. Use a smaller `window` or, for text, a greater `length`."
            )
        return length


def choosable_layers(host: PreTrainedConfig) -> list[int]:
    """The layers among which a count of softmax layers is placed: of two stacks, the encoder's."""
    return [index for index in convertible_layers(host) if index in stacks_of(host)[-1].layers]


def longest_input(host: PreTrainedConfig) -> int:
    """The longest input that the teacher was made for."""
    return position_limit(host) or host_length(host)
