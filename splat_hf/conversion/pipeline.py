"""The steps of a conversion, in order: attach, transfer, select, transfer again, distil."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import PartialState
from transformers import PreTrainedModel

from .attach import ENCODERS, attach
from .calibration import Calibration
from .distillation import distil
from .recipe import Recipe
from .selection import select_layers
from .teacher import splat_sites
from .transfer import transfer
from .workspace import Workspace

# Transfer stops paying long before distillation does.
TRANSFER_SHARE, MOST_TRANSFER_TOKENS = 2 / 3, 65_536


def what_to_train(host: PreTrainedModel, recipe: Recipe) -> str:
    offloaded = any(parameter.is_meta for parameter in host.parameters())
    if offloaded and recipe.train not in (None, "splat"):
        raise ValueError(f"train={recipe.train!r} cannot change weights that device_map offloads. Use train='splat'.")
    return recipe.train or ("splat" if offloaded else "full" if host.config.model_type in ENCODERS else "lora")


def train_conversion(
    host: PreTrainedModel,
    calibrate: Callable[[Any], Calibration],
    recipe: Recipe,
    workspace: Workspace,
    before_distillation: Callable[[Any, Calibration], None] | None = None,
) -> Any:
    """Turn `host` itself into a trained Splat model, resuming from `workspace`.

    `calibrate` is given the attached model, which may have to sample its own text.
    """
    state, config, dtype = PartialState(), host.config, host.dtype
    train, count, budget = what_to_train(host, recipe), recipe.kept_count(config), recipe.budget(config)
    transfer_tokens = min(int(budget * TRANSFER_SHARE), MOST_TRANSFER_TOKENS)
    trial_tokens = transfer_tokens // 4 if count else 0
    options = recipe.attached_options(config, measured=True)
    stages, options["softmax_layers"], saved = workspace.restore() or (0, options["softmax_layers"], {})
    frozen = {name for name, parameter in host.named_parameters() if not parameter.requires_grad}
    torch.manual_seed(recipe.seed)
    model = attach(host, **options).eval().requires_grad_(False)
    for site in splat_sites(model).values():
        site.splat.float().requires_grad_(True)
    model.load_state_dict(saved, strict=False)
    calibration = calibrate(model)

    def finish(stage: int) -> None:
        if state.is_main_process:
            parameters = {name: value.detach() for name, value in model.named_parameters() if ".splat." in name}
            workspace.save(stage, model.config.softmax_layers, parameters)
        state.wait_for_everyone()

    if stages < 1 and count:
        transfer(model, calibration, trial_tokens, seed=recipe.seed, fresh=True)
        model.requires_grad_(False)
        batches = min(max(budget // (24 * max(calibration.length, 1024)), 1), 4)
        model.config.softmax_layers = select_layers(model, calibration, count, batches, recipe.seed + 1)
        for index, site in splat_sites(model).items():
            site.splat = None if index in model.config.softmax_layers else site.splat.requires_grad_(True)
        finish(1)
    if stages < 2:
        transfer(model, calibration, transfer_tokens - trial_tokens, seed=recipe.seed + 2, fresh=not count)
        finish(2)
    if before_distillation is not None:
        before_distillation(model, calibration)
    distil(model, calibration, budget - transfer_tokens, train, workspace.folder / "distillation", recipe.seed + 3)

    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
        parameter.requires_grad_(name not in frozen)
        if not parameter.is_meta and not parameter.isfinite().all():
            raise ValueError(f"Training diverged: {name} is not finite. Convert in bfloat16 or float32.")
    return model
