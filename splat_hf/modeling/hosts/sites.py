"""A host's attention modules, found once, each with its role."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...ops.rotary import Rotary


@dataclass
class Site:
    """Hangs on an attention module as `splat_site`, beside its layer, `splat`, which is None where softmax stays."""

    name: str
    stack: str  # the name of the list of layers that holds it
    layer: int
    cross: bool
    embedding: Any = None  # the stack's rotary embedding
    kernel: str = "sdpa"  # of the host's own attention
    # What runs: the "splat" layer, the host's own attention as the "teacher", or any function in the layer's place.
    mode: str | Callable[..., Tensor] = "splat"

    def rotary(self, like: Tensor) -> Rotary:
        """Read at each call, since some hosts change their frequencies with the input's length."""
        prefix = "" if hasattr(self.embedding, "inv_freq") else f"{self.embedding.config.layer_types[self.layer]}_"
        # Dynamic scaling stretches the angles for distances that the cap never lets occur.
        original = "original_" if getattr(self.embedding, "rope_type", None) == "dynamic" else ""
        frequencies = getattr(self.embedding, f"{prefix}{original}inv_freq")
        frequencies = frequencies.to(like.device, torch.promote_types(like.dtype, torch.float32))
        return Rotary(
            torch.cat([-frequencies, frequencies]), getattr(self.embedding, f"{prefix}attention_scaling", 1.0)
        )


def find_sites(model: nn.Module, prefix: str = "", owner: Any = None) -> Iterator[Site]:
    """Each model class tells Transformers, in a private table, which of its modules give attention weights."""
    owner = model if isinstance(model, PreTrainedModel) and model._can_record_outputs else owner
    for key in ("attentions", "cross_attentions"):
        recorders = getattr(owner, "_can_record_outputs", {}).get(key, [])
        for recorder in recorders if isinstance(recorders, list) else [recorders]:
            kind, within = getattr(recorder, "target_class", recorder), getattr(recorder, "layer_name", None) or ""
            parts = prefix.split(".")
            numbered = [place for place, part in enumerate(parts) if part.isdigit()]
            if isinstance(kind, type) and isinstance(model, kind) and numbered and within.strip(".") in ["", *parts]:
                embeddings = (x for x in owner.modules() if any("inv_freq" in name for name in x._buffers))
                stack, layer = ".".join(parts[: numbered[0]]), int(parts[numbered[0]])
                yield Site(prefix, stack, layer, key == "cross_attentions", next(embeddings, None))
                return
    for name, child in model.named_children():
        yield from find_sites(child, f"{prefix}.{name}".lstrip("."), owner)


def attention_modules(model: nn.Module) -> list[Any]:
    """The attention modules of a converted model, in layer order."""
    return [module for module in model.modules() if "splat_site" in vars(module)]


def runs_splat(module: Any) -> bool:
    return module.splat is not None and module.splat_site.mode != "teacher"
