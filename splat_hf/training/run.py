"""One training run, from a recipe to a saved and perhaps published model, on the stock `Trainer`."""

import json
import logging
import math
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from transformers import Trainer, TrainingArguments, set_seed

from ..data.labelled import LABELLED_TASKS
from ..evaluation.loading import checked_length, copy_processor, load_config, load_tokenizer
from ..evaluation.prediction import head_logits
from ..evaluation.tables import finite
from ..export.card import write_card
from ..export.hub import UPLOADED_ID, escape, public, table
from ..export.upload import upload_checkpoint
from .arguments import Recipe, parse_arguments
from .callbacks import HealthCallback
from .changes import RequireChange, check_rows_evict
from .checkpoints import checkpoints, is_complete, latest_checkpoint
from .data import class_names, recipe_rows
from .examples import build_collator, build_dataset, masked_examples, packed_examples
from .lora import merged
from .models import build_config, build_model
from .optimizers import AddressWarmup, splat_optimizer

logger = logging.getLogger(__name__)


def train(argv: Sequence[str]) -> dict[str, float]:
    """Run `splat-hf train` with these arguments, and return what it measured."""
    recipe, args, chosen = parse_arguments(argv)
    checkpoint = _checkpoint_to_resume(recipe, args)
    if args.push_to_hub and args.hub_strategy != "end":
        raise ValueError("--push_to_hub uploads the finished model only. Leave --hub_strategy at `end`.")
    # Trainer would upload all of output_dir, and pickle the token into every checkpoint.
    hub, pushing = HfApi(token=args.hub_token), args.push_to_hub
    args.push_to_hub, args.hub_token = False, None

    trainer = build_trainer(recipe, args, checkpoint)
    repo_id = None
    if pushing and args.should_save:  # before training, so that a bad token costs seconds
        name = args.hub_model_id or Path(args.output_dir).resolve().name
        repo_id = hub.create_repo(name, private=args.hub_private_repo, exist_ok=True).repo_id
        if args.hub_revision:
            hub.create_branch(repo_id, branch=args.hub_revision, exist_ok=True)

    loss = trainer.train(resume_from_checkpoint=checkpoint).training_loss
    # Trainer's sum starts again on resuming, so its mean is then not the run's: it is 0 if no step was left.
    results = {} if checkpoint else {"train_loss": loss}
    model = _finished_model(trainer, recipe)
    if trainer.eval_dataset is not None:
        scores = trainer.evaluate()
        results |= {key: value for key, value in scores.items() if not key.endswith(("runtime", "second", "epoch"))}
        if recipe.task in ("causal_lm", "seq2seq") and not args.label_smoothing_factor:
            results["eval_perplexity"] = math.exp(min(results["eval_loss"], 700))
    if args.should_save:
        _publish(trainer, model, recipe, chosen, results, hub, repo_id)
    trainer.accelerator.wait_for_everyone()
    return results


def build_trainer(recipe: Recipe, args: TrainingArguments, checkpoint: str | None = None) -> Trainer:
    """A stock `Trainer` with the recipe's model, data, optimiser and callbacks."""
    if recipe.streaming and args.max_steps <= 0:
        raise ValueError("--streaming needs --max_steps, since a stream has no known length.")
    rows, held_out = recipe_rows(recipe)
    if held_out is None and args.eval_strategy != "no":
        raise ValueError("--eval_strategy needs --eval_data or --eval_split.")
    if recipe.model:
        load_config(recipe.model)  # a mistyped folder is a missing model, not a missing tokenizer
    tokenizer = load_tokenizer(str(recipe.tokenizer or recipe.model))
    task = LABELLED_TASKS.get(recipe.task)
    config = build_config(recipe, tokenizer, class_names(rows) if task and task.has_classes else None)

    length = checked_length(config, recipe.max_length)
    settings: tuple[Any, ...] = (tokenizer, length)
    examples: Any = masked_examples
    if recipe.task == "causal_lm":
        examples, settings = packed_examples, (*settings, recipe.assistant_only)
    elif task:
        examples, settings = task.examples, (*settings, config.label2id if task.has_classes else None)
    seed = args.seed if args.data_seed is None else args.data_seed
    with args.main_process_first(desc="tokenising"):
        train_set = build_dataset(examples, rows, *settings, stream_seed=seed if recipe.streaming else None)
        eval_set = held_out and build_dataset(examples, held_out, *settings)

    if recipe.tune == "splat" and recipe.task == "causal_lm" and not recipe.streaming:
        check_rows_evict(config, train_set)

    set_seed(args.seed)
    model = build_model(recipe, config, checkpoint)
    collator = build_collator(recipe.task, tokenizer, recipe.mlm_probability, model)
    args.dataloader_pin_memory = args.dataloader_pin_memory and args.device.type != "cpu"
    args.label_names = list(task.label_names) if task else ["labels"]
    args.remove_unused_columns = False  # a wrapper's signature may not list position_ids, which mark the documents
    args.prediction_loss_only = args.prediction_loss_only or not recipe.has_classifier
    args.accelerator_config.dispatch_batches = False  # batches of different lengths cannot be joined and split again
    compute_metrics = None
    if task and held_out and recipe.has_classifier:
        from ..evaluation.metrics import prediction_scorer  # `evaluate` is slow to import

        compute_metrics = prediction_scorer(held_out, tokenizer, length, config)
        args.include_for_metrics = ["inputs"] * (task.labelled == "answers")
    trainer = Trainer(
        model=model,
        args=args,
        train_dataset=train_set,
        eval_dataset=eval_set,
        data_collator=collator,
        processing_class=tokenizer,
        compute_metrics=compute_metrics,
        preprocess_logits_for_metrics=lambda outputs, _: head_logits(outputs, len(args.label_names)),
        optimizer_cls_and_kwargs=splat_optimizer(model, args, recipe.address_learning_rate, recipe.muon),
    )
    if trainer.is_deepspeed_enabled:
        if recipe.muon or recipe.address_warmup_steps:
            raise ValueError(
                "DeepSpeed flattens the weights and steps on its own, so muon and address warm-up cannot run."
            )
        zero = trainer.accelerator.state.deepspeed_plugin.deepspeed_config.setdefault("zero_optimization", {})
        zero["stage3_gather_16bit_weights_on_model_save"] = True  # or else no save would hold the weights
    if recipe.task != "causal_lm":
        # These heads take **kwargs but return a plain mean. Trainer would take it for a share of the global batch,
        # and the gradient would grow with the number of ranks and of accumulation steps.
        trainer.model_accepts_loss_kwargs = False
    trainer.add_callback(HealthCallback(trainer, recipe.health_steps))
    trainer.add_callback(RequireChange(trainer))
    if recipe.address_warmup_steps:
        trainer.add_callback(AddressWarmup(recipe.address_warmup_steps, recipe.address_warmup_factor))
    return trainer


