"""Read the checkpoint that is to be converted, and carry its companion files over."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import dataset_info, is_offline_mode, snapshot_download
from safetensors.torch import save_file
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from ..configuration.config import AUTO_CLASSES
from ..evaluation.loading import load_tokenizer
from ..modeling.hosts.families import family_of
from .attach import auto_class

MOST_HASHED_BYTES = 2**32


def host_auto_class(config: PreTrainedConfig) -> Any:
    """The Auto class that loads a checkpoint with the head that it was saved with."""
    if not config.architectures:
        return transformers.AutoModel if family_of(config).kind == "encoder" else transformers.AutoModelForCausalLM
    auto = auto_class(config, config.architectures[0])
    if auto is None:
        raise ValueError(
            f"{config.architectures[0]} has no Splat head. Load and save it with one of: {', '.join(AUTO_CLASSES)}."
        )
    return auto


def load_host(source: str, config: PreTrainedConfig, dtype: Any, device_map: Any) -> PreTrainedModel:
    """The teacher. By default it keeps its dtype on a GPU, and takes fp32 on a CPU, where that is the fastest."""
    on_gpu = torch.cuda.is_available() and device_map != "cpu"
    dtype = dtype or ("auto" if on_gpu else torch.float32)
    return host_auto_class(config).from_pretrained(source, dtype=dtype, device_map=device_map)


def load_preprocessor(source: str, config: PreTrainedConfig) -> Any:
    """The model's tokenizer, or its image processor."""
    if family_of(config).reads == "text":
        return load_tokenizer(source, padding=False)
    try:
        return transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"No image processor is stored with the model {source!r}. Save one beside it.") from error


def input_versions(source: str, data: Sequence[str], output: Path) -> dict[str, str | None]:
    """What a conversion reads, so that a resumed one can tell what changed: a commit, or a stamp for each file."""
    versions: dict[str, str | None] = {}
    if Path(source).is_dir():
        versions |= _stamps(Path(source).glob("[!.]*"))
    else:  # the Hub's cache keeps a file in a folder that is named after its commit
        versions[source] = Path(cached_file(source, "config.json")).parent.name
    for name in data:
        path = Path(name).expanduser()
        if path.exists():
            visible = (file for file in path.rglob("*") if "/." not in f"/{file.relative_to(path).as_posix()}")
            versions |= _stamps([path, *(file for file in visible if output.resolve() not in file.resolve().parents)])
        else:
            versions[name] = None if is_offline_mode() else dataset_info(name.partition(":")[0]).sha
    return {f"version of {name}": version for name, version in versions.items()}


def _stamps(paths: Iterable[Path]) -> dict[str, str]:
    """Digests, which survive a copy to another machine; or sizes and times, where reading all would take too long."""
    stats = {file: file.stat() for file in sorted(paths) if file.is_file() and file.suffix not in (".log", ".out")}
    if sum(stat.st_size for stat in stats.values()) > MOST_HASHED_BYTES:
        return {str(file): f"{stat.st_size} bytes written at {stat.st_mtime}" for file, stat in stats.items()}
    stamps = {}
    for file in stats:
        with file.open("rb") as stream:
            stamps[str(file)] = hashlib.file_digest(stream, "sha256").hexdigest()[:16]
    return stamps


def copy_sentence_transformer_files(source: str, target: Path) -> None:
    """Keep the pooling and any later modules of a sentence-transformers model."""
    listing = cached_file(source, "modules.json", _raise_exceptions_for_missing_entries=False)
    if listing is None:
        return
    folders = [module["path"] for module in json.loads(Path(listing).read_bytes()) if module["path"]]
    if any(Path(folder).name != folder or folder == ".." for folder in folders):
        raise ValueError(f"modules.json of {source} names a module outside the model's folder.")
    patterns = ["modules.json", "sentence_*_config.json", "config_sentence_transformers.json"]
    patterns += [f"{folder}/*" for folder in folders]
    root = Path(source if Path(source).is_dir() else snapshot_download(source, allow_patterns=patterns))
    for file in (file for pattern in patterns for file in root.glob(pattern) if file.is_file()):
        copy = target / file.relative_to(root)
        copy.parent.mkdir(exist_ok=True)
        if file.name != "pytorch_model.bin":
            copy.write_bytes(file.read_bytes())
        elif not file.with_name("model.safetensors").exists():
            save_file(torch.load(file, "cpu", weights_only=True), copy.with_name("model.safetensors"))
