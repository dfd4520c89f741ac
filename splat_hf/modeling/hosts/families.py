"""The families that are known to be regular. Any other is run first, and `conversion.survey` records what it finds."""

from typing import NamedTuple

from transformers import PreTrainedConfig

from ...configuration.stacks import Stack, stacks_of


class Family(NamedTuple):
    kind: str = "decoder"  # or "encoder"
    reads: str = "text"  # or "images"
    positions_follow_pad: bool = False  # its table of positions begins after the padding token's row


FAMILIES = {
    **dict.fromkeys(("llama", "qwen2", "qwen3", "mistral", "gpt2", "gpt_neox", "gemma2", "gemma3_text"), Family()),
    **dict.fromkeys(("phi3", "opt", "olmo2", "mixtral", "qwen3_moe"), Family()),
    "bert": Family("encoder"),
    **dict.fromkeys(("roberta", "xlm-roberta"), Family("encoder", positions_follow_pad=True)),
    **dict.fromkeys(("distilbert", "modernbert"), Family("encoder")),
    "vit": Family("encoder", reads="images"),
}


def input_kind(host: PreTrainedConfig) -> str:
    """What the host's input is: "text", "images" or "audio"."""
    return (stacks_of(host)[-1] if hasattr(host, "splat_stacks") else FAMILIES.get(host.model_type, Family())).reads


def stack_limit(config: PreTrainedConfig, stack: Stack) -> int | None:
    if stack.path:  # only: irregular
        return stack.limit
    return position_limit(config.get_text_config())


def position_limit(host: PreTrainedConfig) -> int | None:
    """How many tokens a host with learned positions can take. Rotary hosts and native models have no hard limit."""
    if hasattr(host, "splat_stacks"):  # only: irregular
        return stacks_of(host)[-1].limit
    rows = getattr(host, "max_position_embeddings", None)
    if rows is None or host.model_type == "splat" or getattr(host, "rope_parameters", None):
        return None
    if FAMILIES.get(host.model_type, Family()).positions_follow_pad:  # only: encoder
        return rows - host.pad_token_id - 1
    return rows
