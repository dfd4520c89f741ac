"""The steps of a conversion, in order: attach, measure importance, transfer, distil."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import PartialState
from torch import Tensor
from transformers import PreTrainedModel

from ..configuration.stacks import is_decoder, stack_config, stacks_of
from .answers import answer_length, answered, encoded
from .attach import attach
from .distillation import distil
from .extension import extend_positions
from .importance import head_importance, measure_importance
from .inputs import Batch, Calibration
from .recipe import Recipe, choosable_layers
from .teacher import as_teacher, fast_matmuls, one_stack, outputs, splat_sites
from .trainable import what_to_train
from .transfer import STEP_TOKENS, transfer
from .workspace import Workspace

# Where distillation follows, transfer stops paying long before it does.
TRANSFER_SHARE, MOST_TRANSFER_TOKENS = 2 / 3, 65_536
MOST_ANSWERS = 32  # rows for an encoder-decoder's decoder, which are sampled a token at a time
BATCH_STATES = 2**26  # numbers in the hidden states of a decoder's batch: a scorer learns best from many rows at once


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
    if recipe.max_length:
        extend_positions(host, recipe.max_length)
    frozen = {name for name, parameter in host.named_parameters() if not parameter.requires_grad}
    torch.manual_seed(recipe.seed)
    model = attach(host, **options).eval().requires_grad_(False)
    calibration = calibrate(model)
    if not calibration.length:
        with as_teacher(model):
            calibration.length = recipe.beyond_window(outputs(model, calibration.held_out[0]).shape[2], config)
    main = stacks_of(config)[-1].causal
    rows = {main: _rows(model, calibration, transfer_tokens, recipe.seed)}  # for the causal stack, and for the other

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

    with _widened(model), fast_matmuls(model, rows[main][0]):
        if stages < 2 and config.is_encoder_decoder:
            rows |= _answers(model, calibration, transfer_tokens, recipe.seed)
        if stages < 1 and (count or options["slots"]):
            measured: dict[int, list[Tensor]] = {}
            for causal, batches in rows.items():
                slotted = causal and options["slots"]
                with one_stack(model, causal):
                    if splat_sites(model) and (slotted or (count and causal == main)):
                        found = measure_importance(model, batches if slotted else batches[:2], recipe.seed)
                        saved |= {str(layer): torch.cat(sums) for layer, sums in found.items() if slotted}
                        measured |= found
            options |= _choose(model, measured, count, bool(saved))
            finish(1, saved)
        prepare_layers()
        if stages < 2:
            for causal, batches in rows.items():
                with one_stack(model, causal):
                    _transfer_stack(model, batches, calibration.length, saved, causal)
            finish(2, {name: tensor for name, tensor in model.state_dict().items() if ".splat." in name})
        else:
            model.load_state_dict(saved, strict=False)
    if before_distillation is not None:
        before_distillation(model, calibration)
    if train:
        with one_stack(model, main):
            folder = workspace.folder / "distillation"
            distil(model, calibration, budget - transfer_tokens, train, folder, recipe.seed + 3)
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


def _answers(model: Any, calibration: Calibration, tokens: int, seed: int) -> dict[bool, list[Batch]]:
    """The rows of an encoder-decoder's causal stack, unless its positions end before it could evict a token."""
    length = answer_length(model, calibration.length)
    if length <= model.config.window + model.config.sinks + 1:
        return {}
    count = min(max(tokens // (4 * length), 2), MOST_ANSWERS)
    batch = encoded(model, next(calibration.batches(count * calibration.length, seed + 1)))
    return {True: _regrouped([answered(model, batch, length, seed)], max(STEP_TOKENS // length, 1))}


def _regrouped(batches: list[Batch], rows: int) -> list[Batch]:
    columns = (torch.cat([batch[name] for batch in batches]).split(rows) for name in batches[0])
    return [dict(zip(batches[0], group, strict=True)) for group in zip(*columns, strict=True)]


def _transfer_stack(model: Any, batches: list[Batch], length: int, sums: dict[str, Tensor], causal: bool) -> None:
    importance = {}
    if causal:
        length = batches[0].get("decoder_input_ids", batches[0].get("input_ids")).shape[1]  # type: ignore[union-attr]
        together = max(BATCH_STATES // (stack_config(model.config.backbone_config).hidden_size * length), 1)
        importance = {int(layer): list(x.split(together)) for layer, x in sums.items()}
        batches = _regrouped(batches, together)
    transfer(model, batches, length, importance)


def _choose(model: Any, measured: dict[int, list[Tensor]], count: int | None, slotted: bool) -> dict[str, Any]:
    """The most important layers keep softmax, and a head's share of the slots is its share of the importance."""
    heads, host = {layer: head_importance(sums) for layer, sums in measured.items()}, model.config.backbone_config
    if not all(x.isfinite().all() for x in heads.values()):
        raise ValueError("The model's gradients are not finite. Convert in bfloat16 or float32.")
    chosen: dict[str, Any] = {}
    if count:
        ranked = sorted(choosable_layers(host), key=lambda layer: -heads[layer].sum())
        chosen["softmax_layers"] = sorted([*model.config.softmax_layers, *ranked[:count]])
    if slotted:
        stack = stacks_of(host)[0]
        mean = torch.stack([heads[i] for i in stack.layers if i in heads]).mean()
        shares = [heads[i] / mean if i in heads else torch.ones(stack.key_heads) for i in stack.layers]
        chosen["slot_shares"] = [[round(share, 4) for share in layer.tolist()] for layer in shares]
    return chosen
