"""A narrow copy of a host, with random weights, and an input that it takes. Its depth and heads' width stay."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig

MOST_WEIGHTS = 2**28
TOKENS, DECODER_TOKENS, VOCABULARY, PADS = 21, 13, 512, 3
PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
HEADS = re.compile(r"(num|encoder|decoder)_(attention_)?heads|n_heads?")
WIDTHS = re.compile(
    r"(output_)?hidden_size|d_model|n_embd|embed_dim|dim|(embedding|projection)_size|word_embed_proj_dim"
)
CEILINGS = {
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|n_inner|hidden_dim|mlp_dim": 32,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 16,
    r".*vocab_size.*": VOCABULARY,
    r".*_token_(id|index)": VOCABULARY - 1,
    r"max_source_positions": 24,
}


def shrunken_host(config: PreTrainedConfig) -> tuple[Any, dict[str, Tensor]]:
    """The trunk, in fp32 with eager attention, and a batch of two inputs. Raises whatever keeps it from running."""
    try:
        return random_host(type(config).from_dict(_shrunken(config.to_dict())))
    except Exception as error:  # a size that the patterns miss may no longer fit the others
        try:
            return random_host(type(config).from_dict(config.to_dict()))
        except MemoryError:
            raise error from None


def _shrunken(fields: dict[str, Any]) -> dict[str, Any]:
    sizes = {name: value for name, value in fields.items() if type(value) is int}
    heads = next((size for name, size in sizes.items() if HEADS.fullmatch(name)), 2)
    for name, size in sizes.items():
        ceiling = next((most for pattern, most in CEILINGS.items() if re.fullmatch(pattern, name)), size)
        sizes[name] = (
            2 if HEADS.fullmatch(name) else size * 2 // heads if WIDTHS.fullmatch(name) else min(size, ceiling)
        )
    if "num_key_value_heads" in sizes:
        sizes["num_key_value_heads"] = 2 if fields["num_key_value_heads"] == heads else 1
    if {"image_size", "patch_size"} <= sizes.keys():
        sizes["image_size"] = min(sizes["image_size"], 4 * sizes["patch_size"])
    parts = {name: _shrunken(x) for name, x in fields.items() if isinstance(x, dict) and "model_type" in x}
    return fields | sizes | parts


def random_host(config: PreTrainedConfig, auto: Any = AutoModel) -> tuple[Any, dict[str, Tensor]]:
    """The model that `auto` builds from a small `config`, with random weights, and a batch that it takes."""
    from accelerate import init_empty_weights  # `import splat_hf` does not need it

    with init_empty_weights(include_buffers=False):
        host = auto.from_config(config, **PLAIN).eval()
    if sum(weight.numel() for weight in host.parameters()) > MOST_WEIGHTS:
        raise MemoryError("it could not be made small")
    for module in host.modules():
        for name, weight in module._parameters.items():
            if weight is not None:
                # No weight is left at zero, where a host's initialiser would hide what it does.
                noise = torch.randn(weight.shape)
                noise = noise / weight[0].numel() ** 0.5 if weight.ndim > 1 else noise / 4 + ("bias" not in name)
                module._parameters[name] = nn.Parameter(noise.to(weight.dtype), requires_grad=False)
    failure: Exception = ValueError("it takes no text, images or audio")
    for inputs in _candidates(host):
        try:
            host(**inputs)
            return host, inputs
        except Exception as error:
            failure = error
    raise failure


def _candidates(host: Any) -> Iterator[dict[str, Tensor]]:
    """A wrapper runs on text alone, and a pair of towers needs an image too."""
    config, takes = host.config, inspect.signature(host.forward).parameters
    ids = torch.arange(5, 5 + 2 * TOKENS).view(2, TOKENS) % getattr(config.get_text_config(), "vocab_size", VOCABULARY)
    text = {"input_ids": ids, "attention_mask": (torch.arange(TOKENS) >= torch.tensor([[0], [PADS]])).long()}
    answer = {"decoder_input_ids": ids[:, :DECODER_TOKENS]} if config.is_encoder_decoder else {}
    vision, bands = getattr(config, "vision_config", config), getattr(config, "num_mel_bins", 80)
    side = getattr(vision, "image_size", 224)
    image = {"pixel_values": (getattr(vision, "num_channels", 3), *([side] * 2 if isinstance(side, int) else side))}
    shapes = [
        image,
        {"input_values": (8000,)},
        {"input_values": (getattr(config, "max_length", 100), bands)},
        {"input_features": (bands, 2 * getattr(config, "max_source_positions", 24))},
        {"input_features": (96, getattr(config, "feature_projection_input_dim", bands))},
    ]
    if "input_ids" in takes:
        yield text | answer
    for shape in shapes[:1] if "input_ids" in takes else shapes:
        if shape.keys() <= takes.keys():
            media = {name: torch.randn(2, *size) for name, size in shape.items()}
            yield (text if "input_ids" in takes else {}) | media | answer
