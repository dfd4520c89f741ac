"""`SplatConfig`: one config for converted checkpoints and for native models."""

import dataclasses
import os
from typing import Any, ClassVar

from transformers import AutoConfig, PreTrainedConfig

from .attached import AttachedOptions, convertible_layers, is_decoder, with_defaults
from .native import NativeOptions
from .shipping import ENTRY, ShipsCode, write_code

FORMAT_VERSION = 2
MOST_LABELS = 2**22
_TASKS = ("CausalLM", "MaskedLM", "SequenceClassification", "TokenClassification", "QuestionAnswering")
AUTO_CLASSES = {"AutoModel": "SplatModel"} | {
    f"AutoModelFor{task}": f"SplatFor{task}" for task in (*_TASKS, "ImageClassification")
}
# A native model has no limit, but tools such as lm-eval cut the input short unless a config states a length.
NATIVE_LENGTH = 2**20  # only: native

_OPTIONS: dict[str, Any] = {
    "converted": AttachedOptions,  # only: converted
    "native": NativeOptions,  # only: native
}
# Every config has these, so they exist twice in a converted one, and the two copies must agree.
_MIRRORED = (
    *("id2label", "label2id", "problem_type", "dtype"),
    *("return_dict", "output_hidden_states", "chunk_size_feed_forward"),
)
_OWN = {"backbone_config", "format_version", "architectures", "auto_map", "quantization_config"}
_OWN |= {field.name for field in dataclasses.fields(AttachedOptions)}  # only: converted
# What Transformers and its trainers write into any config.
_STOCK = frozenset(field.name for field in dataclasses.fields(PreTrainedConfig)) | {
    *("model_type", "auto_map", "name_or_path", "num_labels", "torch_dtype", "output_attentions", "use_cache"),
    *("attn_implementation", "experts_implementation", "quantization_config", "tokenizer_class", "finetuning_task"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "sep_token_id", "cls_token_id", "mask_token_id"),
    *("gradient_checkpointing", "max_position_embeddings"),
}


