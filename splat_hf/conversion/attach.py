"""Give a host model untrained splat layers, or say why it cannot have them."""

import copy
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ..configuration.attached import convertible_layers
from ..configuration.config import AUTO_CLASSES, SplatConfig
from ..modeling import public
from ..modeling.cache import carried_cache
from ..modeling.hosts.families import FAMILIES, family_of
from ..modeling.hosts.model import new_layer
from ..modeling.hosts.sites import find_sites
from .teacher import as_teacher, in_mode, input_device


def check_host(config: PreTrainedConfig) -> None:
    """Refuse, from its config alone, a model that cannot be converted rightly."""
    family, is_encoder = config.model_type, family_of(config).kind == "encoder"
    if family == "splat":
        raise ValueError("This model is already converted. Convert its original, or tune it with `splat-hf train`.")
    if config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        raise ValueError(f"{family} is an encoder-decoder, whose cross-attention cannot be converted.")
    if getattr(config, "quantization_config", None):
        raise ValueError(f"This {family} model is quantised. Convert the original, and quantise the result.")
    is_decoder = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and config.get_text_config() is config
    if is_encoder and getattr(config, "is_decoder", False):
        raise ValueError(f"This {family} model has is_decoder=True. It can be converted only as an encoder.")
    if not is_encoder and not is_decoder:
        raise _unsupported(family, "it is neither a text decoder nor a supported encoder")
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        raise _unsupported(family, "it is a decoder that was made bidirectional")
    if not convertible_layers(config):
        raise ValueError(f"This {family} model has no full-attention layer, so it is linear already.")
    with torch.device("meta"):
        trunk = transformers.AutoModel.from_config(config.__class__.from_dict(config.to_dict()))
    modules = [trunk.get_submodule(site.name) for site in find_sites(trunk)]
    if len(modules) != config.num_hidden_layers:
        raise _unsupported(family, "its layers do not each have one attention on Transformers' attention interface")
    if not is_encoder and not all(getattr(module, "is_causal", False) for module in modules):
        raise _unsupported(family, "it is neither a text decoder nor a supported encoder")


def _unsupported(family: str, reason: str) -> ValueError:
    return ValueError(f"{family} cannot be converted: {reason}. Tested families: {', '.join(FAMILIES)}.")


def auto_class(config: PreTrainedConfig, host_name: str | None) -> Any:
    """The Auto class whose model for this config is called `host_name`, or None."""
    for name in AUTO_CLASSES:
        auto = getattr(transformers, name)
        if type(config) in auto._model_mapping and auto._model_mapping[type(config)].__name__ == host_name:
            return auto
    return None


def attach(host: PreTrainedModel, **options: Any) -> Any:
    """Turn `host` itself into a Splat model with the same head. `options` are the fields of `AttachedOptions`."""
    family = host.config.model_type
    auto = auto_class(host.config, type(host).__name__)
    if auto is None:
        raise ValueError(f"{type(host).__name__} has no Splat head. Load it with one of: {', '.join(AUTO_CLASSES)}.")
    kernel = "eager" if host.config._attn_implementation == "eager" else "sdpa"
    config = SplatConfig(host.config, attn_implementation=kernel, **options)
    untested, source = family not in FAMILIES, host.name_or_path
    training = host.training
    sample = torch.arange(3, 19, device=input_device(host)).unsqueeze(0) % getattr(host.config, "vocab_size", 19)
    expected = _hidden(host.eval(), sample) if untested else None
    host._weight_conversions = None  # they describe the source's files
    try:
        # Transformers learns which hidden states a class can return only when one is built.
        with torch.device("meta"):
            host.__class__ = type(getattr(public, AUTO_CLASSES[auto.__name__])(copy.deepcopy(config)))
        host.attach(config)
        if expected is not None:
            _check_behaviour(host, sample, expected)
    except (AttributeError, KeyError, RuntimeError, StopIteration, TypeError) as error:
        if not untested:
            raise
        raise _unsupported(family, f"its attention does not fit the splat layer ({error!r})") from error
    # Given the teacher's name, peft would load an adapter onto it, and TRL would load it as the reference model.
    host.name_or_path, host.converted_from, config._name_or_path = "", source, _Unsaved()
    return host.train(training)


class _Unsaved(str):
    """An empty name. A loader that is given it calls `str`, and quotes the result in its error."""

    def __str__(self) -> str:
        return "this conversion is only in memory: call save_pretrained, and load it from that folder"

    def __format__(self, spec: str) -> str:
        return ""  # in Trainer's model card


@torch.no_grad()
def _hidden(model: Any, tokens: Tensor, **kwargs: Any) -> Tensor:
    return model.base_model(input_ids=tokens, **{"use_cache": False} | kwargs).last_hidden_state.float()


@torch.no_grad()
def _check_behaviour(model: Any, tokens: Tensor, expected: Tensor) -> None:
    """An untested family may bias, rotate or cache in its own way. Run it, and refuse it unless all of this holds."""
    tolerance = 1e-3 if model.dtype in (torch.float32, torch.float64) else 5e-2

    def require(got: Tensor, want: Tensor, failure: str) -> None:
        if not (got - want).norm() <= tolerance * want.norm():
            raise _unsupported(model.config.backbone_config.model_type, failure)

    with as_teacher(model):
        require(_hidden(model, tokens), expected, "its attention is not a plain softmax over dot products")
    covering = model.config.attached_options()
    covering.window = tokens.shape[1]
    slots = covering.head_slots(model.config.backbone_config)
    with in_mode(model, lambda module: new_layer(module, covering, slots[module.splat_site.layer])):
        require(_hidden(model, tokens), expected, "its rotary embedding has another layout than Llama's")
        prefix = model.base_model(input_ids=tokens[:, :-1], use_cache=True)
        last = _hidden(model, tokens[:, -1:], use_cache=True, **carried_cache(prefix))
        require(last, expected[:, -1:], "it keeps a cache of its own kind")
