"""A host's attention modules, found once, each with its role."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...configuration.stacks import Stack
from ...ops.precision import state_dtype
from ...ops.rotary import Rotary


@dataclass
class Site:
    """Hangs on an attention module as `splat_site`, beside its layer, `splat`, which is None where softmax stays."""

    name: str
    owner: str  # the name of the model that runs its stack
    stack: Stack
    layer: int
    cross: bool
    embedding: Any = None  # the rotary embedding that turns its queries and keys
    kernel: str = "sdpa"  # of the host's own attention
    # What runs: the "splat" layer, the host's own attention as the "teacher", or any function in the layer's place.
    mode: str | Callable[..., Tensor] = "splat"
    scaling: Any = None  # in a decoder, the model's `BudgetScaling`

    @property
    def block(self) -> str:
        """The name of the layer that the attention is a part of."""
        parts = self.name.split(".")
        number = next(place for place, part in enumerate(parts) if part.isdigit())
        return ".".join(parts[: number + 1])

    def rotary(self, like: Tensor) -> Rotary:  # only: not tabled
        """Read at each call, since some hosts change their frequencies with the input's length."""
        prefix = "" if hasattr(self.embedding, "inv_freq") else f"{self.embedding.config.layer_types[self.layer]}_"
        scale = getattr(self.embedding, f"{prefix}attention_scaling", 1.0)

        def signed(name: str) -> Tensor:
            frequencies = getattr(self.embedding, prefix + name).to(like.device, state_dtype(like))
            return torch.cat([-frequencies, frequencies])

        kind = getattr(self.embedding, "rope_type", None)
        if (kind.get(prefix[:-1]) if isinstance(kind, dict) else kind) == "dynamic":
            # The host stretches its angles for distances that the shift of positions never lets occur.
            return Rotary(signed("original_inv_freq"), scale, stretched=signed("inv_freq"))
        return Rotary(signed("inv_freq"), scale)


def recorded_attention(model: Any, name: str = "", owner: str = "") -> Iterator[tuple[str, str, str, int, bool]]:
    """Each attention module's name, owner, list of layers and place in that, and whether it is cross-attention.

    Each model class tells Transformers, in a private table, which of its modules give attention weights.
    """
    module, parts = model.get_submodule(name), name.split(".")
    owner = name if isinstance(module, PreTrainedModel) and module._can_record_outputs else owner
    inner = module.named_modules(prefix=name)  # T5 records a wrapper of its attention
    numbered = [place for place, part in enumerate(parts) if part.isdigit()]
    for key in ("attentions", "cross_attentions"):
        recorders = (model.get_submodule(owner)._can_record_outputs or {}).get(key, [])
        for recorder in recorders if isinstance(recorders, list) else [recorders]:
            kind, within = getattr(recorder, "target_class", recorder), getattr(recorder, "layer_name", None) or ""
            if isinstance(kind, type) and isinstance(module, kind) and numbered and within.strip(".") in ["", *parts]:
                name = next((n for n, x in inner if hasattr(x, "config")), name)
                yield name, owner, ".".join(parts[: numbered[0]]), int(parts[numbered[0]]), key == "cross_attentions"
                return
    for child, _ in module.named_children():
        yield from recorded_attention(model, f"{name}.{child}".lstrip("."), owner)


def find_sites(model: nn.Module, stacks: list[Stack]) -> Iterator[Site]:
    for (name, owner, path, place, cross), stack in itertools.product(recorded_attention(model), stacks):
        if not path.endswith(stack.path):  # only: irregular
            continue
        rotary = [x for x in model.get_submodule(owner).modules() if any("inv_freq" in key for key in x._buffers)]
        if stack.layers[place] in stack.unturned:  # only: irregular
            rotary = []
        yield Site(name, owner, stack, stack.layers[place], cross, next(iter(rotary), None))


def attention_modules(model: nn.Module) -> list[Any]:
    """The attention modules of a converted model, in layer order."""
    return [module for module in model.modules() if "splat_site" in vars(module)]


def runs_splat(module: Any) -> bool:
    return module.splat is not None and module.splat_site.mode != "teacher"