class SplatConfig(ShipsCode, PreTrainedConfig):
    """The configuration of every Splat model.

    With a `backbone_config` it describes a converted checkpoint: it has the fields of `AttachedOptions`, and reads
    and writes every other attribute on the backbone. Without one it describes a native model, and has the fields of
    `NativeOptions`.

    >>> SplatConfig(vocab_size=256, hidden_size=64, num_hidden_layers=2, num_attention_heads=4).splat_layers
    [0, 1]
    >>> SplatConfig(backbone_config={"model_type": "gpt2", "n_layer": 3}, softmax_layers=[1]).splat_layers
    [0, 2]
    """

    model_type = "splat"
    has_no_defaults_at_init = True
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["past_key_values", "cache"]

    def __init__(
        self,
        backbone_config: PreTrainedConfig | dict[str, Any] | None = None,
        format_version: int = FORMAT_VERSION,
        **kwargs: Any,
    ) -> None:
        if format_version > FORMAT_VERSION:
            raise ValueError(
                f"This checkpoint has format_version {format_version}, but this code reads up to {FORMAT_VERSION}. "
                "Upgrade splat_hf, or uninstall it so that trust_remote_code=True runs the checkpoint's own code."
            )
        if isinstance(backbone_config, dict):
            backbone_config = AutoConfig.for_model(**backbone_config)
        kind = _OPTIONS["native" if backbone_config is None else "converted"]
        names = {field.name for field in dataclasses.fields(kind)}
        given = {name: kwargs.pop(name) for name in names & kwargs.keys()}
        if backbone_config is not None:  # only: converted
            given = with_defaults(given, backbone_config, format_version)
        options = kind(**given)
        # A saved config may hold whatever a user once set on it.
        if "transformers_version" not in kwargs:  # only: package
            _reject_unknown(kwargs, names, backbone_config)
        kwargs.pop("model_type", None)
        overrides = {}
        if backbone_config is None:  # only: native
            kwargs.setdefault("max_position_embeddings", NATIVE_LENGTH)
        if backbone_config is not None:  # only: converted
            overrides = {name: kwargs.pop(name) for name in list(kwargs) if _lives_on(backbone_config, name)}
            relabelled = "num_labels" in kwargs or "id2label" in kwargs
            inherited = [name for name in _MIRRORED if not (relabelled and name in ("id2label", "label2id"))]
            kwargs = {name: getattr(backbone_config, name) for name in inherited} | kwargs
        super().__init__(**kwargs)
        if self.id2label and "num_labels" in kwargs:
            self.num_labels = kwargs["num_labels"]
        self.format_version = FORMAT_VERSION
        self.backbone_config: Any = backbone_config
        mirrored = {name: getattr(self, name) for name in _MIRRORED}
        self.update(dataclasses.asdict(options) | mirrored | overrides)
        self.check()

    def check(self) -> None:
        """Validate the fields, which `from_pretrained(..., window=32)` and plain assignment can change."""
        if self.backbone_config is None:  # only: native
            NativeOptions.of(self)
            if type(length := self.max_position_embeddings) is not int or length < 1:
                raise ValueError(f"`max_position_embeddings` is {length!r}. Use a whole number of at least 1.")
        if self.backbone_config is not None:  # only: converted
            self.attached_options().check_against(self.backbone_config)
            if self.output_attentions:
                raise ValueError(
                    "Splat layers have no attention weights, so `output_attentions` cannot be set on the config. "
                    "For those of the softmax layers, load with attn_implementation='eager' and pass it to forward."
                )

    def attached_options(self) -> AttachedOptions:  # only: converted
        fields = dataclasses.fields(AttachedOptions)
        return AttachedOptions(**{field.name: getattr(self, field.name) for field in fields})

    @property
    def splat_kind(self) -> str:
        """One of "converted" and "native", then one of "decoder" and "encoder". It decides which code is saved."""
        host = self.backbone_config
        if host is None:  # only: native
            return "native decoder" if self.is_causal else "native encoder"
        return "converted decoder" if is_decoder(host) else "converted encoder"

    @property
    def splat_layers(self) -> list[int]:
        """The indices of the layers that hold a splat memory."""
        if self.backbone_config is not None:  # only: converted
            return [index for index in convertible_layers(self.backbone_config) if index not in self.softmax_layers]
        return [index for index, kind in enumerate(self.layer_types) if kind == "linear_attention"]

    def __getattr__(self, name: str) -> Any:
        backbone = self.__dict__.get("backbone_config")
        if backbone is None or name.startswith("__") or name in _OWN:
            raise AttributeError(f"SplatConfig has no attribute {name!r}")
        return getattr(backbone, name)

    def __setattr__(self, name: str, value: Any) -> None:
        backbone = self.__dict__.get("backbone_config")
        forwarded = backbone is not None and _lives_on(backbone, name)
        if forwarded or (backbone is not None and name in _MIRRORED):
            setattr(backbone, name, value)
        if not forwarded:
            super().__setattr__(name, value)

    @PreTrainedConfig.num_labels.setter
    def num_labels(self, count: int) -> None:
        if count > MOST_LABELS:
            raise ValueError(f"`num_labels` is {count}. Use at most {MOST_LABELS:,}.")
        PreTrainedConfig.num_labels.fset(self, count)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PreTrainedConfig) and self.to_dict() == other.to_dict()

    @property
    def _attn_implementation(self) -> str | None:
        """The softmax layers' kernel. Only a converted trunk with no head gives the name of our attention function."""
        if self.__dict__.get("_read_by_host"):  # only: converted
            return self.backbone_config._attn_implementation
        return self._attn_implementation_internal

    @_attn_implementation.setter
    def _attn_implementation(self, value: str | dict[str, str] | None) -> None:
        self._attn_implementation_internal = value.get("") if isinstance(value, dict) else value

    @property
    def output_attentions(self) -> bool:
        return self._output_attentions

    @output_attentions.setter
    def output_attentions(self, value: bool) -> None:
        self._output_attentions = value
        self.check()

    def get_text_config(self, decoder: bool | None = None, encoder: bool | None = None) -> PreTrainedConfig:
        return self.__dict__.get("backbone_config") or self

    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict()
        if self.backbone_config is not None:
            for name in ("_name_or_path", "architectures", "auto_map"):  # these describe the source checkpoint
                fields["backbone_config"].pop(name, None)
        fields.pop("_read_by_host", None)
        if fields["architectures"] == ["SplatForCausalLM"]:  # `transformers serve` loads with transformers.<the first>
            fields["architectures"].insert(0, "AutoModelForCausalLM")
        # Transformers tells checkpoints' classes apart by the files that the config's module imports. Naming the
        # entry, which imports them all, keeps two folders of one name from sharing a class.
        classes = {"AutoConfig": "SplatConfig"} | AUTO_CLASSES
        if self.splat_kind.endswith("encoder"):
            del classes["AutoModelForCausalLM"]
        fields["auto_map"] = {auto: f"{ENTRY}.{name}" for auto, name in classes.items()}
        return fields

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Save config.json together with the code that it names."""
        write_code(self.code_files(self.splat_kind), save_directory)
        super().save_pretrained(save_directory, *args, **kwargs)


def _lives_on(backbone: PreTrainedConfig, name: str) -> bool:
    """Whether `name` is a setting of the host's own."""
    if name in _OWN or name.startswith("_") or hasattr(PreTrainedConfig, name):
        return False
    return name.endswith("_token_id") or name == "gradient_checkpointing" or hasattr(backbone, name)


def _reject_unknown(kwargs: dict[str, Any], known: set[str], backbone: PreTrainedConfig | None) -> None:
    for name in kwargs:
        if not (name in _STOCK or name.startswith("_") or (backbone is not None and hasattr(backbone, name))):
            kind = "a native model" if backbone is None else "a converted model"
            raise ValueError(
                f"Unknown option {name!r} for {kind}. Remove it, or use one of: {', '.join(sorted(known))}."
            )
