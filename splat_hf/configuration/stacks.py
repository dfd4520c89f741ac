"""The stacks of layers that are converted. An *irregular* host's were found by running it: its `splat_stacks`."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES


class Stack(NamedTuple):
    causal: bool
    layers: range  # numbered through the whole host, a causal stack's first, so that they index its cache
    heads: int
    key_heads: int
    path: str = ""  # how the name of its list of layers ends  # only: irregular
    limit: int | None = None  # the tokens for which it has learned positions
    unturned: Sequence[int] = ()  # its layers with no rotary  # only: irregular
    config: str = ""  # the name of its sub-config  # only: irregular
    reads: str = "text"  # or "images", or "audio"  # only: irregular
    interleaved: bool = False  # its rotary planes are pairs of neighbouring features  # only: irregular


def stacks_of(host: PreTrainedConfig) -> list[Stack]:
    if hasattr(host, "splat_stacks"):  # only: irregular
        return [Stack(**fields | {"layers": range(*fields["layers"])}) for fields in host.splat_stacks]
    family, heads = host.model_type, host.num_attention_heads
    causal = family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and family not in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return [Stack(causal, range(host.num_hidden_layers), heads, getattr(host, "num_key_value_heads", None) or heads)]


def is_decoder(host: PreTrainedConfig) -> bool:
    """Whether all that is converted is causal."""
    return all(stack.causal for stack in stacks_of(host))


def stack_config(host: PreTrainedConfig, index: int = 0) -> PreTrainedConfig:
    """The part of the config that a stack is built from, such as a wrapper's `text_config`."""
    if hasattr(host, "splat_stacks") and (name := stacks_of(host)[index].config):  # only: irregular
        return operator.attrgetter(name)(host)
    return host


def text_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """The config of a model's text stack, as its host wrote it if the model is a converted one."""
    host = config.backbone_config if type(config).model_type == "splat" else None
    return (host or config).get_text_config()
