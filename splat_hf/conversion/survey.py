"""Decide, before any weight is read, whether a host can be converted rightly, and what in it is to be converted.

A family that the table does not list is run as a shrunken copy. The first run watches what its layers hand to the
attention function. The second converts it, and requires each attention's output to be the teacher's. If the family has
a head that generates, a third requires the same throughout `generate`.
"""

import copy
import functools
import inspect
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    Cache,
    DynamicCache,
    EncoderDecoderCache,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
)

from ..configuration.attached import convertible_layers, host_reach
from ..configuration.config import AUTO_CLASSES
from ..configuration.stacks import Stack, stacks_of
from ..modeling.cache import carried_cache
from ..modeling.hosts.families import FAMILIES, position_limit
from ..modeling.hosts.irregular import in_halves
from ..modeling.hosts.mask import LazyMask
from ..modeling.hosts.model import head_width
from ..modeling.hosts.sites import Site, attention_modules, find_sites, recorded_attention
from ..ops.rotary import turn
from .attach import attach, auto_class, check_head
from .shrinking import random_host, shrunken_host
from .teacher import as_teacher, splat_sites
from .unfit import NOT_ON_INTERFACE, OWN_GENERATION, OWN_MASK, Unfit, blaming, quietly

TOLERANCE = 1e-3
NEW_TOKENS = 3
WATCHING = "splat_survey"


def check_host(config: PreTrainedConfig) -> None:
    """Refuse a model that cannot be converted rightly. The config of an irregular one is given its `splat_stacks`."""
    family, text = type(config).model_type, config.get_text_config()
    if family == "splat":
        raise ValueError("This model is already converted. Calibrate it again with `splat-hf convert`.")
    if getattr(config, "quantization_config", None):
        raise ValueError(f"This {family} model is quantised. Convert the original, and quantise the result.")
    if family in FAMILIES and FAMILIES[family].kind == "encoder" and getattr(config, "is_decoder", False):
        raise ValueError(f"This {family} model has is_decoder=True. It can be converted only as an encoder.")
    if getattr(config, "add_cross_attention", False) and not config.is_encoder_decoder:
        raise _refusal(family, "it is the decoder of an encoder-decoder, without its encoder")
    if (getattr(text, "use_bidirectional_attention", False) and text is config) or not getattr(text, "is_causal", True):
        raise _refusal(family, "it is a decoder that was made bidirectional")
    survey(config)
    if _generates_without_decoder(config):
        raise _refusal(family, "its head generates, but its attention reads in both directions (is_decoder=False)")
    if not convertible_layers(config):
        if "hybrid" in (getattr(text, "layer_types", None) or ()):
            raise _refusal(family, "its attention shares each layer's cache with a recurrent state")
        raise ValueError(f"This {family} model has no full-attention layer, so it is linear already.")


def _generates_without_decoder(config: PreTrainedConfig) -> bool:
    """Whether a causal language model's head sits on an encoder. With no head named, it is the family's only one."""
    if any(stack.causal for stack in stacks_of(config)):
        return False
    if config.architectures:
        return auto_class(config, config.architectures[0]) is transformers.AutoModelForCausalLM
    return _head_classes(config) == [transformers.AutoModelForCausalLM]


def _head_classes(config: PreTrainedConfig) -> list[Any]:
    """The Auto classes that give this family a head."""
    autos = [getattr(transformers, name) for name in AUTO_CLASSES if name != "AutoModel"]
    return [auto for auto in autos if type(config) in auto._model_mapping]


def _refusal(family: str, reason: str) -> ValueError:
    return ValueError(
        f"{family} cannot be converted: {reason}. A model with one plain softmax attention in each layer would work, "
        "such as llama, qwen3, gemma3, llava, bert, dinov2, wav2vec2, t5 or whisper."
    )


def survey(config: PreTrainedConfig) -> None:
    """Record the stacks of an irregular host on its config."""
    if config.model_type in FAMILIES or hasattr(config, "splat_stacks"):
        return
    fields = {name: x for name, x in config.to_dict().items() if name not in ("dtype", "_name_or_path")}
    try:
        if stacks := _findings(config.__class__, json.dumps(fields, default=str)):
            config.splat_stacks = copy.deepcopy(stacks)
    except Unfit as unfit:
        raise _refusal(config.model_type, str(unfit)) from unfit.__cause__


