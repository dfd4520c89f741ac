"""The steps of a conversion, in order: attach, measure importance, transfer, distil."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import PartialState
from torch import Tensor
from transformers import PreTrainedModel

from ..configuration.attached import is_decoder, key_heads
from .attach import attach
from .calibration import Batch, Calibration
from .distillation import distil
from .importance import head_importance, measure_importance
from .recipe import Recipe
from .teacher import fast_matmuls, splat_sites
from .transfer import STEP_TOKENS, transfer
from .workspace import Workspace

# Where distillation follows, transfer stops paying long before it does.
TRANSFER_SHARE, MOST_TRANSFER_TOKENS = 2 / 3, 65_536
BATCH_STATES = 2**26  # numbers in the hidden states of a decoder's batch: a scorer learns best from many rows at once


def what_to_train(host: PreTrainedModel, recipe: Recipe) -> str | None:
    """What distillation changes. None skips it."""
    offloaded = any(parameter.is_meta for parameter in host.parameters())
    if offloaded and recipe.train not in (None, "splat"):
        raise ValueError(f"train={recipe.train!r} cannot change weights that device_map offloads. Use train='splat'.")
    return recipe.train or (None if is_decoder(host.config) else "splat" if offloaded else "full")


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
    transfer_tokens = min(int(budget * TRANSFER_SHARE), MOST_TRANSFER_TOKENS) if train else budget
    stages, options, saved = workspace.restore() or (0, recipe.attached_options(config, measured=True), {})
    frozen = {name for name, parameter in host.named_parameters() if not parameter.requires_grad}
    torch.manual_seed(recipe.seed)
    model = attach(host, **options).eval().requires_grad_(False)
    calibration = calibrate(model)
    rows = _rows(model, calibration, transfer_tokens, recipe.seed)

    def finish(stage: int, tensors: dict[str, Tensor]) -> None:
        if state.is_main_process:
            workspace.save(stage, options, tensors)
        state.wait_for_everyone()

    def prepare_layers() -> None:
        torch.manual_seed(recipe.seed)
        model.config.update(options)
        model.build_layers()
        for site in splat_sites(model).values():
            site.splat.float()

    with _widened(model), fast_matmuls(model, rows[0]):
        if stages < 1 and (count or options["slots"]):
            measured = measure_importance(model, rows if options["slots"] else rows[:2], recipe.seed)
            options |= _choose(model, measured, count, options["slots"])
            saved = {str(layer): torch.cat(sums) for layer, sums in measured.items() if options["slots"]}
            finish(1, saved)
        prepare_layers()
        if stages < 2:
            together = max(BATCH_STATES // (config.hidden_size * calibration.length), 1)
            importance = {int(layer): list(sums.split(together)) for layer, sums in saved.items()}
            if is_decoder(config):
                rows = [{"input_ids": ids} for ids in torch.cat([row["input_ids"] for row in rows]).split(together)]
            transfer(model, rows, calibration.length, importance)
            finish(2, {name: tensor for name, tensor in model.state_dict().items() if ".splat." in name})
        else:
            model.load_state_dict(saved, strict=False)
    if before_distillation is not None:
        before_distillation(model, calibration)
    if train:
        distil(model, calibration, budget - transfer_tokens, train, workspace.folder / "distillation", recipe.seed + 3)
        dtype = model.dtype if train == "lora" else dtype  # a LoRA is merged in fp32

    for site in splat_sites(model).values():
        site.splat.to(dtype)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
        parameter.requires_grad_(name not in frozen)
        if not parameter.is_meta and not parameter.isfinite().all():
            raise ValueError(f"Training diverged: {name} is not finite. Convert in bfloat16 or float32.")
    return model


@contextmanager
def _widened(model: Any) -> Iterator[None]:
    """Calibrate an fp16 host in fp32 on a CPU, where fp16 is slow. Its rounding also blurs the importance."""
    weights = [weight for name, weight in model.named_parameters() if ".splat." not in name]
    weights = weights if all(weight.is_cpu and weight.dtype == torch.float16 for weight in weights) else []
    for weight in weights:
        weight.data = weight.data.float()
    yield
    for weight in weights:
        weight.data = weight.data.half()


def _rows(model: Any, calibration: Calibration, tokens: int, seed: int) -> list[Batch]:
    """About `tokens` tokens: a decoder's in batches small enough for a backward pass, and an encoder's for 8 steps."""
    size = max(STEP_TOKENS, calibration.length) * (1 if is_decoder(model.config.backbone_config) else 8)
    size = min(size, max(tokens, calibration.length))
    return list(itertools.islice(calibration.batches(size, seed), max(round(tokens / size), 1)))


def _choose(model: Any, measured: dict[int, list[Tensor]], count: int | None, slots: int) -> dict[str, Any]:
    """The most important layers keep softmax, and a head's share of the slots is its share of the importance."""
    heads = {layer: head_importance(sums) for layer, sums in measured.items()}
    mean, host = torch.stack(list(heads.values())).mean(), model.config.backbone_config
    if not mean.isfinite():
        raise ValueError("The model's gradients are not finite. Convert in bfloat16 or float32.")
    chosen: dict[str, Any] = {}
    if count:
        chosen["softmax_layers"] = sorted(sorted(heads, key=lambda layer: -heads[layer].sum())[:count])
    if slots:
        shares = [heads[i] / mean if i in heads else torch.ones(key_heads(host)) for i in range(host.num_hidden_layers)]
        chosen["slot_shares"] = [[round(share, 4) for share in layer.tolist()] for layer in shares]
    return chosen
