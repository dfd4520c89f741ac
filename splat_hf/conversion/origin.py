"""What a conversion starts from: a name or a loaded model, which may be a Splat model that is calibrated again."""

import copy
import dataclasses
import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from ..configuration.attached import AttachedOptions
from ..configuration.config import SplatConfig
from ..evaluation.loading import load_config
from ..modeling import public
from ..modeling.hosts.families import position_limit
from .companions import Companions
from .extension import before_extension
from .recipe import Recipe
from .source import check_saved_host, load_host, load_preprocessor
from .survey import check_host, survey
from .trainable import what_to_train
from .unfit import quietly

WINDOWED_OPTIONS = ("sinks", "slots", "block_size", "exact_tokens")


class Origin:
    """Making one checks the model, and reads no weight. `revision`, `dtype` and `device_map` are for a name.

    Attributes:
        name: the Hub name or the folder, which is empty for a model that was never saved.
        config: the teacher's: that of the host, with no splat layers and no extension of its positions.
        earlier: the options of a Splat model, or else None.
        extended_to: the `max_length` of a Splat model that has one.
    """

    def __init__(
        self,
        model: PreTrainedModel | str | os.PathLike[str],
        revision: str | None = None,
        dtype: Any = None,
        device_map: Any = None,
        tokenizer: Any = None,
    ) -> None:
        self.revision = revision
        self.dtype = dtype
        self.device_map = device_map
        self.tokenizer = tokenizer
        self.model: Any = None
        if isinstance(model, str | os.PathLike):
            self.name = os.fspath(model)
            if revision is not None and Path(model).is_dir():
                raise ValueError(f"`revision` has no effect on the folder {model}. Name a Hub model, or remove it.")
            found = load_config(self.name, revision=revision)
        else:
            self._take_loaded(model)
            found = model.config
        self.earlier: AttachedOptions | None = None
        if type(found).model_type == "splat":
            self.config = _host_config(found)
            self.earlier = found.attached_options()
        else:
            self.config = copy.deepcopy(found)
        if self.model is None:
            check_saved_host(self.config)
        else:
            self.config.architectures = [getattr(self.model, "host_class", type(self.model)).__name__]
            check_host(self.config)
        self.host_config = self.config
        self.extended_to = position_limit(self.config) if hasattr(self.config, "splat_chunks") else None
        if self.extended_to:
            self.config = before_extension(self.config)

    def _take_loaded(self, model: PreTrainedModel) -> None:
        if not isinstance(model, PreTrainedModel):
            raise ValueError(
                f"Expected a Transformers model or its name, not {type(model).__name__}. Merge any adapter."
            )
        if self.dtype is not None or self.device_map is not None or self.revision is not None:
            raise ValueError(
                "`revision`, `dtype` and `device_map` have no effect on a loaded model. Pass its name, or remove them."
            )
        self.model = model
        self.name = model.name_or_path or getattr(model, "converted_from", "")
        if (companions := getattr(model, "companions", None)) is not None:
            self.revision = companions.revision
            self.tokenizer = self.tokenizer or companions.tokenizer
        elif self.name and not Path(self.name).is_dir():
            self.revision = getattr(model.config, "_commit_hash", None)

    def recipe(self, options: Mapping[str, Any]) -> Recipe:
        """The recipe with these fields. A Splat model keeps its own value of each that is absent or None."""
        given = {name: value for name, value in options.items() if value is not None}
        if self.earlier is None:
            return Recipe.of(**given)
        names = [field.name for field in dataclasses.fields(Recipe) if hasattr(self.earlier, field.name)]
        if bool(given.get("window", self.earlier.window)) != bool(self.earlier.window):
            names = [name for name in names if name not in WINDOWED_OPTIONS]
        kept = {name: getattr(self.earlier, name) for name in names}
        if self.extended_to and given.setdefault("max_length", self.extended_to) < self.extended_to:
            raise ValueError(f"This model has positions for {self.extended_to} tokens. Use that `max_length` or more.")
        return Recipe.of(**kept | given)

    def training_of(self, host: PreTrainedModel, recipe: Recipe) -> Recipe:
        """The recipe with its `train` settled. Calibrating again changes no host weight unless it is asked to."""
        train = what_to_train(host, recipe)
        if self.earlier is not None and train and recipe.train is None:
            train = "splat"
        return dataclasses.replace(recipe, train=train)

    def preprocessor(self) -> Any:
        if self.tokenizer is None and not self.name:
            raise ValueError("This model was never saved, so it has no tokenizer or processor. Pass `tokenizer`.")
        return self.tokenizer or load_preprocessor(self.name, self.revision, self.config)

    def companions(self, recipe: Recipe) -> Companions:
        return Companions(self.name, self.revision, self.config, recipe.max_length, self.tokenizer)

    def host(self, device: torch.device | None = None) -> PreTrainedModel:
        """The teacher, which is never the caller's own model. It goes to `device` unless its caller has placed it."""
        if self.earlier is not None:
            host = self._without_splat_layers()
        elif self.model is not None:
            host = _copy_of(self.model)
        else:
            host = load_host(self.name, self.revision, self.config, self.dtype, self.device_map)
        survey(host.config)
        is_placed = self.model is not None or self.device_map is not None
        return host if is_placed or device is None else host.to(device)

    def _without_splat_layers(self) -> PreTrainedModel:
        config = copy.deepcopy(self.host_config)
        options = {"config": config, "output_loading_info": True}
        with quietly():  # Transformers would list each splat weight as unexpected
            if self.model is None:
                host, report = load_host(self.name, self.revision, config, self.dtype, self.device_map, **options)
            else:
                host, report = self._from_loaded_weights(options)
        if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
            raise ValueError(f"This model has no weight {missing[0]}. Merge any adapter, and save it whole.")
        return host

    def _from_loaded_weights(self, options: dict[str, Any]) -> tuple[PreTrainedModel, dict[str, Any]]:
        model = self.model
        if len({weight.device for weight in model.parameters()}) > 1:
            raise ValueError("This Splat model is spread over devices. Pass its folder, with a `device_map`.")
        weights = {name: weight.clone() for name, weight in model.state_dict().items() if ".splat." not in name}
        host, report = model.host_class.from_pretrained(None, state_dict=weights, dtype=model.dtype, **options)
        host.name_or_path = self.name
        if model.can_generate():
            host.generation_config = copy.deepcopy(model.generation_config)
        return host.to(model.device), report


def _host_config(config: SplatConfig) -> PreTrainedConfig:
    """The config of a Splat model's host, which names the host's class for the head that was saved."""
    if config.backbone_config is None:
        raise ValueError("This is a native Splat model, which has no teacher. Tune it with `splat-hf train`.")
    if getattr(config, "quantization_config", None):
        raise ValueError("This Splat model is quantised. Calibrate the original, and quantise the result.")
    host = AutoConfig.for_model(**config.to_dict()["backbone_config"])
    if config.architectures:
        host.architectures = [getattr(public, config.architectures[-1]).resolve(config).host_class.__name__]
    return host


def _copy_of(model: PreTrainedModel) -> PreTrainedModel:
    """A dispatched model has wrappers around `to` and its like, and their copies would still act on the original."""
    copied = copy.deepcopy(model)
    for name, value in vars(model).items():
        if inspect.isfunction(value) and getattr(getattr(value, "__wrapped__", None), "__self__", None) is model:
            delattr(copied, name)
    return copied
