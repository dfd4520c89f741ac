"""The public model classes.

A Splat model must *be* its host (a Llama, a BERT, the native trunk) rather than wrap it: only then are the state-dict
keys, tied weights, sharding plans and forward signature the host's own. But the host is known only from the config.
So each public class is a stand-in, which `__new__`, `from_pretrained` and `_from_config` resolve to a class made on
demand, with the same name and these bases:

    converted: (public class, AttachedModelMixin, the host's class for this head)
    native:    (public class, the native class for this head)
"""

import functools
import os
from typing import Any, ClassVar

import transformers
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping

from ..configuration.config import AUTO_CLASSES, SplatConfig
from ..export.code import check_folder, copy_code
from ..export.hub import SplatHubMixin, keep_private
from .generation import SplatGenerationMixin
from .hosts.model import AttachedModelMixin
from .native.heads import NATIVE_CLASSES

_HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


class SplatPreTrainedModel(SplatHubMixin, PreTrainedModel):
    """What the public classes share: resolving to a host, and saving a folder that carries its own code."""

    config_class = SplatConfig
    host_class: ClassVar[type[PreTrainedModel] | None] = None

    def __new__(cls, config: SplatConfig | None = None, *args: Any, **kwargs: Any) -> "SplatPreTrainedModel":
        return object.__new__(cls if config is None else cls.resolve(config))

    def __init__(self, config: SplatConfig, *args: Any, **kwargs: Any) -> None:
        config.check()
        super().__init__(config, *args, **kwargs)
        self._share_host_renames()

    @classmethod
    def resolve(cls, config: SplatConfig) -> Any:
        """The class that implements this head for `config`."""
        if config.model_type != "splat":
            raise ValueError(f"This is a {config.model_type} model, not a Splat one. Convert it with splat_hf.convert.")
        public = next(base for base in reversed(cls.__mro__) if base.__name__ in AUTO_CLASSES.values())
        backbone = config.backbone_config
        host: Any
        if backbone is None:
            host = NATIVE_CLASSES.get(public.__name__)
        else:
            auto = next(auto for auto, name in AUTO_CLASSES.items() if name == public.__name__)
            host = getattr(transformers, auto)._model_mapping.get(type(backbone), None)
        if host is None:
            raise ValueError(
                f"{public.__name__} does not exist for {getattr(backbone, 'model_type', 'native')} models."
            )
        if cls.host_class is host:
            return cls
        stand_in: Any = cls if cls.host_class is None else public
        return _combine(stand_in, host, backbone is not None)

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

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        if isinstance(self, AttachedModelMixin):
            self.check_layers()
        self._share_host_renames()
        # Trainer resumes by plain key names, and would silently skip a weight that was saved under a host's older name.
        kwargs.setdefault("save_original_format", False)
        writes = args[0] if args else kwargs.get("is_main_process", True)
        if writes:
            check_folder(save_directory)
            copy_code(save_directory)
        super().save_pretrained(save_directory, *args, **kwargs)
        if writes:
            keep_private(save_directory)

    def _upload_modified_files(
        self, working_dir: str | os.PathLike[str], repo_id: str, *args: Any, **kwargs: Any
    ) -> Any:
        # Only files written after the upload was announced count as modified.
        copy_code(working_dir)
        return super()._upload_modified_files(working_dir, repo_id, *args, **kwargs)

    def _share_host_renames(self) -> None:
        """Some hosts rename keys between file and model, looked up by class name, which all our hosts share."""
        host = self.config.get_text_config()
        renames = get_checkpoint_conversion_mapping(self.host_class.__name__)  # type: ignore[union-attr]
        renames = renames or get_checkpoint_conversion_mapping(host.model_type)
        register_checkpoint_conversion_mapping(type(self).__name__, renames or [], overwrite=True)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle cannot find a class made on demand by its name.
        public = next(base for base in type(self).__mro__ if getattr(base, "host_class", None) is None)
        return _blank, (public, self.config), self.__getstate__()


def _blank(public: type[SplatPreTrainedModel], config: SplatConfig) -> SplatPreTrainedModel:
    return public.__new__(public, config)


@functools.cache
def _combine(public: Any, host: Any, attached: bool) -> type:
    bases = (public, AttachedModelMixin, host) if attached else (public, host)
    members = {"__module__": public.__module__, "__doc__": public.__doc__, "config_class": SplatConfig}
    return type(public.__name__, bases, members | {"host_class": host})


class SplatModel(SplatPreTrainedModel):
    """A converted or native trunk with no head.

    >>> config = SplatConfig(vocab_size=256, hidden_size=64, num_hidden_layers=2, num_attention_heads=4)
    >>> SplatModel(config)(torch.tensor([[1, 2, 3]])).last_hidden_state.shape
    torch.Size([1, 3, 64])
    """


class SplatForCausalLM(SplatGenerationMixin, SplatPreTrainedModel, GenerationMixin):
    """A decoder with a language-model head, for `generate()` and the text-generation pipeline."""

    def _get_name(self) -> str:
        # Trainer shifts the labels for label smoothing only if this is the name of a causal model that it ships.
        return "LlamaForCausalLM" if self.config.backbone_config is None else self.host_class.__name__  # type: ignore[union-attr]


class SplatForMaskedLM(SplatPreTrainedModel):
    """An encoder with a masked-language-model head."""


class SplatForSequenceClassification(SplatPreTrainedModel):
    """A trunk with one label, or one regression target, for each sequence."""


class SplatForTokenClassification(SplatPreTrainedModel):
    """A trunk with one label for each token."""


class SplatForQuestionAnswering(SplatPreTrainedModel):
    """A trunk that marks the start and the end of an answer span."""


class SplatForImageClassification(SplatPreTrainedModel):
    """A converted vision encoder with one label for each image."""
