"""The options of `splat-hf train`, from flags or a YAML recipe."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml
from transformers import HfArgumentParser, TrainingArguments

from ..data.labelled import LABELLED_TASKS
from ..flags import Parser

TASKS = ("causal_lm", "masked_lm", *LABELLED_TASKS)
TUNE_MODES = ("full", "splat", "lora")
# Trainer's own defaults would log nothing in a short run, and upload unfinished work.
TRAINER_DEFAULTS = {"logging_steps": 50, "hub_strategy": "end"}
ALWAYS_RECORDED = ("task", "tune", "learning_rate", "per_device_train_batch_size", "optim", "seed")
# The least and the most of each size.
LIMITS = {
    "max_length": (2, 2**20),
    "lora_rank": (1, 4096),
    "per_device_train_batch_size": (1, 2**16),
    "per_device_eval_batch_size": (1, 2**16),
    "gradient_accumulation_steps": (1, 2**16),
    "dataloader_num_workers": (0, 256),
    "dataloader_prefetch_factor": (1, 1024),
}
MOST_STEP_TOKENS = 2**28  # Trainer holds all the batches of a step at once


def _option(default: Any, text: str, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": text, **metadata})


@dataclass
class Recipe:
    """What to train, and on what. Everything else is a field of `TrainingArguments`."""

    task: str = _option("causal_lm", "what to learn", choices=TASKS)
    model: str | None = _option(None, "a folder or Hub model to start from: converted, native or plain softmax")
    config: str | None = _option(None, "instead of --model: SplatConfig fields, as a YAML or JSON file or inline")
    tokenizer: str | None = _option(None, "a folder or Hub model; by default the model's own")
    dtype: str = _option("float32", "of the weights; see also --bf16", choices=("float32", "bfloat16"))

    data: list[str] = field(
        default_factory=list, metadata={"help": "txt, md, jsonl, csv, tsv or parquet files, folders, or Hub datasets"}
    )
    split: str | None = _option(None, "the split of --data; by default train")
    eval_data: list[str] = field(
        default_factory=list, metadata={"help": "held-out data, scored at the end and as --eval_strategy says"}
    )
    eval_split: str | None = _option(None, "the split of --eval_data (by default validation) or else of --data")
    text_column: str | None = _option(None, "needed only if the name is unusual", aliases=["--column"])
    pair_column: str | None = _option(None, "the second text of a pair, or a question's context")
    label_column: str | None = _option(None, "needed only if the name is unusual")
    streaming: bool = _option(False, "tokenise while training, in constant memory; needs --max_steps")
    max_length: int | None = _option(None, "tokens a row; by default 512")
    mlm_probability: float = _option(0.15, "the share of tokens that masked_lm hides")
    assistant_only: bool = _option(True, "of a chat, score only the assistant's turns")

    tune: str = _option("full", "train all weights, the splat layers alone, or LoRA adapters", choices=TUNE_MODES)
    scale_budget: bool = _option(True, "shrink a converted decoder's slots in training, until its rows evict")
    lora_rank: int = _option(16, "with --tune lora")
    lora_alpha: float = _option(32.0, "with --tune lora")
    lora_targets: list[str] = field(default_factory=list, metadata={"help": "module names; by default all linear ones"})

    address_learning_rate: float | None = _option(None, "for frames and codebooks; by default --learning_rate")
    address_warmup_steps: int = _option(0, "steps over which their rate moves from a multiple of itself to itself")
    address_warmup_factor: float = _option(10.0, "that multiple: above 1 is a head start, 0 a ramp from zero")
    muon: bool = _option(False, "Muon for the hidden matrices, AdamW for the rest")
    health_steps: int = _option(50, "steps between health checks")

    def __post_init__(self) -> None:
        for option in fields(self):
            if getattr(self, option.name) not in (choices := option.metadata.get("choices", ())) and choices:
                raise ValueError(f"{option.name} must be one of {', '.join(choices)}.")
        if (self.model is None) == (self.config is None):
            raise ValueError("Give either --model, to start from a checkpoint, or --config, to start from scratch.")
        if self.config is not None and self.tokenizer is None:
            raise ValueError("--config needs --tokenizer.")
        if self.config is not None and self.tune != "full":
            raise ValueError(f"--tune {self.tune} would leave the random weights of --config untrained. Use --model.")
        if self.config is not None and self.task == "seq2seq":
            raise ValueError("--config builds no encoder-decoder, which --task seq2seq needs. Convert one for --model.")
        if not self.data:
            raise ValueError("Give --data: a file, a folder or a Hub dataset.")
        self.lora_targets = " ".join(self.lora_targets).replace(",", " ").split()
        for name in ("address_learning_rate", "address_warmup_steps", "address_warmup_factor"):
            if (getattr(self, name) or 0) < 0:
                raise ValueError(f"{name} cannot be negative.")
        if not (self.health_steps > 0 and self.lora_alpha > 0 and 0 < self.mlm_probability <= 1):
            raise ValueError("health_steps, lora_alpha and mlm_probability must be positive, and the last at most 1.")
        needs = {
            "--tune lora": (self.tune == "lora", ("lora_rank", "lora_alpha", "lora_targets")),
            "--task causal_lm": (self.task == "causal_lm", ("assistant_only",)),
            "--task masked_lm": (self.task == "masked_lm", ("mlm_probability",)),
            "a task with labels": (self.labelled, ("pair_column", "label_column")),
            "--address_warmup_steps": (self.address_warmup_steps, ("address_warmup_factor",)),
        }
        for cure, (active, names) in needs.items():
            for name in names:
                if not active and getattr(self, name) != getattr(Recipe, name, []):
                    raise ValueError(f"{name} does nothing without {cure}.")

    @property
    def labelled(self) -> str | None:
        """The kind of label that the task reads."""
        return LABELLED_TASKS[self.task].labelled if self.task in LABELLED_TASKS else None

    @property
    def has_classifier(self) -> bool:
        """Whether the task has a small head of its own, in place of one over the vocabulary."""
        return self.labelled not in (None, "target")


class OneDeviceArguments(TrainingArguments):
    @property
    def n_gpu(self) -> int:
        """One process never copies the model to more GPUs: that would grow the batch, and they may hold its layers."""
        return min(super().n_gpu, 1)


class _Parser(HfArgumentParser, Parser):
    pass


def read_mapping(path: str) -> dict[str, Any]:
    """The `name: value` pairs of a YAML or JSON file, or of `path` itself if it is written in braces."""
    text = path if path.lstrip().startswith("{") else Path(path).read_bytes()
    try:
        values = yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold `name: value` pairs.")
    names = [key.value.replace("-", "_") for key, _ in next(yaml.compose_all(text, yaml.SafeLoader)).value]
    if twice := [name for name in names if names.count(name) > 1]:  # YAML would keep the last
        raise ValueError(f"{path} gives {twice[0]} twice. Write a list as [a, b].")
    return values


def parse_arguments(argv: Sequence[str]) -> tuple[Recipe, TrainingArguments, dict[str, Any]]:
    """Read `[RECIPE.yaml] [flags]`, where flags win. The third result holds the options worth recording."""
    parser = _Parser(
        (Recipe, TrainingArguments),
        prog="splat-hf train",
        usage="%(prog)s [RECIPE.yaml] [--option VALUE ...]",
        description="Train a model on your data. A recipe holds the same options as `name: value`; flags win. "
        "The options from --output_dir on are those of Transformers' TrainingArguments.",
        allow_abbrev=False,
    )
    parser.set_defaults(**TRAINER_DEFAULTS)
    defaults = vars(parser.parse_args([]))
    if argv and not argv[0].startswith("-"):
        for key, value in read_mapping(argv[0]).items():
            name = str(key).replace("-", "_")
            if name not in defaults:
                hint = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, defaults, 1))
                raise ValueError(f"{argv[0]}: unknown option {key!r}.{hint}")
            if value is False and name.endswith("_strategy"):  # YAML reads a bare `no` as false
                value = "no"
            if value is not None and defaults[name] == []:
                value = list(map(str, value if isinstance(value, list) else [value]))
            if value is not None:
                # argparse converts and checks a default that is a string, as it does a flag.
                parser.set_defaults(**{name: str(value) if type(value) in (int, float) else value})
        argv = argv[1:]
    values = vars(parser.parse_args(argv))
    for name, (least, most) in LIMITS.items():
        if values[name] is not None and not least <= values[name] <= most:
            raise ValueError(f"{name} is {values[name]:,}, but its limits are {least} and {most:,}.")
    rows = values["per_device_train_batch_size"] * values["gradient_accumulation_steps"]
    if rows * (values["max_length"] or 512) > MOST_STEP_TOKENS:
        raise ValueError(f"A step of {rows:,} rows is beyond the limit of {MOST_STEP_TOKENS:,} tokens on one device.")
    chosen = {name: value for name, value in values.items() if value != defaults[name] or name in ALWAYS_RECORDED}
    recipe = Recipe(**{option.name: values.pop(option.name) for option in fields(Recipe)})
    if not values["output_dir"]:
        raise ValueError("Give --output_dir, the folder for checkpoints and the final model.")
    return recipe, OneDeviceArguments(**values), chosen
