"""How a model saves and pushes itself, with the package or without it."""

import copy
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from transformers import GenerationConfig
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from ..configuration.shipping import ShipsCode
from .cache_file import load_cache, save_cache
from .privacy import ignore_private_files, keep_token_out_of_pickles
from .uploads import MEASURED, guard_uploads, measured


class SavingMixin(ShipsCode):
    save_cache, load_cache = save_cache, load_cache  # only: decoder
    companions: Any = None  # a fresh conversion's, which know the files that its source has beside the weights

    def save_pretrained(
        self: Any, save_directory: Any, is_main_process: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        if self.config.backbone_config is not None:  # only: converted
            self.check_layers()
        self._share_host_renames()
        guard_uploads()
        if self.companions is not None and is_main_process:
            self.companions.add_to(save_directory, self.config)
        # Trainer resumes by plain key names, and would silently skip a weight that was saved under a host's older name.
        kwargs.setdefault("save_original_format", False)
        readme, generation = Path(save_directory, "README.md"), getattr(self, "generation_config", None)
        card = readme.read_bytes() if kwargs.get("push_to_hub") and readme.is_file() else None
        if type(generation) is GenerationConfig:
            self.generation_config = copy.copy(generation)
            self.generation_config.__class__ = _SavedAsItIs
        try:
            super().save_pretrained(save_directory, is_main_process, *args, **kwargs)  # type: ignore[misc]
        finally:
            if generation is not None:
                self.generation_config = generation
            if card is not None:  # Transformers has put the repository's card in its place
                readme.write_bytes(card)
        if is_main_process:
            ignore_private_files(save_directory)

    def load_adapter(self, *args: Any, **kwargs: Any) -> Any:
        """Refuse an adapter whose trained weights were skipped, which Transformers would only log."""
        report = super().load_adapter(*args, **kwargs)  # type: ignore[misc]
        skipped = sorted(key for key in report.unexpected_keys if report.missing_keys or ".splat." in key)
        if skipped:
            raise ValueError(
                f"Transformers skipped {len(skipped)} of this adapter's trained weights, such as {skipped[0]}. Load "
                "its base model again, and then the adapter with peft's `PeftModel.from_pretrained`."
            )
        return report

    def _upload_modified_files(self, folder: Any, repo_id: str, files_timestamps: Any, **options: Any) -> Any:
        readme = Path(folder, "README.md")  # the repository's own
        found = MEASURED.search(text := readme.read_text(encoding="utf-8"))
        if found and found[1] != fingerprint(folder):
            readme.write_text(text.replace(found[0], measured("", "none")), encoding="utf-8")
        if self.companions is not None:
            files_timestamps = self.companions.timestamps(files_timestamps, repo_id, options)
        return super()._upload_modified_files(folder, repo_id, files_timestamps, **options)

    def _share_host_renames(self: Any) -> None:
        """Some hosts rename keys between file and model, looked up by class name, which all our hosts share."""
        renames = get_checkpoint_conversion_mapping(self.host_class.__name__)
        renames = renames or get_checkpoint_conversion_mapping((self.config.backbone_config or self.config).model_type)
        if hasattr(self.config, "splat_stacks"):  # only: irregular
            # Qwen2-VL's trunk would take its tower's keys for those of its language model.
            renames = [x for x in renames or [] if not getattr(x, "prefix_to_add", None)]
        # Llama's question head, and those like it, call the trunk `transformer`. Their other heads call it `model`.
        other = {"model": "transformer", "transformer": "model"}.get(self.base_model_prefix)
        if other and not hasattr(self, other) and "QuestionAnswering" in f"{type(self)}{self.config.architectures}":
            renames = [*(renames or []), WeightRenaming(rf"^{other}\.", f"{self.base_model_prefix}.")]
        register_checkpoint_conversion_mapping(type(self).__name__, renames or [], overwrite=True)

    # One of these two runs before Trainer pickles its arguments or anything is uploaded, even inside peft's wrapper.
    def train(self, mode: bool = True) -> Any:
        keep_token_out_of_pickles()
        guard_uploads()
        return super().train(mode)  # type: ignore[misc]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        keep_token_out_of_pickles()
        guard_uploads()
        return super().state_dict(*args, **kwargs)  # type: ignore[misc]


class _SavedAsItIs(GenerationConfig):
    def validate(self, strict: bool = False, **kwargs: Any) -> None:
        """Settings that load, such as a `temperature` with no `do_sample`, must not fail at the end of a run."""


def fingerprint(folder: str | os.PathLike[str]) -> str:
    """Names the weights and the config that are saved in `folder`."""
    config = json.loads(Path(folder, "config.json").read_bytes()) | {"transformers_version": None}
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    for file in sorted(Path(folder).glob("model*.safetensors")):
        with file.open("rb") as weights:
            digest.update(hashlib.file_digest(weights, "sha256").digest())
    return digest.hexdigest()[:16]
