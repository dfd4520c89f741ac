"""The rivals of the model benchmarks: a decoder or an encoder on SDPA, and the same weights with splat layers."""

import copy
import math
import random
from pathlib import Path
from statistics import NormalDist
from typing import Any

import torch
from transformers import AutoModel, AutoModelForCausalLM, BertConfig, CompileConfig, GenerationConfig, LlamaConfig

from ...configuration.stacks import stacks_of
from ...conversion import convert
from ...evaluation.loading import is_encoder, load_config, load_model
from ...modeling.hosts.families import input_kind
from ...modeling.hosts.feed_forward import feed_in_pieces
from .calls import CompiledEncoderCalls, DecoderCalls, EncoderCalls
from .measure import BASELINE, Rival

SHARE_SPREAD = 1.75  # the standard deviation of the logs of the heads' slots, as in SmolLM2-135M's conversion
SMOLLM2_135M: dict[str, Any] = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
MINILM_L6: dict[str, Any] = {
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
    "max_position_embeddings": 8192,  # the real model has 512
}


def host_config(name: str) -> Any:
    """The config of the softmax model that `name` is, or was converted from."""
    config = load_config(name)
    host = getattr(config, "backbone_config", config)
    if host is None or input_kind(host) != "text":
        raise ValueError(f"{name} has no softmax text model to compare with. Name one, or one converted from it.")
    return host


def default_config(case: str, longest: int) -> Any:
    if case == "model":
        return LlamaConfig(**SMOLLM2_135M)
    return BertConfig(**MINILM_L6 | {"max_position_embeddings": max(MINILM_L6["max_position_embeddings"], longest)})


def model_label(name: str | None, case: str) -> str:
    kind, shape = ("encoder", "all-MiniLM-L6-v2") if case == "encoder" else ("model", "SmolLM2-135M")
    if name is None:
        return f"Converted {kind}: {shape}'s shape, random weights"
    is_converted = load_config(name).model_type == "splat"
    return f"Converted {kind}: {Path(name).resolve().name}" + ("" if is_converted else ", random splat weights")


def model_rivals(name: str | None, host: Any, device: torch.device, dtype: torch.dtype, compiled: bool) -> list[Rival]:
    """A teacher of the config `host` and its conversion, and if `compiled` both again under `torch.compile`."""
    encoder = is_encoder(host)
    teacher, model = _pair(AutoModel if encoder else AutoModelForCausalLM, name, host, dtype)
    feed_in_pieces(teacher)  # as its conversion does
    for each in (teacher, model):
        each.to(device).eval()
        each.generation_config = GenerationConfig()  # greedy, and with no token that ends a text early
    sides = [(BASELINE, teacher, True), ("splat", model, bool(model.config.softmax_layers))]
    calls = EncoderCalls if encoder else DecoderCalls
    rivals = [Rival(label, calls(each, teacher).prepare, quadratic) for label, each, quadratic in sides]
    if not compiled:
        return rivals
    for (label, _, quadratic), twin in zip(
        sides, (teacher, model) if encoder else _compiling(teacher, model), strict=True
    ):
        prepare = (CompiledEncoderCalls if encoder else DecoderCalls)(twin, teacher).prepare
        task = "prefill" if encoder else "decode"
        rivals.append(Rival(f"{label}, compiled", prepare, quadratic, tasks=(task,), compiled=True))
    return rivals


def _pair(auto: Any, name: str | None, host: Any, dtype: torch.dtype) -> tuple[Any, Any]:
    """A converted checkpoint is taken as it is, beside its host's weights. Any other gets the default conversion."""
    torch.manual_seed(0)
    if name is None:
        given = auto.from_config(copy.deepcopy(host), dtype=dtype)
    else:
        given = load_model(auto, name, "cpu", str(dtype).removeprefix("torch."))
    if given.config.model_type == "splat":
        teacher = auto.from_config(copy.deepcopy(host), attn_implementation="sdpa", dtype=dtype)
        teacher.load_state_dict({key: weight for key, weight in given.state_dict().items() if ".splat." not in key})
        return teacher, given
    # Untrained, it would have no scorer and shut gates, and so less to do than a real conversion.
    model = convert(given)
    model.config.update({"calibrated": True, "untrained": False})
    if not is_encoder(host):
        model.config.slot_shares = uneven_shares(host)
    model.build_layers()
    return given, model


def uneven_shares(host: Any) -> list[list[float]]:
    """Shares of the slots that are as unequal as a real conversion's, where a few heads hold most of them."""
    stack = stacks_of(host)[0]
    count = len(stack.layers) * stack.key_heads
    shares = [math.exp(SHARE_SPREAD * NormalDist().inv_cdf((place + 0.5) / count)) for place in range(count)]
    random.Random(0).shuffle(shares)
    return [shares[first : first + stack.key_heads] for first in range(0, count, stack.key_heads)]


def _compiling(teacher: Any, model: Any) -> tuple[Any, Any]:
    """Twins of the two decoders, on the same weights, whose `generate` compiles its step with the same options."""
    teacher, model = (copy.deepcopy(each, {id(x): x for x in each.parameters()}) for each in (teacher, model))
    config = CompileConfig(dynamic=False)
    config._compile_all_devices = True
    teacher.generation_config.update(cache_implementation="static", compile_config=config)
    model.compile_decoding(dynamic=False)
    return teacher, model
