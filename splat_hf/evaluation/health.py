"""What each splat layer does with one batch: the signs of the collapse that the splat attention report describes."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from ..modeling.attached.diagnosis import diagnose
from ..modeling.hosts.sites import attention_modules
from .perplexity import evaluating

MERGED_COSINE = 0.99
MAX_RANK_TOKENS = 2048


@dataclass
class Health:
    """`rank` and `loss` describe the model's output, and `layers[index]` the measures of one splat layer.

    A layer with slots also has their number by KV head, and `kept`, bool [B, H, T]: the tokens in them at the end.
    """

    rank: float
    loss: float | None
    layers: dict[int, dict[str, float]]
    slots: dict[int, list[int]]
    kept: dict[int, Tensor]

    def summary(self) -> dict[str, float]:
        """One number a measure: the worst layer's, except for the share, which is the mean."""
        reducers: dict[str, Callable[[list[float]], float]] = {
            "anchor_usage": min,
            "merged_anchors": max,
            "smallest_mass": min,
            "splat_share": lambda values: sum(values) / len(values),
        }
        summary = {"effective_rank": self.rank} | ({} if self.loss is None else {"probe_loss": self.loss})
        for name, reduce in reducers.items():
            if values := [layer[name] for layer in self.layers.values() if name in layer]:
                summary[name] = reduce(values)
        return summary


def splat_modules(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each attached or native splat layer, with its name."""
    return ((name, module) for name, module in model.named_modules() if hasattr(type(module), "address_parameters"))


def effective_rank(states: Tensor) -> float:
    """exp of the entropy of the singular values of `states` [tokens, width] (Roy and Vetterli, 2007).

    Rows are scaled to unit length, so that the huge activations of a few sink tokens do not count as collapse. They
    are not centred: tokens that all drift to one vector must count as rank 1, whatever noise is left around it.
    """
    states = states[:: math.ceil(len(states) / MAX_RANK_TOKENS)].cpu().double()
    if not states.isfinite().all():
        return math.nan
    values = torch.linalg.svdvals(normalize(states, dim=-1))
    return _perplexity(values).item() if values.any() else 0.0


def anchor_usage(codes: Tensor) -> float:
    """The share of the 2K cells that `codes` [tokens, codebooks, 2K] write to: 1 if evenly, 1 / 2K if only to one."""
    return (_perplexity(codes.float().mean(0)) / codes.shape[-1]).mean().item()


def merged_anchors(anchors: Tensor) -> float:
    """The share of `anchors` [codebooks, K, D] that lie on the same axis as another of their codebook."""
    unit = normalize(anchors.cpu().double(), dim=-1)
    aligned = (unit @ unit.mT).abs() > MERGED_COSINE
    return (aligned.sum(-1) > 1).double().mean().item()


def measure_health(model: nn.Module, batch: Mapping[str, Any]) -> Health:
    """Run `batch` through `model` once, without gradients or dropout."""
    layers: dict[int, dict[str, float]] = {}
    slots, kept = dict[int, list[int]](), dict[int, Tensor]()

    def record(index: int, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        seen = getattr(type(module), "diagnose", diagnose)(module, *args, **kwargs)  # a native block has its own
        layers[index] = {"merged_anchors": merged_anchors(seen["anchors"])}
        if "kept" in seen:
            slots[index], kept[index] = list(module.slots), seen["kept"].cpu()
        # The rest are empty when no token has anything beyond its window and slots.
        if seen["codes"].numel():
            layers[index]["anchor_usage"] = anchor_usage(seen["codes"])
        if "mass" in seen and seen["mass"].numel():
            layers[index]["smallest_mass"] = seen["mass"].min().item()
        if "share" in seen and seen["share"].numel():
            layers[index]["splat_share"] = seen["share"].float().mean().item()

    hooks = []
    for name, module in splat_modules(model):
        site = getattr(model.get_submodule(name.partition(".splat")[0]), "splat_site", None)
        index = site.layer if site else next(int(part) for part in name.split(".") if part.isdigit())
        hooks.append(module.register_forward_pre_hook(partial(record, index), with_kwargs=True))
    try:
        with evaluating(model):
            output = model(**batch, output_hidden_states=True)
    finally:
        for hook in hooks:
            hook.remove()

    def rank(states: Tensor, mask: Tensor | None) -> float:
        return effective_rank(states.flatten(0, 1) if mask is None else states[mask.to(states.device).bool()])

    stacks = [(output.get("hidden_states"), batch.get("attention_mask"))]
    if "decoder_hidden_states" in output:  # the decoder's layers are numbered first
        labels = batch.get("labels")
        targets = labels != -100 if labels is not None and labels.ndim == 2 else None
        stacks = [(output.decoder_hidden_states, targets), (output.encoder_hidden_states, batch.get("attention_mask"))]
    outputs = [(states, mask) for stack, mask in stacks for states in stack[1:]]
    first = min((module.splat_site.layer for module in attention_modules(model)), default=0)  # T5 tags with no decoder
    for index, measures in layers.items():
        layers[index] = {"effective_rank": rank(*outputs[index - first]), **measures}
    loss, (states, mask) = output.get("loss"), stacks[0]
    return Health(rank(states[-1], mask), None if loss is None else loss.item(), layers, slots, kept)


def _perplexity(weights: Tensor) -> Tensor:
    return torch.special.entr(weights / weights.sum(-1, keepdim=True)).sum(-1).exp()
