"""The files that a conversion's source has beside its weights, which `save_pretrained` carries over."""

import math
import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import distributed
from transformers import PreTrainedConfig
from transformers.utils import logging
from transformers.utils.hub import hf_api

from ..configuration.shipping import Repository
from .source import save_companions

logger = logging.get_logger(__name__)


@dataclass
class Companions:
    """Hangs on a fresh conversion as `companions`. The fields but the last are the arguments of `save_companions`."""

    source: str
    revision: str | None
    config: PreTrainedConfig
    max_length: int | None
    tokenizer: Any
    added: list[str] = field(default_factory=list)  # the names that the latest save put in its folder

    def write(self, folder: Path) -> None:
        save_companions(self.source, self.revision, self.config, folder, self.max_length, self.tokenizer)

    def add_to(self, folder: str | os.PathLike[str], model_config: PreTrainedConfig) -> None:
        """Add the files to the folder of a model that is being saved. Whatever is there already stays."""
        self.added = []
        if distributed.is_available() and distributed.is_initialized() and distributed.get_rank():
            return
        if _vocabulary(model_config) != _vocabulary(self.config):  # it was resized, so the tokenizer no longer fits
            return
        with tempfile.TemporaryDirectory() as staging:
            try:
                self.write(Path(staging))
            except (OSError, ValueError) as error:  # the weights must be saved all the same
                logger.warning(f"The source's tokenizer and other files were not saved with the model. {error}")
                return
            files = [file for file in Path(staging).iterdir() if not Path(folder, file.name).exists()]
            if Path(folder, "tokenizer_config.json").exists():  # the files of two tokenizers must not mix
                files = [file for file in files if not _is_tokenizers(file.name)]
            Path(folder).mkdir(parents=True, exist_ok=True)
            for file in files:
                shutil.move(file, folder)
            self.added = [file.name for file in files]

    def timestamps(self, known: Mapping[str, float], repo_id: str, options: Mapping[str, Any]) -> dict[str, float]:
        """Those by which Transformers chooses what to upload. A repository that has such files keeps its own."""
        others = {name: time for name, time in known.items() if name not in self.added}
        if not self.added:
            return others
        theirs = Repository(hf_api(), repo_id, options.get("revision"), options.get("token")).names
        has_its_own = any(name.partition("/")[0] in self.added for name in theirs)
        return others | dict.fromkeys(self.added if has_its_own else [], math.inf)


def _vocabulary(config: PreTrainedConfig) -> int | None:
    return getattr(config.get_text_config(), "vocab_size", None)


def _is_tokenizers(name: str) -> bool:
    return any(word in name for word in ("token", "chat_template", "vocab", "merges", "piece"))
