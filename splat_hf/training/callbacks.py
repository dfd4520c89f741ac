"""Callbacks for the stock `Trainer`: one watches a run's health, and one keeps its output folder loadable."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, Trainer, TrainerCallback

from ..configuration.shipping import write_code
from ..evaluation.health import measure_health

logger = logging.getLogger(__name__)

PROBE_TOKENS = 1024
PROBE_ROWS = 64
COLLAPSED_RANK = 0.25
RISING_RANK = 1.1
FALLING_LOSS = 0.98
LEARNED_LOSS = 0.75
PATIENCE = 2


class DivergenceError(ValueError):
    """The loss or a weight is no longer finite."""


def is_collapsing(history: Sequence[Mapping[str, float]], few_labels: bool = False) -> bool:
    """Whether the last checks have under a quarter of the peak rank, and neither rank nor loss is improving.

    Rank alone would mislead. It dips while a new model learns how often each token occurs, and a model with a few
    classes in place of a vocabulary may rightly keep few directions once it has learned them.
    """
    if len(history) <= PATIENCE:
        return False
    ranks = [check["health/effective_rank"] for check in history]
    losses = [check.get("health/probe_loss", math.inf) for check in history]
    narrow = max(ranks[-PATIENCE:]) < COLLAPSED_RANK * max(ranks)
    recovering = ranks[-1] > RISING_RANK * ranks[-1 - PATIENCE]
    learning = losses[-1] < FALLING_LOSS * min(losses[:-PATIENCE])
    learned = few_labels and losses[-1] < LEARNED_LOSS * losses[0]
    return narrow and not (recovering or learning or learned)


class HealthCallback(TrainerCallback):
    """Add it with `trainer.add_callback(HealthCallback(trainer))`.

    At the start, every `steps` steps and before each checkpoint, it measures the first rows of the training data and
    logs `health/...` to whatever `report_to` names. It leaves the run's random numbers untouched.
    """

    def __init__(self, trainer: Trainer, steps: int = 50) -> None:
        self.trainer, self.steps = trainer, steps
        self._bad_losses: list[Tensor] = []
        self._checked_at = -1
        self._hook: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        self._unhook()
        self._bad_losses, self._checked_at = [], -1
        # Trainer shows callbacks no loss, and by default logs the running mean in place of a NaN.
        self._hook = model.register_forward_hook(self._watch_loss, with_kwargs=True)
        self._probe = self._first_rows()
        if state.global_step == 0:
            self._check(state, control)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        bad, self._bad_losses = sum(flag.to(args.device) for flag in self._bad_losses), []
        self._stop_if(bad, "the loss is not finite", state)
        if state.global_step % self.steps == 0:
            self._check(state, control)
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_save or control.should_evaluate or control.should_training_stop:
            self._check(state, control)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._unhook()

    def _watch_loss(self, model: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        loss = output.get("loss") if isinstance(output, Mapping) else None
        if model.training and loss is not None:
            labels = kwargs.get("labels")
            scored = (labels != -100).any().to(loss.device) if isinstance(labels, Tensor) else True
            # DataParallel calls this from a thread for each device.
            self._bad_losses.append(~loss.detach().isfinite().all() & scored)

    def _first_rows(self) -> Any:
        trainer, rows, tokens = self.trainer, [], 0
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            for row in trainer.train_dataset:
                rows.append(row)
                tokens += len(row["input_ids"]) if "input_ids" in row else PROBE_TOKENS // 8
                if tokens >= PROBE_TOKENS or len(rows) == PROBE_ROWS:
                    break
            # The training loader's own collator drops the columns that the model does not take.
            collate = trainer._get_collator_with_removed_columns(trainer.data_collator)
            return trainer._prepare_inputs(dict(collate(rows)))

    def _check(self, state: Any, control: Any) -> None:
        if self._checked_at == state.global_step:
            return
        self._checked_at = state.global_step
        model = self.trainer.model
        # A sharded weight is checked by the rank that holds it.
        weights = [
            getattr(weight, "to_local", weight.detach)() for weight in model.parameters() if weight.requires_grad
        ]
        self._stop_if(not all(weight.isfinite().all() for weight in weights), "a weight is not finite", state)
        health = measure_health(model, self._probe)
        self._stop_if(not math.isfinite(health.rank), "the model's output is not finite", state)

        logs = {f"health/{name}": value for name, value in health.summary().items()}
        history = [entry for entry in state.log_history if "health/effective_rank" in entry]
        collapsing = is_collapsing([*history, logs], few_labels=model.get_output_embeddings() is None)
        if collapsing and not history[-1]["health/collapsing"] and state.is_world_process_zero:
            logger.warning(
                "This run is collapsing: by step %d the effective rank has fallen from %.1f to %.1f, and the loss has "
                "stopped falling. Lower the learning rate, and check that the frames and codebooks are being trained.",
                state.global_step,
                max(entry["health/effective_rank"] for entry in history),
                health.rank,
            )
        should_log = control.should_log
        self.trainer.log(logs | {"health/collapsing": float(collapsing)})
        control.should_log = should_log  # logging clears it, which would swallow this step's loss

    def _stop_if(self, broken: Tensor | int, cause: str, state: Any) -> None:
        # Every rank must stop, or the others would wait for this one for ever.
        votes = torch.as_tensor(broken).to(self.trainer.args.device, torch.float32)
        if self.trainer.accelerator.reduce(votes, "sum").item():
            self._unhook()
            raise DivergenceError(
                f"Stopped at step {state.global_step}: {cause}. Nothing was saved from this step, and earlier "
                "checkpoints are intact. Try a lower learning rate, or bf16 in place of fp16."
            )

    def _unhook(self) -> None:
        if self._hook is not None:
            self._hook.remove()


class HubCallback(TrainerCallback):
    """Puts the model's code beside the weights that `Trainer` copies to its output folder for an upload in mid-run."""

    def on_push_begin(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        if args.should_save and isinstance(model, PreTrainedModel) and type(model.config).model_type == "splat":
            write_code(model.config.code_files(model.config.splat_kind), args.output_dir)
