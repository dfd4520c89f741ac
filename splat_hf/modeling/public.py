"""The public model classes.

A Splat model must *be* its host (a Llama, a BERT, the native trunk) rather than wrap it: only then are the state-dict
keys, tied weights, sharding plans and forward signature the host's own. But the host is known only from the config.
So each public class is a stand-in, which `__new__`, `from_pretrained` and `_from_config` resolve to a class made on
demand, with the same name and these bases:

    converted: (public class, AttachedModelMixin, the host's class for this head)
    native:    (public class, the native class for this head)
"""

import functools
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, ClassVar

import torch
import transformers
from transformers import Cache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES
from transformers.utils import ModelOutput

from ..configuration.config import AUTO_CLASSES, SplatConfig
from .generation import SplatGenerationMixin, keeping_the_cache
from .hosts.model import AttachedModelMixin, checking_length
from .loading import check_loaded_layers
from .matmul import wide_matmuls
from .native.heads import NATIVE_CLASSES
from .pieces import reading_in_pieces
from .saving import SavingMixin

_HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


class SplatPreTrainedModel(SavingMixin, PreTrainedModel):
    """What the public classes share: resolving to a host."""

    config_class = SplatConfig
    host_class: ClassVar[type[PreTrainedModel] | None] = None

    def __new__(cls, config: SplatConfig | None = None, *args: Any, **kwargs: Any) -> "SplatPreTrainedModel":
        return object.__new__(cls if config is None else cls.resolve(config))

    def __init__(self, config: SplatConfig, *args: Any, **kwargs: Any) -> None:
        config.check()
        super().__init__(config, *args, **kwargs)
        self._share_host_renames()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with nullcontext() if torch.compiler.is_compiling() else wide_matmuls(self):
            return super().__call__(*args, **kwargs)

    @classmethod
    def resolve(cls, config: SplatConfig) -> Any:
        """The class that implements this head for `config`."""
        if type(config).model_type != "splat":
            raise ValueError(f"This is a {config.model_type} model, not a Splat one. Convert it with splat_hf.convert.")
        public = next(base for base in reversed(cls.__mro__) if base.__name__ in AUTO_CLASSES.values())
        backbone = config.backbone_config
        host: Any  # only: package
        mixins: tuple[type, ...] = ()  # only: native
        if backbone is None:  # only: native
            host = NATIVE_CLASSES.get(public.__name__)
        if backbone is not None:  # only: converted
            mixins = (AttachedModelMixin,)
            auto = next(auto for auto, name in AUTO_CLASSES.items() if name == public.__name__)
            host = getattr(transformers, auto)._model_mapping.get(type(backbone), None)
            if isinstance(host, tuple):  # DeiT has two heads for one task  # only: irregular
                host = next((x for x in host if x.__name__ == getattr(backbone, "splat_head", None)), host[0])
        if host is None:
            family = getattr(backbone, "model_type", "native")
            raise ValueError(f"{public.__name__} does not exist for {family} models.")
        if cls.host_class is host:
            return cls
        stand_in: Any = cls if cls.host_class is None else public
        return _combine(stand_in, mixins, host)

    @classmethod
    def _from_config(cls, config: SplatConfig, **kwargs: Any) -> "SplatPreTrainedModel":
        return super(SplatPreTrainedModel, cls.resolve(config))._from_config(config, **kwargs)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        config = kwargs.get("config")
        if not isinstance(config, PreTrainedConfig):
            source = config or pretrained_model_name_or_path
            fields, _ = SplatConfig.get_config_dict(source, **{k: kwargs[k] for k in _HUB_ARGUMENTS if k in kwargs})
            if fields.get("model_type") != "splat":
                raise ValueError(
                    f"{source} is not a Splat checkpoint. Convert a model with splat_hf.convert, and load an adapter "
                    "with an Auto class or with peft."
                )
            config = SplatConfig(**fields)
        resolved = cls.resolve(config)
        return super(SplatPreTrainedModel, resolved).from_pretrained(pretrained_model_name_or_path, *args, **kwargs)

    @staticmethod
    def _finalize_model_loading(model: Any, load_config: Any, loading_info: Any) -> Any:
        check_loaded_layers(model, loading_info.missing_and_mismatched(), loading_info.unexpected_keys)
        return PreTrainedModel._finalize_model_loading(model, load_config, loading_info)

    @classmethod
    def prepare_distribute_model(cls, distributed_config: Any, *args: Any, **kwargs: Any) -> Any:
        asked = getattr(distributed_config, "__dict__", distributed_config) or {}
        if asked.get("tp_plan") or any((asked.get(size) or 1) > 1 for size in ("tp_size", "pp_size")):
            raise ValueError("Splat models have no tensor or pipeline parallelism. Use `device_map`, or FSDP.")
        return super().prepare_distribute_model(distributed_config, *args, **kwargs)

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        # Pickle cannot find a class made on demand by its name.
        public = next(base for base in type(self).__mro__ if getattr(base, "host_class", None) is None)
        # A compiled call is bound to this model's weights, so a copy starts without one.
        return _blank, (public, self.config), {k: x for k, x in self.__getstate__().items() if "_compile" not in k}


def _blank(public: type[SplatPreTrainedModel], config: SplatConfig) -> SplatPreTrainedModel:
    return public.__new__(public, config)


def _method_of(host: type, name: str) -> Callable[..., Any]:
    """It is looked up at each call, as an inherited method is: other libraries patch a host's class."""

    @functools.wraps(getattr(host, name))
    def method(*args: Any, **kwargs: Any) -> Any:
        return getattr(host, name)(*args, **kwargs)

    return method


