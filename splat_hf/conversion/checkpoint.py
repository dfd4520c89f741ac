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
from .calibration import open_calibration, sample_calibration
from .pipeline import train_conversion
from .recipe import Recipe
from .report import Report
from .report_display import save_report
from .source import (
    GENERATING,
    host_auto_class,
    input_versions,
    load_host,
    load_host_config,
    load_preprocessor,
    save_companions,
)
from .trainable import what_to_train
from .workspace import Workspace, check_output


def convert_checkpoint(
    source: str,
    output: Path,
    data: Sequence[str],
    recipe: Recipe,
    dtype: str | None,
    device_map: str | None,
    revision: str | None,
) -> dict[str, Any] | None:
    """Returns the report, on the main process. Everything that can be checked is checked before the weights load."""
    check_output(output)
    config = load_host_config(source, revision)
    if Path(source).is_dir() and output.resolve().is_relative_to(Path(source).resolve()):
        raise ValueError(f"{output} lies inside the source model, which is never changed. Choose another folder.")
    recipe.check_against(config, training=True)
    if not data and not (is_decoder(config) and host_auto_class(config).__name__.endswith(GENERATING)):
        raise ValueError(f"{source} is no causal language model, so it cannot sample its own text. Pass --data.")
    if not data and recipe.max_length:
        raise ValueError("The model cannot sample text of --max-length, which is beyond its positions. Pass --data.")
    if not data and (recipe.column or recipe.split):
        raise ValueError("--column and --split have no effect without --data. Pass data, or remove them.")
    settings = dataclasses.asdict(recipe) | {"tokens": recipe.budget(config), "length": recipe.sequence_length(config)}
    settings["window"] = recipe.window_of(config)
    settings |= {"model": source, "revision": revision, "data": list(data), "dtype": dtype}
    # Without this, accelerate does not join the processes of a launch that has no GPU.
    state = PartialState(cpu=not torch.accelerator.is_available())
    settings["processes"] = state.num_processes
    preprocessor = load_preprocessor(source, revision, config)
    calibration = open_calibration(data, preprocessor, config, recipe) if data else None
    settings["length"] = (calibration and calibration.length) or settings["length"]
    versions = input_versions(source, revision, data, output) if state.is_main_process else {}
    workspace = Workspace(output, settings | versions)

    with workspace.claimed() if state.is_main_process else nullcontext() as results:
        if not broadcast_object_list([results is not None])[0]:  # the other processes wait here for the claim
            host = load_host(source, revision, config, dtype, device_map)
            host = host if device_map else host.to(state.device)
            settings["train"] = what_to_train(host, recipe)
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
            return None
        if results is None:
            results = report.finish(model)
            shutil.rmtree(workspace.staging, ignore_errors=True)
            model.save_pretrained(workspace.staging)
            save_companions(source, revision, config, workspace.staging, recipe.max_length)
            save_report(results, workspace.staging, model, source, settings)
        workspace.publish(results)
    return results
