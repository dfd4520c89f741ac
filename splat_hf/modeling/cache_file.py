"""A conversation's cache as one safetensors file. Layer i's tensors are named `i.NAME`, and the rest is metadata."""

import json
import re
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from transformers import Cache, DynamicCache, StaticCache
from transformers.integrations.accelerate import load_offloaded_parameter

from ..configuration.stacks import text_config
from .cache import SplatCacheLayer, first_splat_layer, state_layer, tensors_of
from .marks import Marks, Row
from .native.placement import give_ledger
from .turns import active_adapters, adapted_modules, adapters_in_use, check_adapters, current_marks

CACHE_VERSION, MOST_TOKENS = 2, 2**28
_SAVED_LAYERS = re.compile(r"(SplatCache|Dynamic|Static)(SlidingWindow)?Layer(WithLedger)?")
# What a cache depends on besides the weights, and a user can change when loading them.
_SETTINGS = ["window", "sinks", "slots", "slot_shares", "splat_layers", "sliding_window", "teacher_length"]
_SETTINGS += ["rope_parameters", "rope_theta", "address_temperature", "write_rule", "num_attention_heads"]


def save_cache(model: Any, cache: Cache, path: str | Path) -> None:
    """Write what `generate` or `forward` returned as its cache. A failed write leaves an older file as it was."""
    header: dict[str, Any] = _identity(model, CACHE_VERSION) | {"version": CACHE_VERSION, "seen": []}
    tensors: dict[str, torch.Tensor] = {}
    for index, layer in enumerate(getattr(cache, "layers", [cache])):
        if not _SAVED_LAYERS.fullmatch(kind := type(layer).__name__):
            raise ValueError(f"Only a dynamic or a static cache can be saved, and this holds a {kind}.")
        header["seen"].append(seen := int(layer.get_seq_length()))
        if seen and hasattr(layer, "is_splat") != (index in header["splat_layers"]):
            raise ValueError(f"This cache is another model's: its layer {index} is a {kind}.")
        tensors |= {f"{index}.{name}": _packed(x) for name, x in _held_by(layer, seen).items()}
    if (marks := current_marks(cache)) is not None:
        check_adapters(model.base_model, marks)
        header["marks"] = marks.to_json()
    lengths = [layer.get_max_length() for layer in cache.layers if layer.is_compileable]
    text = json.dumps(header | {"static_length": max(lengths, default=0)})
    save_file(tensors, path, {"splat_cache": text, "checksum": _seal(text, tensors)})


def _held_by(layer: Any, seen: int) -> dict[str, torch.Tensor]:
    state: Any = getattr(layer, "state", None)
    held = tensors_of(state) | ({"sizes": torch.tensor(state.parts.sizes)} if hasattr(state, "parts") else {})
    if seen and not held:  # a static layer's buffers are longer than its tokens
        held = {"keys": layer.keys[:, :, :seen], "values": layer.values[:, :, :seen]}
    if getattr(layer, "ledger", None) is not None:  # only: native
        held["ledger"] = layer.ledger
    return held


def load_cache(model: Any, path: str | Path) -> Cache:
    """The cache that `save_cache` wrote, on this model's devices."""
    header, tensors = _read(path)
    for name, value in _identity(model, header["version"]).items():
        if (saved := header.get(name, value)) != value:
            raise ValueError(f"{path} is from another model: it has {name}={saved!s:.80}, and this one {value!s:.80}.")
    size = header["static_length"]
    cache = StaticCache(model.config, max_cache_len=size) if size else DynamicCache(config=model.config)
    blocks = next(x for x in model.base_model.get_decoder().modules() if isinstance(x, torch.nn.ModuleList))
    for index, (block, seen) in enumerate(zip(blocks, header["seen"], strict=False)):
        # An offloaded block keeps its weights on the meta device between calls.
        device = getattr(getattr(block, "_hf_hook", None), "execution_device", next(block.parameters()).device)
        own = {name.partition(".")[2]: x for name, x in tensors.items() if name.startswith(f"{index}.")}
        held = {name: x.to(device, copy=True) for name, x in own.items()}  # those are views of the file
        if held and index in header["splat_layers"]:
            state_layer(cache, index).store(_state_from(model, index, held, header), seen)
        elif held:  # a sliding layer has seen more than it holds
            cache.update(held["keys"], held["values"], index)
            setattr(cache.layers[index], "cumulative_length_int" if size else "cumulative_length", seen)
        if "ledger" in held:  # only: native
            give_ledger(cache.layers[index], held["ledger"])
    if (layer := first_splat_layer(cache)) is not None:
        layer.marks = _marks_from(header, layer, active_adapters(model.base_model))
    return cache