@functools.lru_cache(64)
def _findings(kind: Any, fields: str) -> list[dict[str, Any]]:
    config = kind.from_dict(json.loads(fields))
    if kind not in transformers.MODEL_MAPPING:
        raise Unfit("AutoModel has no trunk for it")
    if any("heads" in name for name in config.get_text_config().per_layer_attributes or ()):
        raise Unfit("its layers differ in their number of heads")
    with torch.random.fork_rng([]), torch.device("cpu"), torch.inference_mode(False), torch.no_grad(), quietly():
        torch.manual_seed(0)
        with blaming("a small copy of it does not run on text, an image or audio"):
            host, inputs = shrunken_host(config)
        with blaming(NOT_ON_INTERFACE):
            calls = _watch(copy.deepcopy(host), inputs)
        with blaming("its attention does not fit the splat layer"):
            stacks = _describe(host, calls, inputs)
            regular = copy.deepcopy(host) if _looks_regular(host, stacks, calls) else None
            host.config.splat_stacks = list(map(_as_fields, stacks))
            _check_calls(host, calls)
            with suppress(Exception):  # it gets another chance, as an irregular host
                if regular is not None:
                    _check_outputs(regular, inputs)
                    _check_generation(regular.config.backbone_config)
                    return []
            _check_outputs(host, inputs)
        with blaming(OWN_GENERATION):
            _check_generation(host.config.backbone_config)
    return [_as_fields(stack._replace(**_heads(config, stack))) for stack in stacks]


def _as_fields(stack: Stack) -> dict[str, Any]:
    return stack._asdict() | {"layers": [stack.layers.start, stack.layers.stop], "unturned": list(stack.unturned)}


