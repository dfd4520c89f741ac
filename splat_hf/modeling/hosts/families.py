"""What differs between hosts. A decoder that has no row is run first, and accepted if it behaves like the default."""

from typing import NamedTuple

from transformers import PreTrainedConfig


class Family(NamedTuple):
    kind: str = "decoder"  # or "encoder"
    reads: str = "text"  # or "images"
    projection: str = "o_proj"  # the linear map after the heads, in the attention module or beside it
    positions_follow_pad: bool = False  # its table of positions begins after the padding token's row


_BERT = Family("encoder", projection="output.dense")
FAMILIES = {
    **dict.fromkeys(("llama", "qwen2", "qwen3", "mistral"), Family()),
    "gpt2": Family(projection="c_proj"),
    "gpt_neox": Family(projection="dense"),
    **dict.fromkeys(("gemma2", "gemma3_text", "phi3"), Family()),
    "opt": Family(projection="out_proj"),
    **dict.fromkeys(("olmo2", "mixtral", "qwen3_moe"), Family()),
    "bert": _BERT,
    **dict.fromkeys(("roberta", "xlm-roberta"), _BERT._replace(positions_follow_pad=True)),
    "distilbert": Family("encoder", projection="out_lin"),
    "modernbert": Family("encoder", projection="Wo"),
    "vit": Family("encoder", reads="images"),
}


def family_of(host: PreTrainedConfig) -> Family:
    return FAMILIES.get(host.model_type, Family())


def position_limit(host: PreTrainedConfig) -> int | None:
    """How many tokens a host with learned positions can take. Rotary hosts and native models have no hard limit."""
    rows = getattr(host, "max_position_embeddings", None)
    if rows is None or host.model_type == "splat" or getattr(host, "rope_parameters", None):
        return None
    return rows - (host.pad_token_id + 1 if family_of(host).positions_follow_pad else 0)