def _read(path: str | Path) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            notes, tensors = file.metadata() or {}, {name: file.get_tensor(name) for name in file.offset_keys()}
        header = json.loads(text := notes["splat_cache"])
        if header["version"] > CACHE_VERSION:
            raise ValueError(f"{path} has the newer cache format {header['version']}. Upgrade splat_hf.")
        if notes["checksum"] != _seal(text, tensors) or max([header["static_length"], *header["seen"]]) > MOST_TOKENS:
            raise SafetensorError("its checksum or its length is wrong")
    except (SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged, or is not a file of `save_cache`: {error}") from None
    return header, tensors


def _marks_from(header: dict[str, Any], layer: SplatCacheLayer, adapters: str) -> Marks:
    """Version 1 does not say where the padding was, so the next call's mask is taken at its word."""
    if "marks" in header:
        return Marks.from_json(header["marks"], adapters)
    count = len(next(iter(tensors_of(layer.state).values())))
    deltas = [delta for (delta,) in header.get("rope_deltas", [[None]])]
    rows = tuple(Row(rope_delta=deltas[index * len(deltas) // count]) for index in range(count))
    return Marks(int(layer.seen), rows, adapters, is_text=False, knows_padding=False)


def _packed(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the usual strides, which `contiguous` does not give to an axis of size 1."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _state_from(model: Any, index: int, tensors: dict[str, torch.Tensor], header: dict[str, Any]) -> Any:
    """A native layer's state is the tensors themselves. A converted model's layers know their own."""
    return tensors if model.config.backbone_config is None else model.saved_state(index, tensors, header)


def _identity(model: Any, version: int) -> dict[str, Any]:
    if model.config.is_encoder_decoder:  # only: irregular
        raise ValueError("An encoder-decoder's cache belongs to one input, and is not saved. Generate from that input.")
    holders, total = (text_config(model.config), model.config), 0
    settings = {name: getattr(holder, name) for name in _SETTINGS for holder in holders if hasattr(holder, name)}
    if getattr(model.config, "teacher_length", None):
        options = model.config.attached_options()
        settings |= {"block_size": options.block(), "exact_tokens": options.exact()}
    # The bits of each row are added up on its own device, at the speed of memory. Names differ between versions.
    idle = _idle_adapters(model) if version > 1 else set()
    for name, x in model.state_dict().items():
        if idle.intersection(name.split(".")):
            continue
        x = torch.atleast_1d((load_offloaded_parameter(model, name) if x.is_meta else x).dequantize().float())
        total += zlib.crc32(x.view(torch.int32).sum(-1, dtype=torch.int32).cpu().numpy().tobytes())
    settings = {"model_type": holders[0].model_type, **settings, "dtype": model.dtype, "weights": f"{total:x}"}
    settings["adapter_scales"] = sorted(re.findall(r"scale ([^)]+)", active_adapters(model)))
    return json.loads(json.dumps(settings, default=str))


def _idle_adapters(model: Any) -> set[str]:
    """The names of the adapters that are loaded but take no part. They are left out of the model's identity."""
    modules = adapted_modules(model)
    holders = (getattr(module, name) for module in modules for name in module.adapter_layer_names)
    loaded = {name for holder in holders for name in holder}
    return loaded - {name for module in modules for name in adapters_in_use(module)}


def _seal(header: str, tensors: dict[str, torch.Tensor]) -> str:
    parts = [(n, x.dtype, *x.shape, zlib.crc32(x.flatten().view(torch.uint8).numpy().data)) for n, x in tensors.items()]
    return str(zlib.crc32(f"{header}{sorted(parts)}".encode()))
