"""Load a Splat checkpoint, or the softmax model that it is compared with."""

import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)
from transformers.utils import cached_file

from ..configuration.stacks import text_config
from ..export.hub import HUB_ID, is_local
from ..modeling.hosts.families import position_limit

MAX_LENGTH = 2**22
# Copied, since building a processor may need a library that converting does not, such as torchvision.
PROCESSOR_FILES = (
    "preprocessor_config",
    "processor_config",
    "video_preprocessor_config",
    "chat_template",
    "normalizer",
)


def load_config(name: str, revision: str | None = None) -> Any:
    """The config of a folder or Hub model. A mistyped folder is reported as one, without a request to the Hub."""
    path = Path(name)
    if path.is_dir() and not (path / "config.json").is_file():
        adapter = (path / "adapter_config.json").is_file()
        advice = " It is a LoRA adapter: name the merged model, which `train` writes to its output folder." * adapter
        raise FileNotFoundError(f"{name} has no config.json, so it is not a model.{advice}")
    if not path.is_dir() and (is_local(name) or not HUB_ID.fullmatch(name) or ("/" in name and path.parent.is_dir())):
        raise FileNotFoundError(f"No such model folder: {name}.")
    try:
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    except OSError as error:
        cause = str(error).splitlines()[0]
        where = f" at the revision {revision!r}" if revision else ", as a folder or from the Hub"
        raise OSError(f"Cannot read the model {name!r}{where}: {cause}") from error
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise ValueError(f"{name} needs its own code: its architecture does not ship with Transformers.") from error


def load_tokenizer(name: str, padding: bool = True, revision: str | None = None) -> Any:
    """The tokenizer stored with a model. With `padding`, one that has no pad token pads with its end-of-text token."""
    missing = f"No tokenizer could be read from {name!r}. Save one there, or name another if there is an option for it."
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(missing) from error
    # Given a config but no tokenizer files, Transformers builds some tokenizers with an empty vocabulary.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ValueError(missing)
    if padding and tokenizer.pad_token is None:
        if tokenizer.eos_token is None:
            raise ValueError(f"The tokenizer of {name} has neither a pad nor an end-of-text token.")
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def copy_processor(source: str, target: Path, revision: str | None = None) -> None:
    """Copy the settings by which a model's images or audio are read, if it has any."""
    for name in (f"{stem}.json" for stem in PROCESSOR_FILES):
        if file := cached_file(source, name, revision=revision, _raise_exceptions_for_missing_entries=False):
            shutil.copyfile(file, target / name)


def language_head(config: Any) -> Any:
    """The Auto class that gives a decoder its language-model head, inside its wrapper if it also reads images."""
    host = getattr(config, "backbone_config", None) or config
    wrapped = host is not config or type(host) not in MODEL_FOR_CAUSAL_LM_MAPPING  # a plain one may load unwrapped
    return (
        AutoModelForImageTextToText
        if wrapped and type(host) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        else AutoModelForCausalLM
    )


def load_model(
    auto: Any, name: str, device: str | None = None, dtype: str = "float32", slots: int | None = None
) -> Any:
    """A model for measuring, on `device` or else the accelerator if there is one. Every weight must be in the file."""
    config, budget = load_config(name), {} if slots is None else {"slots": slots}
    if budget and (getattr(config, "backbone_config", None) is None or is_encoder(config)):
        raise ValueError(f"--slots is for converted decoders, and {name} is not one.")
    try:
        place = torch.empty(0, device=device or torch.accelerator.current_accelerator(check_available=True)).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"--device {device} cannot be used: {str(error).splitlines()[0]}") from None
    model, report = auto.from_pretrained(name, dtype=dtype, trust_remote_code=False, output_loading_info=True, **budget)
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise ValueError(f"{name} has no weights for {missing[:3]}, so {auto.__name__} would measure random ones.")
    return model.to(place).eval()


def checked_length(config: Any, length: int | None, default: int = 512) -> int:
    """`length`, or else the default, within the model's table of learned positions if it has one."""
    limit = position_limit(config.get_text_config())
    if length is None:
        return min(default, limit or default)
    if limit and length > limit:
        raise ValueError(f"A length of {length} is beyond this model's {limit} learned positions.")
    if not 2 <= length <= MAX_LENGTH:
        raise ValueError(f"A length must be at least 2 and at most {MAX_LENGTH:,}; got {length}.")
    return length


def check_vocabulary(config: Any, tokens: torch.Tensor) -> None:
    if tokens.max() >= config.get_text_config().vocab_size:
        raise ValueError("The tokenizer gives tokens beyond the model's vocabulary. Use the model's own.")


def check_stacks(config: Any, task: str) -> None:
    """Refuse a task that needs another shape of model. As a causal model, BART would load without its encoder."""
    host = getattr(config, "backbone_config", None) or config
    if task == "seq2seq" and not config.is_encoder_decoder:
        raise ValueError("--task seq2seq needs an encoder-decoder. A decoder takes `prompt` and `completion` columns.")
    if task == "seq2seq" and type(host) not in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        raise ValueError(f"--task seq2seq goes from text to text, which a {host.model_type} model does not.")
    if task in ("causal_lm", "masked_lm", "perplexity", "position", "recall") and config.is_encoder_decoder:
        raise ValueError(f"This model is an encoder-decoder, which {task} does not fit. Use --task seq2seq.")


def is_encoder(config: Any) -> bool:
    """Whether the model reads in both directions."""
    host = text_config(config)
    if host.model_type == "splat":
        return not host.is_causal
    decodes = getattr(host, "is_decoder", False) or config.is_encoder_decoder
    return type(host) in MODEL_FOR_MASKED_LM_MAPPING and not decodes
