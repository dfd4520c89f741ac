"""The options of a converted checkpoint, and which of a host's layers they apply to."""

from dataclasses import dataclass, field

from transformers import PreTrainedConfig

# A model made of sliding layers alone is converted only if they are at least this wide.
WIDE_WINDOW = 1024


@dataclass
class AttachedOptions:
    """How splat attention is attached to a host.

    Args:
        window: each token attends exactly to this many latest tokens, itself included (encoders: on both sides).
        sinks: and to this many first tokens of its document.
        softmax_layers: the layers that keep full softmax attention.
        num_anchors: anchors in each KV head's codebook.
    """

    window: int = 64
    sinks: int = 4
    softmax_layers: list[int] = field(default_factory=list)
    num_anchors: int = 64

    def __post_init__(self) -> None:
        for name, least in (("window", 0), ("sinks", 0), ("num_anchors", 1)):
            value = getattr(self, name)
            if type(value) is not int or value < least:
                raise ValueError(f"`{name}` is {value!r}. Use a whole number of at least {least}.")
        if self.sinks and not self.window:
            raise ValueError("`sinks` has no effect with window=0. Set sinks=0 for pure splat, or give a window.")
        layers = self.softmax_layers
        if not isinstance(layers, list | tuple | range) or any(type(index) is not int for index in layers):
            raise ValueError(f"`softmax_layers` is {layers!r}. Use a list of layer indices.")
        self.softmax_layers = sorted(set(layers))

    def check_against(self, host: PreTrainedConfig) -> None:
        for index in self.softmax_layers:
            if not 0 <= index < host.num_hidden_layers:
                raise ValueError(
                    f"`softmax_layers` holds {index}, which is out of range. Use 0 to {host.num_hidden_layers - 1}."
                )
        reach = host_reach(host)
        if reach is not None and self.window > reach:
            raise ValueError(f"`window` is {self.window}, but this model sees {reach} tokens. Use a smaller window.")


def _sliding(host: PreTrainedConfig) -> list[bool]:
    if kinds := getattr(host, "layer_types", None):
        return [kind != "full_attention" for kind in kinds]
    return [getattr(host, "sliding_window", None) is not None] * host.num_hidden_layers


def host_reach(host: PreTrainedConfig) -> int | None:
    """How many tokens the layers that we convert can see in the host, if they cannot see all."""
    width = getattr(host, "sliding_window", None)
    return width if width and width >= WIDE_WINDOW and all(_sliding(host)) else None


def convertible_layers(host: PreTrainedConfig) -> list[int]:
    """The layers that can become splat. A host's sliding layers are linear already, and stay as they are.

    The exception is a model like Mistral 7B v0.1, whose every layer slides over thousands of tokens.
    """
    wide = host_reach(host) is not None
    return [index for index, sliding in enumerate(_sliding(host)) if wide or not sliding]
