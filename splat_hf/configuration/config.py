"""`SplatConfig`: one config for converted checkpoints and for native models."""

import dataclasses
from typing import Any, ClassVar

from transformers import AutoConfig, PreTrainedConfig

from .attached import AttachedOptions, convertible_layers
from .native import NativeOptions

FORMAT_VERSION = 1
HEADS = (
    "",
    "ForCausalLM",
    "ForMaskedLM",
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForQuestionAnswering",
    "ForImageClassification",
)
AUTO_CLASSES = {f"AutoModel{head}": f"Splat{head or 'Model'}" for head in HEADS}

_ATTACHED = frozenset(field.name for field in dataclasses.fields(AttachedOptions))
_NATIVE = frozenset(field.name for field in dataclasses.fields(NativeOptions))
# Every config has these, so they exist twice in a converted one, and the two copies must agree.
_MIRRORED = ("id2label", "label2id", "problem_type", "dtype", "return_dict", "output_hidden_states")
_OWN = _ATTACHED | {"backbone_config", "format_version", "architectures", "auto_map", "quantization_config"}
# What Transformers and its trainers write into any config.
_STOCK = frozenset(field.name for field in dataclasses.fields(PreTrainedConfig)) | {
    *("model_type", "auto_map", "name_or_path", "num_labels", "torch_dtype", "output_attentions", "use_cache"),
    *("attn_implementation", "experts_implementation", "quantization_config", "tokenizer_class", "finetuning_task"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "sep_token_id", "cls_token_id", "mask_token_id"),
}


class SplatConfig(PreTrainedConfig):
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
        kind, names = (NativeOptions, _NATIVE) if backbone_config is None else (AttachedOptions, _ATTACHED)
        options = kind(**{name: kwargs.pop(name) for name in names & kwargs.keys()})
        if "transformers_version" not in kwargs:  # a saved config may hold whatever a user once set on it
            _reject_unknown(kwargs, names, backbone_config)
        kwargs.pop("model_type", None)
        overrides = {}
        if backbone_config is not None:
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
        if self.backbone_config is None:
            NativeOptions.of(self)
        else:
            self.attached_options().check_against(self.backbone_config)
            if self.output_attentions:
                raise ValueError(
                    "Splat layers have no attention weights, so `output_attentions` cannot be set on the config. "
                    "For those of the softmax layers, load with attn_implementation='eager' and pass it to forward."
                )

    def attached_options(self) -> AttachedOptions:
        return AttachedOptions(**{name: getattr(self, name) for name in _ATTACHED})

    @property
    def splat_layers(self) -> list[int]:
        """The indices of the layers that hold a splat memory."""
        if self.backbone_config is None:
            return [index for index, kind in enumerate(self.layer_types) if kind == "linear_attention"]
        return [index for index in convertible_layers(self.backbone_config) if index not in self.softmax_layers]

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

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PreTrainedConfig) and self.to_dict() == other.to_dict()

    @property
    def _attn_implementation(self) -> str | None:
        """A converted model always runs our attention function; a request only picks its softmax layers' kernel."""
        backbone = self.__dict__.get("backbone_config")
        return self._attn_implementation_internal if backbone is None else backbone._attn_implementation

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
        fields["auto_map"] = {"AutoConfig": "configuration_config.SplatConfig"} | {
            auto: f"modeling_public.{name}" for auto, name in AUTO_CLASSES.items()
        }
        return fields


def _lives_on(backbone: PreTrainedConfig, name: str) -> bool:
    """Whether `name` is a setting of the host's own."""
    if name in _OWN or name.startswith("_") or hasattr(PreTrainedConfig, name):
        return False
    return name.endswith("_token_id") or hasattr(backbone, name)


def _reject_unknown(kwargs: dict[str, Any], known: frozenset[str], backbone: PreTrainedConfig | None) -> None:
    for name in kwargs:
        if not (name in _STOCK or name.startswith("_") or (backbone is not None and hasattr(backbone, name))):
            kind = "a native model" if backbone is None else "a converted model"
            raise ValueError(
                f"Unknown option {name!r} for {kind}. Remove it, or use one of: {', '.join(sorted(known))}."
            )