class _Call(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Any
    given: dict[str, Any]
    reads_length: bool  # of the cache


class _WatchedCache(DynamicCache):
    asked = False

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        self.asked = True
        return 0

    def update(self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return key, value


def _record(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **given: Any) -> Any:
    module.calls.append(_Call(query, key, value, attention_mask, given, module.watched.asked))
    return value.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[3]), None


AttentionInterface.register(WATCHING, _record)
AttentionMaskInterface.register(WATCHING, LazyMask)


def _watch(host: Any, inputs: dict[str, Tensor]) -> dict[str, _Call]:
    """What each self-attention passes on when all its tokens are alike, so that only position tells them apart."""

    def level(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        paired = any(isinstance(x, EncoderDecoderCache) for x in kwargs.values())
        cache = EncoderDecoderCache(module.watched, DynamicCache()) if paired else module.watched
        kwargs = {name: cache if isinstance(x, Cache) else x for name, x in kwargs.items()}
        states = args[0] if args else kwargs["hidden_states"]
        alike = states[:1, :1].expand_as(states).contiguous()
        return ((alike, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": alike})

    for module in host.modules():
        module.calls, module.watched = [], _WatchedCache()
        if isinstance(getattr(module, "config", None), PreTrainedConfig):
            module.config._attn_implementation_internal = WATCHING
    found = {name: host.get_submodule(name) for name, *_, cross in recorded_attention(host) if not cross}
    for module in found.values():
        module.register_forward_pre_hook(level, with_kwargs=True)
    if found:
        host(**inputs, **_caching(host, True))
    if {len(module.calls) for module in found.values()} - {0} != {1}:
        raise Unfit(NOT_ON_INTERFACE)
    return {name: module.calls[0] for name, module in found.items() if module.calls}


def _caching(host: Any, wanted: bool) -> dict[str, bool]:
    return {"use_cache": wanted} if hasattr(host.config.get_text_config(), "use_cache") else {}


def _describe(host: Any, calls: dict[str, _Call], inputs: dict[str, Tensor]) -> list[Stack]:
    if any(call.value.shape[3] != call.key.shape[3] for call in calls.values()):
        raise Unfit("its keys and values differ in width, as in latent attention")
    if any(isinstance(call.mask, Tensor) for call in calls.values()):
        raise Unfit(OWN_MASK)
    if len({call.key.data_ptr() for call in calls.values()}) < len(calls):
        raise Unfit("some of its layers read the keys and values of another")
    called = (found for found in recorded_attention(host) if found[0] in calls)
    groups = [list(group) for _, group in itertools.groupby(called, lambda found: found[2])]
    groups.sort(key=lambda group: not _is_causal(host, group[0][0], calls))
    if [_is_causal(host, group[0][0], calls) for group in groups] not in ([True], [False], [True, False]):
        raise Unfit(f"its attention is spread over {len(groups)} stacks of layers that are no encoder and decoder")
    media = "images" if "pixel_values" in inputs else "text" if "input_ids" in inputs else "audio"
    stacks: list[Stack] = []
    for group in groups:
        (name, owner, path, *_), first = group[0], sum(len(stack.layers) for stack in stacks)
        if [found[3] for found in group] != list(range(len(host.get_submodule(path)))):
            raise Unfit(NOT_ON_INTERFACE)
        causal, own = _is_causal(host, name, calls), host.get_submodule(name).config
        heads = calls[name].query.shape[1], calls[name].key.shape[1]
        part = max([("", host.config), *_parts(host.config)], key=lambda x: (x[1] is own, type(x[1]) is type(own)))[0]
        stack = Stack(
            causal, range(first, first + len(group)), *heads, path, config=part, reads="text" if causal else media
        )
        stack = stack._replace(**_heads(host.config, stack))
        sites = [site for site in find_sites(host, [stack]) if not site.cross]
        if stack.reads == "text" and sites[0].embedding is None:
            stack = stack._replace(limit=_table_limit(host.get_submodule(owner), causal))
        if causal and sites[0].embedding is not None:
            layouts = {site.layer: _rotary_layout(site, calls[site.name].key) for site in sites}
            unturned = [layer for layer, layout in layouts.items() if layout is None]
            stack = stack._replace(interleaved="pairs" in layouts.values(), unturned=unturned)
        stacks.append(stack)
    return stacks


def _is_causal(host: Any, name: str, calls: dict[str, _Call]) -> bool:
    if calls[name].mask is None:
        return calls[name].given.get("is_causal", getattr(host.get_submodule(name), "is_causal", False))
    return not calls[name].mask.arguments["mask_function"](*torch.tensor([0, 0, 0, 1]))


def _parts(config: PreTrainedConfig) -> Iterator[tuple[str, PreTrainedConfig]]:
    for name in config.sub_configs:
        if (part := getattr(config, name)) is not None:
            yield name, part
            yield from ((f"{name}.{inner}", x) for inner, x in _parts(part))


def _heads(host: PreTrainedConfig, stack: Stack) -> dict[str, Any]:
    """Those that this config states, for a stack that was seen with or without grouped heads."""
    config = dict(_parts(host)).get(stack.config, host)
    own = getattr(config, f"{'decoder' if stack.causal else 'encoder'}_attention_heads", None)
    heads = own or config.num_attention_heads
    return {"heads": heads, "key_heads": heads if stack.heads == stack.key_heads else config.num_key_value_heads}


def _table_limit(trunk: Any, causal: bool) -> int | None:
    rows = (causal and getattr(trunk.config, "max_target_positions", None)) or position_limit(trunk.config)
    for name, table in trunk.named_modules():
        if "position" in name and isinstance(table, nn.Embedding) and table.num_embeddings == rows:
            return rows - (0 if table.padding_idx is None else table.padding_idx + 1)
    return rows


def _rotary_layout(site: Site, key: Tensor) -> str | None:
    """How the keys of like tokens were turned: not at all, in planes across the "halves", or in "pairs"."""
    cos, sin = site.rotary(key).angles(-torch.arange(key.shape[2]))
    key = key[0]
    for layout in (None, "halves", "pairs"):
        plain = key if layout is None else turn(in_halves(key, cos.shape[-1]) if layout == "pairs" else key, cos, sin)
        if _agree(plain, plain[:, :1].expand_as(plain)):
            return layout
    raise Unfit("its rotary embedding has an unknown layout")


def _agree(got: Tensor, want: Tensor) -> bool:
    return bool((got - want).norm() <= TOLERANCE * want.norm())


def _looks_regular(host: Any, stacks: list[Stack], calls: dict[str, _Call]) -> bool:
    config = host.config
    if not getattr(config, "rope_parameters", None) and any(site.embedding for site in find_sites(host, stacks)):
        return False  # it would be taken for a tabled host, which ships no rotary
    terms = (call.given.get(name) for call in calls.values() for name in ("s_aux", "position_bias"))
    if config.is_encoder_decoder or config.is_heterogeneous or stacks[0].config or any(x is not None for x in terms):
        return False
    return [stack._replace(path="", unturned=tuple(stack.unturned)) for stack in stacks] == [
        stacks_of(config)[0]._replace(limit=position_limit(config))
    ]


def _check_calls(host: Any, calls: dict[str, _Call]) -> None:
    """Refuse what would go wrong only on a longer input than the sample."""
    layers, reach = convertible_layers(host.config), host_reach(host.config)
    for site in find_sites(host, stacks_of(host.config)):
        if site.cross or site.layer not in layers:
            continue
        call, module = calls[site.name], host.get_submodule(site.name)
        shape = call.query.shape[1], call.key.shape[1], call.key.shape[3]
        if shape != (site.stack.heads, site.stack.key_heads, head_width(module)):
            raise Unfit("its heads are not those that its config states")
        mask = {} if call.mask is None else call.mask.arguments
        if mask.get("use_vmap") or mask.get("local_size") not in (None, reach):
            raise Unfit("a layer that its config calls full attention has a mask of its own")
        bias = call.given.get("position_bias")
        shared = "position_bias" in inspect.signature(module.forward).parameters
        if bias is not None and not (shared and hasattr(module, "relative_attention_max_distance")):
            raise Unfit("it adds a bias to its scores that is not T5's")
        if call.reads_length and bias is None:
            raise Unfit("its attention depends on the length of its cache")


def _check_outputs(host: Any, inputs: dict[str, Tensor]) -> None:
    """Convert `host` itself, with a window that covers the input, and compare the output of each attention."""
    names = {host.get_submodule(site.name): site for site in find_sites(host, stacks_of(host.config))}
    expected: dict[nn.Module, Tensor] = {}
    live = inputs.get("attention_mask", torch.ones(2, 0))[..., None]

    def run(failure: str = "", part: slice = slice(None), **changes: Any) -> Any:
        def compare(module: nn.Module, args: Any, output: Any) -> Any:
            got, own = output[0], part if names[module].stack.causal else slice(None)
            want = expected.setdefault(module, got)
            seen = live[:, own] if want.shape[1] == live.shape[1] else 1
            if not _agree(got * seen, want[:, own] * seen):
                raise Unfit(failure)
            return want[:, own], *output[1:]  # so that rounding does not build up from layer to layer

        with ExitStack() as hooks:
            for module in names:
                hooks.enter_context(module.register_forward_hook(compare))
            return host(**inputs | _caching(host, False) | changes)

    run("a small copy of it gives outputs that are not finite")
    run("it gives other outputs each time, as a model does that hides or shuffles its tokens at random")
    window = max(x.shape[1] for x in expected.values())
    _attach_window(host, window)
    with as_teacher(host):
        run("its attention is not a plain softmax over dot products")
    run("its attention does not equal the splat layer's window")
    if any(module.splat_site.stack.causal for module in attention_modules(host)) and _caching(host, True):
        name = "decoder_input_ids" if host.config.is_encoder_decoder else "input_ids"
        shorter = {"attention_mask": inputs["attention_mask"][:, :-1]} if name == "input_ids" else {}
        failure, ids = "it keeps a cache of its own kind", inputs[name]
        prefix = run(failure, slice(-1), use_cache=True, **{name: ids[:, :-1]}, **shorter)
        run(failure, slice(-1, None), use_cache=True, **{name: ids[:, -1:]}, **carried_cache(prefix))


def _attach_window(host: PreTrainedModel, window: int) -> None:
    """Convert `host` itself to a plain window, which its splat layers compute themselves."""
    attach(host, window=window, sinks=0, slots=0, num_anchors=1, transformers_version=None)
    for module in splat_sites(host).values():  # a layer would hand an input that fits it to the teacher
        module.splat.register_forward_pre_hook(lambda _, args: (*args[:3], args[3]._replace(teacher=None)))


def _check_generation(config: PreTrainedConfig) -> None:
    """Compare each attention's output throughout `generate`, which prepares a cache and inputs of its own.

    `config` is that of the shrunken trunk that has passed the other checks.
    """
    expected: dict[nn.Module, list[Tensor]] = defaultdict(list)
    try:
        host, inputs = _generating_host(config)
        attentions = [host.get_submodule(site.name) for site in find_sites(host, stacks_of(host.config))]
        _generate(host, inputs, attentions, lambda module, args, output: expected[module].append(output[0]))
    except Exception:  # the teacher does not generate either, so there is nothing to compare
        return

    def compare(module: nn.Module, args: Any, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        want = expected[module].pop(0)
        if output[0].shape != want.shape or not _agree(output[0][:, -1], want[:, -1]):  # the last token is no pad
            raise Unfit(OWN_GENERATION)
        return want, *output[1:]  # so that both choose the same tokens

    longest = max(output.shape[1] for outputs in expected.values() for output in outputs)
    _attach_window(host, longest + NEW_TOKENS)
    _generate(host, inputs, attentions, compare)


def _generating_host(config: PreTrainedConfig) -> tuple[Any, dict[str, Tensor]]:
    """A copy with the family's generating head, and an input for it. Raises if there is none."""
    if not stacks_of(config)[0].causal:
        raise LookupError("it has no decoder")
    auto = next(auto for auto in _head_classes(config) if auto._model_mapping[type(config)].can_generate())
    host, inputs = random_host(type(config).from_dict(config.to_dict()), auto)
    check_head(host)
    return host, inputs


def _generate(host: PreTrainedModel, inputs: dict[str, Tensor], watched: list[nn.Module], hook: Callable) -> None:
    """Generate a few tokens greedily, with `hook` after each of the `watched` modules."""
    settings = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    settings["decoder_start_token_id"] = 0  # a checkpoint may state it only in its generation config
    with ExitStack() as hooks:
        for module in watched:
            hooks.enter_context(module.register_forward_hook(hook))
        # Whisper's own `generate` ends in this one, and needs settings that only a real checkpoint has.
        GenerationMixin.generate(host, **inputs, **settings)