@functools.cache
def _combine(public: Any, mixins: tuple[type, ...], host: Any) -> type:
    members: dict[str, Any] = {"__module__": public.__module__, "__doc__": public.__doc__, "config_class": SplatConfig}
    # Transformers looks up which outputs a model records by the qualified name of its class.
    members["__qualname__"] = f"{public.__qualname__}[{host.__name__}]"
    if mixins and public is SplatModel:  # only: converted encoder
        members["forward"] = checking_length(host.forward)
    if issubclass(public, SplatGenerationMixin) and "logits_to_keep" in inspect.signature(host.forward).parameters:
        members["forward"] = reading_in_pieces(_method_of(host, "forward"))
        members["prepare_inputs_for_generation"] = keeping_the_cache(_method_of(host, "prepare_inputs_for_generation"))
    return type(public.__name__, (public, *mixins, host), members | {"host_class": host})


class SplatModel(SplatPreTrainedModel):
    """A converted or native trunk with no head.

    >>> config = SplatConfig(vocab_size=256, hidden_size=64, num_hidden_layers=2, num_attention_heads=4)
    >>> SplatModel(config)(torch.tensor([[1, 2, 3]])).last_hidden_state.shape
    torch.Size([1, 3, 64])
    """

    def __setattr__(self, name: str, value: Any) -> None:  # only: converted
        if name == "config" and type(value).model_type == "splat" and value.backbone_config is not None:
            value._read_by_host = True  # the host's own forward pass chooses its mask by this config
        super().__setattr__(name, value)


class SplatForCausalLM(SplatGenerationMixin, SplatPreTrainedModel, GenerationMixin):  # only: decoder
    """A decoder with a language-model head, for `generate()` and the text-generation pipeline."""

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError("Continuous batching pages keys and values, and cannot hold a splat state. Use `generate`.")

    def _get_name(self) -> str:
        # Trainer shifts the labels for label smoothing only if this is the name of a causal model that it ships.
        return "LlamaForCausalLM" if self.config.backbone_config is None else self.host_class.__name__  # type: ignore[union-attr]


class SplatForImageTextToText(SplatGenerationMixin, SplatPreTrainedModel):  # only: decoder irregular
    """A converted language model inside its wrapper, whose towers are as they were."""

    init_continuous_batching, _get_name = SplatForCausalLM.init_continuous_batching, SplatForCausalLM._get_name


class SplatForSeq2SeqLM(SplatGenerationMixin, SplatPreTrainedModel):  # only: decoder irregular
    """An encoder-decoder for text. The self-attention of both stacks is converted, and cross-attention is exact."""


class SplatForSpeechSeq2Seq(SplatGenerationMixin, SplatPreTrainedModel):  # only: decoder irregular
    """An encoder-decoder from speech to text."""

    def attach(self: Any, config: SplatConfig) -> None:
        """Transformers knows such a model by its class's name, and Whisper by its config's `model_type`.

        Taken for another, Whisper would get a second start token before a prompt. The config still saves as "splat".
        """
        super().attach(config)  # type: ignore[misc]
        MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES["splat"] = type(self).__name__
        if config.backbone_config.model_type == "whisper":
            config.model_type = "whisper"

    def _retrieve_logit_processors(self: Any, *args: Any, **kwargs: Any) -> Any:
        # For token timestamps, Whisper has just switched its trunk to eager attention, which would turn splat off.
        if self.config.backbone_config._attn_implementation == "eager":
            self.set_attn_implementation("eager")
            self.take_over_attention()
        return super()._retrieve_logit_processors(*args, **kwargs)  # type: ignore[misc]

    def _postprocess_outputs(self, seek_outputs: Any, *args: Any, **kwargs: Any) -> Any:
        # Whisper would take the cache apart into keys and values, which a splat layer does not have.
        if isinstance(seek_outputs, ModelOutput):
            kept = {name: value for name, value in seek_outputs.items() if not isinstance(value, Cache)}
            seek_outputs = type(seek_outputs)(**kept)
        return super()._postprocess_outputs(seek_outputs, *args, **kwargs)  # type: ignore[misc]


class SplatForMaskedLM(SplatPreTrainedModel):  # only: encoder or native
    """An encoder with a masked-language-model head."""


class SplatForSequenceClassification(SplatPreTrainedModel):
    """A trunk with one label, or one regression target, for each sequence."""


class SplatForTokenClassification(SplatPreTrainedModel):
    """A trunk with one label for each token."""


class SplatForQuestionAnswering(SplatPreTrainedModel):
    """A trunk that marks the start and the end of an answer span."""


class SplatForImageClassification(SplatPreTrainedModel):  # only: converted encoder
    """A converted vision encoder with one label for each image."""


class SplatForMultipleChoice(SplatPreTrainedModel):  # only: converted encoder
    """A converted encoder that scores each of several inputs."""


class SplatForPreTraining(SplatPreTrainedModel):  # only: converted encoder
    """A converted encoder with the heads that it was pretrained with, such as ELECTRA's discriminator."""


class SplatForAudioClassification(SplatPreTrainedModel):  # only: encoder irregular
    """A converted audio encoder with one label for each clip."""


class SplatForCTC(SplatPreTrainedModel):  # only: encoder irregular
    """A converted audio encoder that transcribes, with one symbol for each frame."""


class SplatForZeroShotImageClassification(SplatPreTrainedModel):  # only: encoder irregular
    """A pair of converted towers, such as CLIP's, that compares images with texts."""
