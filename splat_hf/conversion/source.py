"""Read the checkpoint that is to be converted, and carry its companion files over."""

import copy
import hashlib
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from huggingface_hub import dataset_info, is_offline_mode, snapshot_download
from safetensors.torch import save_file
from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.utils import cached_file

from ..configuration.stacks import is_decoder
from ..evaluation.loading import copy_processor, load_config, load_tokenizer
from ..modeling.hosts.families import input_kind
from .attach import auto_class, check_head, no_head
from .survey import check_host

MOST_HASHED_BYTES = 2**32
GENERATING = ("ImageTextToText", "Seq2SeqLM", "SpeechSeq2Seq", "CausalLM")


def check_saved_host(config: PreTrainedConfig) -> None:
    """Refuse a checkpoint that cannot be converted with the head that it was saved with. No weight is read."""
    if _is_mxfp4(config):
        del config.quantization_config
    check_host(config)
    with torch.device("meta"):
        check_head(host_auto_class(config).from_config(copy.deepcopy(config)))


def _is_mxfp4(config: PreTrainedConfig) -> bool:
    """gpt-oss is published only in this form, which loading can widen without loss."""
    return (getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4"


def host_auto_class(config: PreTrainedConfig) -> Any:
    """The Auto class that loads a checkpoint with the head that it was saved with."""
    if not config.architectures:
        autos = [getattr(transformers, f"AutoModelFor{head}") for head in GENERATING]
        autos = autos if is_decoder(config) or config.is_encoder_decoder else []
        return next((auto for auto in autos if type(config) in auto._model_mapping), transformers.AutoModel)
    auto = auto_class(config, config.architectures[0])
    if auto is None:
        raise no_head(config, config.architectures[0])
    return auto


def load_host(source: str, revision: str | None, config: Any, dtype: Any, device_map: Any, /, **others: Any) -> Any:
    """The teacher. By default it keeps its dtype on a GPU, and takes fp32 on a CPU, where that is the fastest."""
    on_gpu = torch.cuda.is_available() and device_map != "cpu"
    options = {"dtype": dtype or ("auto" if on_gpu else torch.float32), "device_map": device_map, "revision": revision}
    if _is_mxfp4(load_config(source, revision=revision)):
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    return host_auto_class(config).from_pretrained(source, **options, **others)


def load_preprocessor(source: str, revision: str | None, config: PreTrainedConfig) -> Any:
    """The model's tokenizer, image processor or feature extractor."""
    if (kind := input_kind(config)) == "text":
        return load_tokenizer(source, padding=False, revision=revision)
    auto = transformers.AutoImageProcessor if kind == "images" else transformers.AutoFeatureExtractor
    try:
        return auto.from_pretrained(source, revision=revision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        name = "image processor" if kind == "images" else "feature extractor"
        raise ValueError(f"No {name} is stored with the model {source!r}. Save one beside it.") from error


def save_companions(
    source: str, revision: str | None, config: PreTrainedConfig, target: Path, max_length: int | None, given: Any = None
) -> None:
    """Keep the tokenizer, the processor and the modules of a sentence-transformers model, where there are any.

    A tokenizer or processor that is `given` takes the place of the source's. An unsaved model has no source.
    """
    tokenizer = copy.deepcopy(given) if isinstance(given, PreTrainedTokenizerBase) else None
    if source and tokenizer is None:
        with suppress(ValueError):
            tokenizer = load_tokenizer(source, padding=False, revision=revision)
    if tokenizer is not None:
        tokenizer.model_max_length = max_length or tokenizer.model_max_length
        if tokenizer.chat_template:
            tokenizer.response_template = _response_template(tokenizer, config)
        tokenizer.save_pretrained(target)
    if source:
        _copy_other_files(source, revision, config, target, max_length)
    if given is not None and not isinstance(given, PreTrainedTokenizerBase):
        given.save_pretrained(target)


def _copy_other_files(
    source: str, revision: str | None, config: PreTrainedConfig, target: Path, max_length: int | None
) -> None:
    copy_processor(source, target, revision)
    if (file := target / "preprocessor_config.json").exists():
        settings = _processor_names(source, revision, config) | json.loads(file.read_bytes())
        file.write_text(json.dumps(settings, indent=2), encoding="utf-8")
    _copy_sentence_transformer_files(source, revision, target)
    for file in target.glob("sentence_*_config.json") if max_length else ():
        settings = json.loads(file.read_bytes())
        if "max_seq_length" in settings:  # without it, the tokenizer's length holds
            file.write_text(json.dumps(settings | {"max_seq_length": max_length}, indent=2), encoding="utf-8")


def _processor_names(source: str, revision: str | None, config: PreTrainedConfig) -> dict[str, str]:
    """An older file names no class, and leaves the Auto classes to go by `model_type`, which changes."""
    fields = {} if input_kind(config) == "text" else load_preprocessor(source, revision, config).to_dict()
    names = {key: fields.get(key) for key in ("image_processor_type", "feature_extractor_type")}
    names["processor_class"] = PROCESSOR_MAPPING_NAMES.get(config.model_type)
    return {key: name for key, name in names.items() if name}


def _response_template(tokenizer: Any, config: PreTrainedConfig) -> dict[str, Any] | None:
    """How `transformers serve` finds tool calls and reasoning in a reply. It goes by `model_type`, which changes."""
    from transformers.cli.serving.utils import get_response_template

    # Transformers 5.17 takes a model here, and later versions its config.
    return get_response_template(tokenizer, SimpleNamespace(model_type=config.model_type, config=config))


def input_versions(source: str, revision: str | None, data: Sequence[str], output: Path) -> dict[str, str | None]:
    """What a conversion reads, so that a resumed one can tell what changed: a commit, or a stamp for each file."""
    versions: dict[str, str | None] = {}
    if source and Path(source).is_dir():
        versions |= _stamps(Path(source).glob("[!.]*"))
    elif source:  # the Hub's cache keeps a file in a folder that is named after its commit
        versions[source] = Path(cached_file(source, "config.json", revision=revision)).parent.name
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


def _copy_sentence_transformer_files(source: str, revision: str | None, target: Path) -> None:
    """Keep the pooling and any later modules of a sentence-transformers model."""
    listing = cached_file(source, "modules.json", revision=revision, _raise_exceptions_for_missing_entries=False)
    if listing is None:
        return
    folders = [module["path"] for module in json.loads(Path(listing).read_bytes()) if module["path"]]
    if any(Path(folder).name != folder or folder == ".." for folder in folders):
        raise ValueError(f"modules.json of {source} names a module outside the model's folder.")
    patterns = ["modules.json", "sentence_*_config.json", "config_sentence_transformers.json"]
    patterns += [f"{folder}/*" for folder in folders]
    root = Path(
        source if Path(source).is_dir() else snapshot_download(source, revision=revision, allow_patterns=patterns)
    )
    for file in (file for pattern in patterns for file in root.glob(pattern) if file.is_file()):
        kept = target / file.relative_to(root)
        kept.parent.mkdir(exist_ok=True)
        if file.name != "pytorch_model.bin":
            kept.write_bytes(file.read_bytes())
        elif not file.with_name("model.safetensors").exists():
            save_file(torch.load(file, "cpu", weights_only=True), kept.with_name("model.safetensors"))
