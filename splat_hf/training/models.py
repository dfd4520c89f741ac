"""Build the model that a recipe trains, and choose which of its weights learn."""

import re
from typing import Any

import transformers
from torch import nn
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from ..configuration.config import SplatConfig
from ..data.labelled import LABELLED_TASKS
from ..evaluation.health import splat_modules
from ..evaluation.loading import check_stacks, is_encoder, language_head, load_config
from .arguments import Recipe, read_mapping
from .lora import lora_config

HEADS = {"masked_lm": "MaskedLM"} | {name: task.head for name, task in LABELLED_TASKS.items()}


def build_config(recipe: Recipe, tokenizer: Any, classes: list[str] | None) -> Any:
    """The checkpoint's config, or a new native one, with the labels of the task."""
    if recipe.model is not None:
        config = load_config(recipe.model)
    else:
        given = recipe.config if isinstance(recipe.config, dict) else read_mapping(str(recipe.config))
        # YAML reads 1e-5 as a string.
        given = {key: float(v) if re.fullmatch(r"\d+e-?\d+", str(v)) else v for key, v in given.items()}
        tokens = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("pad", "bos", "eos")}
        config = SplatConfig(**{"vocab_size": len(tokenizer), "is_causal": recipe.task == "causal_lm"} | tokens | given)
    check_stacks(config, recipe.task)
    if isinstance(config, SplatConfig) and config.splat_kind.startswith("converted decoder"):
        config.scale_budget = recipe.scale_budget
    elif not recipe.scale_budget:
        raise ValueError("scale_budget does nothing without a converted decoder.")
    if len(tokenizer) > (embedded := config.get_text_config().vocab_size):
        raise ValueError(f"The tokenizer has {len(tokenizer)} tokens, but the model embeds only {embedded}.")
    if recipe.task == "causal_lm" and is_encoder(config):
        raise ValueError("This model reads in both directions, so it would see its targets. Use --task masked_lm.")
    if recipe.has_classifier:
        config.pad_token_id = tokenizer.pad_token_id  # a decoder classifies from the last token that is not this one
        config.problem_type = {"class": "single_label_classification", "number": "regression"}.get(str(recipe.labelled))
        outputs = ["start", "end"] if recipe.labelled == "answers" else ["score"]
        names = _with_known_order(classes, config) if classes else outputs
        config.id2label = dict(enumerate(names))
        config.label2id = {name: index for index, name in enumerate(names)}
    return config


def _with_known_order(classes: list[str], config: Any) -> list[str]:
    """The checkpoint's own classes if the data uses them, by name or index, so that its trained head still fits."""
    known = [config.id2label[index] for index in sorted(config.id2label)]
    wanted = {name.casefold() for name in classes}
    by_index = wanted == {str(index) for index in range(len(known))} and not known[0].startswith("LABEL_")
    names = known if by_index or wanted <= {name.casefold() for name in known} else classes
    if len(names) < 2:
        raise ValueError(f"Classification needs at least two classes; the data has only {classes}.")
    return names


def build_model(recipe: Recipe, config: Any, weights: str | None = None) -> Any:
    """The model, with only what `recipe.tune` names left trainable. `weights` is a checkpoint of the same run."""
    unset_hf_deepspeed_config()  # under ZeRO-3 the weights would be born as empty shards; Trainer shards them later
    auto = (
        language_head(config)
        if recipe.task == "causal_lm"
        else getattr(transformers, f"AutoModelFor{HEADS[recipe.task]}")
    )
    if recipe.model is None and weights is None:
        return auto.from_config(config, dtype=recipe.dtype)
    # Trainer's own resume ignores the key renames of plain models such as GPT-NeoX, so the weights are loaded here.
    source = weights if weights and recipe.tune != "lora" else recipe.model
    model, report = _load(auto, source, config, recipe)
    for name in {"score.weight", "qa_outputs.weight"} & _new_weights(report):
        # A decoder's last states can have a norm in the hundreds, so a random head starts out confidently wrong.
        nn.init.zeros_(model.get_parameter(name))
    if recipe.tune == "full":
        return model
    for name, layer in splat_modules(model):
        if name.endswith(".splat"):
            layer.float()  # half precision would round their small steps away
    if recipe.tune == "lora":
        return _with_lora(model, recipe, _new_weights(report))
    if not list(splat_modules(model)):
        raise ValueError(f"--tune splat needs splat layers, and {recipe.model} has none. Run `splat-hf convert` first.")
    if source != recipe.model:
        report = _load(auto, recipe.model, config, recipe)[1]
    new = _new_weights(report)
    for name, weight in model.named_parameters():
        weight.requires_grad_(name in new or (recipe.has_classifier and _in_head(model, name)))
    for _, layer in splat_modules(model):
        layer.requires_grad_(True)
    return model


def _load(auto: Any, source: str | None, config: Any, recipe: Recipe) -> tuple[Any, dict[str, Any]]:
    resized = recipe.has_classifier  # the head may have had other classes
    model, report = auto.from_pretrained(
        source, config=config, dtype=recipe.dtype, ignore_mismatched_sizes=resized, output_loading_info=True
    )
    trunk = {name for name, _ in model.named_parameters() if not _in_head(model, name)}
    if trunk and trunk <= set(report["missing_keys"]):  # a plain Llama's question head has another name for its trunk
        alone, found = transformers.AutoModel.from_pretrained(source, dtype=recipe.dtype, output_loading_info=True)
        if found["missing_keys"]:
            raise ValueError(
                f"{source} names its weights in a way that {auto.__name__} cannot load. Use its base model."
            )
        model.base_model.load_state_dict(alone.state_dict())
        report["missing_keys"] = set(report["missing_keys"]) - trunk
    return model, report


def _new_weights(report: dict[str, Any]) -> set[str]:
    return {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}


def _in_head(model: Any, name: str) -> bool:
    return not name.startswith(f"{model.base_model_prefix}.")


def _with_lora(model: Any, recipe: Recipe, new: set[str]) -> Any:
    from peft import get_peft_model

    # New weights, a classifier and the attached splat parameters are small, and learn in full.
    heads = {name for name, _ in model.named_parameters() if recipe.has_classifier and _in_head(model, name)}
    in_full = {name.rpartition(".")[0] for name in new | heads} - {""}
    in_full |= {"splat" for name, _ in splat_modules(model) if name.endswith(".splat")}
    settings = lora_config(
        model,
        recipe.lora_targets,
        r=recipe.lora_rank,
        lora_alpha=recipe.lora_alpha,
        modules_to_save=sorted(in_full) or None,
        task_type={"causal_lm": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}.get(recipe.task),
    )
    return get_peft_model(model, settings)
