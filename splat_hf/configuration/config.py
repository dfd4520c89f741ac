"""`SplatConfig`: one config for converted checkpoints and for native models."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any, ClassVar

from transformers import AutoConfig, PreTrainedConfig

from .attached import AttachedOptions, convertible_layers, with_defaults
from .native import NativeOptions
from .shipping import ENTRY, ShipsCode, write_code
from .stacks import is_decoder, stacks_of

FORMAT_VERSION = 3
MOST_LABELS = 2**22
# The heads of the kinds that have these words. Where a host's class serves two heads, the earlier names it.
_HEADS = {
    "decoder irregular": ("ImageTextToText", "Seq2SeqLM", "SpeechSeq2Seq"),  # only: irregular
    "decoder": ("CausalLM",),  # only: decoder
    "encoder": ("MaskedLM",),  # only: encoder
    "native": ("MaskedLM",),  # only: native
    "": ("SequenceClassification", "TokenClassification", "QuestionAnswering"),
    "converted encoder": ("ImageClassification", "MultipleChoice", "PreTraining"),  # only: encoder
    "encoder irregular": ("AudioClassification", "CTC", "ZeroShotImageClassification"),  # only: irregular
}


def auto_classes(kind: str) -> dict[str, str]:
    heads = (head for words, group in _HEADS.items() if set(words.split()) <= set(kind.split()) for head in group)
    return {"AutoModel": "SplatModel"} | {f"AutoModelFor{head}": f"SplatFor{head}" for head in heads}


AUTO_CLASSES = auto_classes(" ".join(_HEADS))
# What a model with no limit states, since servers and tools such as lm-eval refuse or cut any longer input.
ANY_LENGTH = 2**20
_OPTIONS: dict[str, Any] = {
    "converted": AttachedOptions,  # only: converted
    "native": NativeOptions,  # only: native
}
# Every config has these, so they exist twice in a converted one, and the two copies must agree.
_MIRRORED = (
    *("id2label", "label2id", "problem_type", "dtype"),
    *("return_dict", "output_hidden_states", "chunk_size_feed_forward", "is_encoder_decoder"),
)
_OWN = {"backbone_config", "format_version", "architectures", "auto_map", "quantization_config"}
_OWN |= {field.name for field in dataclasses.fields(AttachedOptions)}  # only: converted
# What Transformers and its trainers write into any config.
_STOCK = frozenset(field.name for field in dataclasses.fields(PreTrainedConfig)) | {
    *("model_type", "auto_map", "name_or_path", "num_labels", "torch_dtype", "output_attentions", "use_cache"),
    *("attn_implementation", "experts_implementation", "quantization_config", "tokenizer_class", "finetuning_task"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "sep_token_id", "cls_token_id", "mask_token_id"),
    *("gradient_checkpointing", "max_position_embeddings", "scale_budget"),
}


class SplatConfig(ShipsCode, PreTrainedConfig):
    """The configuration of every Splat model.

    With a `backbone_config` it describes a converted checkpoint: it has the fields of `AttachedOptions`, and reads
    and writes every other attribute on the backbone. Without one it describes a native model, and has the fields of
    `NativeOptions`.

    `scale_budget` says whether a converted decoder in training mode shrinks its budget until its rows evict.

    >>> SplatConfig(vocab_size=256, hidden_size=64, num_hidden_layers=2, num_attention_heads=4).splat_layers
    [0, 1]
    >>> SplatConfig(backbone_config={"model_type": "gpt2", "n_layer": 3}, softmax_layers=[1]).splat_layers
    [0, 2]
    """

    model_type = "splat"
    survey: ClassVar[Callable[[PreTrainedConfig], None]]  # only: package
    scale_budget = True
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
        if backbone_config is not None and "transformers_version" not in kwargs:  # only: package
            SplatConfig.survey(backbone_config)
        if backbone_config is not None:  # a saved config holds every option  # only: package
            max_distance = kwargs.pop("max_distance", None) if format_version == 2 else None
            given = with_defaults(given, backbone_config, format_version, max_distance)
        options = kind(**given)
        if "transformers_version" not in kwargs:  # only: package
            # A saved config may hold whatever a user once set on it.
            _reject_unknown(kwargs, names, backbone_config)
        kwargs.pop("model_type", None)
        overrides = {}  # only: native
        if backbone_config is None:  # only: native
            kwargs.setdefault("max_position_embeddings", ANY_LENGTH)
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
        self._saved_slots = getattr(options, "slots", None)  # `from_pretrained` sets its caller's afterwards
        mirrored = {name: getattr(self, name) for name in _MIRRORED}
        self.update(dataclasses.asdict(options) | mirrored | overrides)
        self.check()

    def check(self) -> None:
        """Validate the fields, which `from_pretrained(..., window=32)` and plain assignment can change."""
        if type(self.scale_budget) is not bool:
            raise ValueError(f"`scale_budget` is {self.scale_budget!r}. Use True or False.")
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
        """The words that choose which code is saved. A checkpoint's own code has those of its heads."""
        kind = " ".join(_HEADS)
        kind = _kind_of(self)  # only: package
        return kind

    @property
    def splat_layers(self) -> list[int]:
        """The indices of the layers that hold a splat memory."""
        if self.backbone_config is not None:  # only: converted
            return [index for index in convertible_layers(self.backbone_config) if index not in self.softmax_layers]
        return [index for index, kind in enumerate(self.layer_types) if kind == "linear_attention"]

    @property
    def cached_layers(self) -> list[int]:
        """Those of them that keep a state in the cache."""
        if hasattr(self, "splat_stacks"):  # only: irregular
            return [index for index in self.splat_layers if index in stacks_of(self.backbone_config)[0].layers]
        return self.splat_layers

    def _takes_any_length(self) -> bool:
        """Whether this is a converted decoder alone, with rotary positions and no layer of full softmax attention."""
        host = self.__dict__.get("backbone_config")
        if host is None or self.__dict__.get("softmax_layers") != [] or not getattr(host, "rope_parameters", None):
            return False
        return host.get_text_config() is host and is_decoder(host) and not stacks_of(host)[0].limit

    def _validate_yarn_rope_parameters(self, *args: Any, **kwargs: Any) -> None:
        """Its factor is checked against the host's length, and not against the one that this config states."""
        self.backbone_config._validate_yarn_rope_parameters(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        backbone = self.__dict__.get("backbone_config")
        if name == "max_position_embeddings" and self._takes_any_length():
            return max(ANY_LENGTH, self.teacher_length or 0)
        if backbone is None or name.startswith("__") or name in _OWN:
            raise AttributeError(f"SplatConfig has no attribute {name!r}")
        if name in ("_heterogeneity_spec", *(backbone.per_layer_attributes or ())):  # only: irregular
            raise AttributeError(f"{name!r} differs between layers. Read it in `backbone_config.per_layer_config`.")
        return getattr(backbone, name)

    def __setattr__(self, name: str, value: Any) -> None:
        backbone = self.__dict__.get("backbone_config")
        # Such a model only states this length. Its host's rotary may depend on the host's own.
        is_stated = name == "max_position_embeddings" and self._takes_any_length()
        forwarded = backbone is not None and _lives_on(backbone, name) and not is_stated
        if forwarded or (backbone is not None and name in _MIRRORED):
            setattr(backbone, name, value)
        if not forwarded:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:  # only: converted
        object.__delattr__(self if name in vars(self) else self.backbone_config, name)  # as CrossEncoder does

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
        """`transformers serve` reads its limit here, so a model that takes any length answers for its host."""
        backbone = self.__dict__.get("backbone_config")
        if backbone is None or (decoder is None and encoder is None and self._takes_any_length()):
            return self
        return backbone.get_text_config(decoder=decoder, encoder=encoder)

    def _get_generation_parameters(self) -> dict[str, Any]:  # only: irregular
        """Transformers refuses these in a config unless its class declares them, as Whisper's and BART's do."""
        found, backbone = super()._get_generation_parameters(), self.backbone_config
        own = {name: value for name, value in found.items() if name in vars(self)}
        return own | ({} if backbone is None else backbone._get_generation_parameters())

    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict()
        if self.backbone_config is not None:
            for name in ("_name_or_path", "architectures", "auto_map"):  # these describe the source checkpoint
                fields["backbone_config"].pop(name, None)
        fields.pop("_read_by_host", None)
        fields.pop("_saved_slots", None)
        # `transformers serve` loads with transformers.<the first>.
        if fields["architectures"] in (["SplatForCausalLM"], ["SplatForImageTextToText"]):
            fields["architectures"].insert(0, fields["architectures"][0].replace("Splat", "AutoModel"))
        # Transformers tells checkpoints' classes apart by the files that the config's module imports. Naming the
        # entry, which imports them all, keeps two folders of one name from sharing a class.
        classes = {"AutoConfig": "SplatConfig"} | auto_classes(self.splat_kind)
        if "AutoModelForImageTextToText" in classes:  # only: irregular
            classes["AutoModelForMultimodalLM"] = classes["AutoModelForImageTextToText"]
        fields["auto_map"] = {auto: f"{ENTRY}.{name}" for auto, name in classes.items()}
        return fields

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Save config.json together with the code that it names."""
        write_code(self.code_files(self.splat_kind), save_directory)
        super().save_pretrained(save_directory, *args, **kwargs)


def _kind_of(config: SplatConfig) -> str:
    """The words are "converted" or "native", and "decoder" or "encoder" or both.

    A host with `splat_stacks` is "irregular" too, and any other decoder with a table of learned positions is "tabled".
    """
    host = config.backbone_config
    if host is None:
        return "native decoder" if config.is_causal else "native encoder"
    words = ["converted", *("decoder" if stack.causal else "encoder" for stack in stacks_of(host))]
    if hasattr(host, "splat_stacks"):
        words.append("irregular")
    elif "decoder" in words and not getattr(host, "rope_parameters", None):
        words.append("tabled")
    return " ".join(words)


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
