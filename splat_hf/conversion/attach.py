"""Give a host model untrained splat layers."""

import copy
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from ..configuration.config import AUTO_CLASSES, SplatConfig
from ..configuration.stacks import stacks_of
from ..modeling import public
from ..modeling.hosts.sites import find_sites


def auto_class(config: PreTrainedConfig, host_name: str | None) -> Any:
    """The Auto class whose model for this config is called `host_name`, or None."""
    for name in AUTO_CLASSES:
        auto = getattr(transformers, name)
        if host_name in _class_names(auto, config):
            return auto
    return None


def _class_names(auto: Any, config: PreTrainedConfig) -> list[str]:
    found = auto._model_mapping.get(type(config), ())
    return [kind.__name__ for kind in (found if isinstance(found, tuple) else [found])]


def check_head(host: PreTrainedModel) -> Any:
    """The Auto class of `host`, which needs no weights. Some heads leave out a stack that their family has."""
    auto, stacks = auto_class(host.config, type(host).__name__), stacks_of(host.config)
    if auto is None or sum(not site.cross for site in find_sites(host, stacks)) != stacks[-1].layers.stop:
        raise no_head(host.config, type(host).__name__)
    if auto is transformers.AutoModelForCausalLM and not stacks[0].causal:
        raise ValueError(f"{type(host).__name__} cannot be converted: it generates on attention that reads both ways.")
    return auto


def no_head(config: PreTrainedConfig, host_name: str) -> ValueError:
    if host_name.endswith("EncoderModel"):  # another head would get a decoder of random weights
        return ValueError(f"{host_name} cannot be converted: it is an encoder-decoder without its decoder.")
    autos = [name for name in AUTO_CLASSES if type(config) in getattr(transformers, name)._model_mapping]
    others = [name for name in autos if getattr(transformers, name) is not auto_class(config, host_name)]
    return ValueError(f"{host_name} has no Splat head. Load and save it with one of: {', '.join(others)}.")


def attach(host: PreTrainedModel, **options: Any) -> Any:
    """Turn `host` itself into a Splat model with the same head. `options` are the fields of `AttachedOptions`."""
    kernel = "eager" if host.config._attn_implementation == "eager" else "sdpa"
    config = SplatConfig(host.config, attn_implementation=kernel, **options)
    auto, source, training = check_head(host), host.name_or_path, host.training
    if len(_class_names(auto, host.config)) > 1:
        host.config.splat_head = type(host).__name__
    host._weight_conversions = None  # they describe the source's files
    # Transformers learns which hidden states a class can return only when one is built.
    with torch.device("meta"):
        host.__class__ = type(getattr(public, AUTO_CLASSES[auto.__name__])(copy.deepcopy(config)))
    host.attach(config)
    # Given the teacher's name, peft would load an adapter onto it, and TRL would load it as the reference model.
    host.name_or_path, host.converted_from, config._name_or_path = "", source, _Unsaved()
    return host.train(training)


class _Unsaved(str):
    """An empty name. A loader that is given it calls `str`, and quotes the result in its error."""

    def __str__(self) -> str:
        return "this conversion is only in memory: call save_pretrained, and load it from that folder"

    def __format__(self, spec: str) -> str:
        return ""  # in Trainer's model card
