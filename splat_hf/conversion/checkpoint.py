"""Convert one checkpoint into another, with its tokenizer, report and model card."""

import dataclasses
import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from ..configuration.stacks import is_decoder
from ..training.changes import checksum
from .calibration import open_calibration, sample_calibration
from .origin import Origin
from .pipeline import train_conversion
from .recipe import Recipe
from .report import Report
from .report_display import save_report
from .source import GENERATING, host_auto_class, input_versions
from .workspace import Workspace, check_output


def convert_checkpoint(
    origin: Origin, output: Path, data: Sequence[str], recipe: Recipe
) -> tuple[Any, dict[str, Any] | None]:
    """What both the command and `convert(output=...)` run. All that can be checked is checked before weights load.

    Returns the model, unless an earlier run had finished it, and the report, on the main process.
    """
    _check_request(origin, output, data, recipe)
    # Without this, accelerate does not join the processes of a launch that has no GPU.
    state = PartialState(cpu=not torch.accelerator.is_available())
    preprocessor = origin.preprocessor()
    calibration = open_calibration(data, preprocessor, origin.config, recipe) if data else None
    settings = _settings(origin, data, recipe) | {"processes": state.num_processes}
    settings["length"] = (calibration and calibration.length) or settings["length"]
    workspace = Workspace(output, settings | (_versions(origin, data, output) if state.is_main_process else {}))

    model = None
    with workspace.claimed() if state.is_main_process else nullcontext() as results:
        if not broadcast_object_list([results is not None])[0]:  # the other processes wait here for the claim
            host = origin.host(state.device)
            recipe = origin.training_of(host, recipe)
            report = Report()
            model = train_conversion(
                host,
                lambda attached: calibration or sample_calibration(attached, preprocessor, recipe, workspace),
                recipe,
                workspace,
                report.before_distillation if state.is_main_process else None,
            )
            state.wait_for_everyone()
        if not state.is_main_process:
            return model, None
        if results is None:
            results = report.finish(model)
            shutil.rmtree(workspace.staging, ignore_errors=True)
            model.save_pretrained(workspace.staging)  # type: ignore[union-attr]
            origin.companions(recipe).write(workspace.staging)
            save_report(results, workspace.staging, model, origin.name, settings | {"train": recipe.train})
        workspace.publish(results)
    return model, results


def _check_request(origin: Origin, output: Path, data: Sequence[str], recipe: Recipe) -> None:
    check_output(output)
    source = Path(origin.name)
    if origin.name and source.is_dir() and output.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"{output} lies inside the source model, which is never changed. Choose another folder.")
    recipe.check_against(origin.config, training=True)
    if data:
        return
    if not (is_decoder(origin.config) and host_auto_class(origin.config).__name__.endswith(GENERATING)):
        name = origin.name or "This model"
        raise ValueError(f"{name} is no causal language model, so it cannot sample its own text. Pass --data.")
    if recipe.max_length:
        raise ValueError("The model cannot sample text of --max-length, which is beyond its positions. Pass --data.")
    if recipe.column or recipe.split:
        raise ValueError("--column and --split have no effect without --data. Pass data, or remove them.")


def _settings(origin: Origin, data: Sequence[str], recipe: Recipe) -> dict[str, Any]:
    """What the card records, and what a resumed conversion must agree with."""
    config = origin.config
    sizes = {"tokens": recipe.budget(config), "length": recipe.sequence_length(config)}
    sizes["window"] = recipe.window_of(config)
    dtype = origin.dtype and str(origin.dtype).removeprefix("torch.")
    inputs = {"model": origin.name, "revision": origin.revision, "data": list(data), "dtype": dtype}
    return dataclasses.asdict(recipe) | sizes | inputs


def _versions(origin: Origin, data: Sequence[str], output: Path) -> dict[str, Any]:
    if origin.model is None:
        return input_versions(origin.name, origin.revision, data, output)
    return input_versions("", None, data, output) | {"version of the model": checksum(origin.model.parameters())}