def _checkpoint_to_resume(recipe: Recipe, args: TrainingArguments) -> str | None:
    """The checkpoint that `--resume_from_checkpoint` names. Refuses a run that would overwrite other work."""
    folder, wanted = Path(args.output_dir), args.resume_from_checkpoint
    if recipe.model and folder.resolve() == Path(recipe.model).resolve():
        raise ValueError("--output_dir is the folder of --model, which training would overwrite. Choose another.")
    steps = checkpoints(folder)
    if wanted is True or str(wanted).lower() in ("last", "true"):
        if latest := latest_checkpoint(folder):
            return latest
        if all(
            path in steps or path.match(".saving-*") or path.name in ("runs", ".gitignore") for path in folder.glob("*")
        ):
            logger.warning("%s has no complete checkpoint, so training starts from the beginning.", folder)
            return None
        raise FileExistsError(f"{folder} has other files but no checkpoint to resume. Choose another --output_dir.")
    if wanted and not is_complete(Path(wanted)):
        raise FileNotFoundError(f"{wanted} is not a complete checkpoint. Use `--resume_from_checkpoint last`.")
    if any(folder.glob("*")) and not (wanted and steps):
        raise FileExistsError(f"{folder} is not empty. Choose another, or add `--resume_from_checkpoint last`.")
    return wanted or None


def _finished_model(trainer: Trainer, recipe: Recipe) -> Any:
    """The trained model in one piece. Every rank must call this, as it may gather shards."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=True, keep_torch_compile=False)
    best = trainer.state.best_model_checkpoint if trainer.args.load_best_model_at_end else None
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        weights = trainer.accelerator.get_state_dict(trainer.model_wrapped)
        if trainer.args.should_save:
            model = build_model(recipe, model.config)
            model.load_state_dict(weights)
    elif best and recipe.tune != "lora":  # as on resume, Trainer has missed any renamed keys
        model.load_state_dict(build_model(recipe, model.config, best).state_dict())
    return model


def _publish(
    trainer: Trainer,
    model: Any,
    recipe: Recipe,
    chosen: Mapping[str, Any],
    results: dict[str, float],
    hub: HfApi,
    repo_id: str | None,
) -> None:
    """Save the model with its tokenizer and card, then upload those files and no others."""
    folder = Path(trainer.args.output_dir)
    if recipe.tune == "lora":
        model.save_pretrained(folder / "adapter")
        model = merged(model)
    model.config.use_cache = True  # Trainer turns it off
    history = [entry for entry in trainer.state.log_history if "health/effective_rank" in entry]
    measured = results | {key: value for key, value in history[-1].items() if key.startswith("health/")}
    note = f"After {trainer.state.global_step} steps. `health/` rows are measured on the first training rows."
    if trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint:
        measured = {name: value for name, value in results.items() if name.startswith("eval_")}
        note = f"The best checkpoint of {trainer.state.global_step} steps, chosen on the held-out data."
    if trainer.eval_dataset is None:
        note += " Nothing was measured on held-out data."
    else:
        note += f" `eval_` rows are measured on {escape(', '.join(public(recipe.eval_data or recipe.data)))}."
    rows = [(name, f"{value:.4g}") for name, value in measured.items()]
    private = ("output_dir", "resume_from_checkpoint", "run_name", "push_to_hub")
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as staging:
        model.save_pretrained(staging)
        trainer.processing_class.save_pretrained(staging)
        if recipe.model and hasattr(model.config, "vision_config"):
            copy_processor(recipe.model, Path(staging))
        write_card(
            staging,
            base_model=recipe.model,
            recipe={name: value for name, value in chosen.items() if name not in private},
            sections={"Results": f"{note}\n\n{table(['Measure', 'Value'], rows)}"},
            model=model,
        )
        Path(staging, "results.json").write_text(json.dumps(finite(measured), indent=2) + "\n", encoding="utf-8")
        readme = Path(staging, "README.md")
        text = readme.read_text(encoding="utf-8")
        readme.write_text(text.replace(UPLOADED_ID, repo_id or UPLOADED_ID), encoding="utf-8")
        names = [file.name for file in Path(staging).iterdir()]
        for name in names:
            if (folder / name).is_dir():
                shutil.rmtree(folder / name)
            Path(staging, name).replace(folder / name)
    print(f"Saved the model to {folder}")
    if repo_id:
        upload_checkpoint(hub, folder, names, repo_id, trainer.args.hub_revision)
        print(f"Uploaded it as {repo_id}")
