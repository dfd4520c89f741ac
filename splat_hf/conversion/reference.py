"""Import the weights of AbstractPhil's reference blocks, `SplatAttention` and `CausalSplatHUB`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..modeling.native.bidirectional import SplatAttention
from ..modeling.native.causal import CausalSplatAttention

# The reference constructors' arguments, with their defaults.
_BIDIRECTIONAL: dict[str, Any] = {
    **{"d_model": None, "M": 64, "K": 8, "tau": 0.1, "dropout": 0.0, "rotary": True, "global_frac": 0.0},
    **{"overlap": 1.5, "sigma_floor": 0.0, "head_gates": False, "train_centers": False, "train_codebooks": False},
    **{"addr_proj": False, "mchunk": 16, "checkpoint_chunks": False},
}
_CAUSAL: dict[str, Any] = {"d": None, "K": 512, "D": 32, "tau": 0.1, "chunk": 256, "n_const": 1}

# For each of our tensors, the reference tensors that are stacked to make it, and the shape of each.
Sources = dict[str, tuple[list[str], tuple[int, ...]]]


def from_reference(state_dict: Mapping[str, Tensor], **reference_kwargs: Any) -> SplatAttention | CausalSplatAttention:
    """Our layer for a reference block, computing the same function, on the weights' device and in their dtype.

    Args:
        state_dict: the block's own state dict, with no prefix.
        **reference_kwargs: what the reference constructor was given: `d_model=...` for the bidirectional block,
            `d=...` for the causal one. `mchunk`, `checkpoint_chunks` and `chunk` only set how the reference spends
            memory, and our layers choose that themselves.

    The reference's `key_padding_mask` is true for padding; our `attention_mask` is its negation.
    """
    if ("d_model" in reference_kwargs) == ("d" in reference_kwargs):
        raise ValueError("Pass d_model=... for the reference's SplatAttention, or d=... for its CausalSplatHUB.")
    defaults, build = (_CAUSAL, _causal) if "d" in reference_kwargs else (_BIDIRECTIONAL, _bidirectional)
    if unknown := sorted(reference_kwargs.keys() - defaults.keys()):
        raise ValueError(f"This reference block has no argument {', '.join(unknown)}. It takes: {', '.join(defaults)}.")
    layer, sources, unused = build(defaults | reference_kwargs)
    _check_keys(state_dict, sources, unused)
    layer.to(state_dict[sources["v_proj.weight"][0][0]])
    ours = layer.state_dict()
    layer.load_state_dict(
        {name: torch.cat([state_dict[key] for key in keys]).view_as(ours[name]) for name, (keys, _) in sources.items()}
    )
    return layer


def _check_keys(state_dict: Mapping[str, Tensor], sources: Sources, unused: set[str]) -> None:
    shapes = {key: shape for keys, shape in sources.values() for key in keys}
    faults = {
        "missing keys": sorted(shapes.keys() - state_dict.keys()),
        "unexpected keys": sorted(state_dict.keys() - shapes.keys() - unused),
        "wrong shapes": [
            f"{key} is {tuple(state_dict[key].shape)}, not {shape}"
            for key, shape in shapes.items()
            if key in state_dict and state_dict[key].shape != shape
        ],
    }
    if found := [f"{kind}: {', '.join(items)}" for kind, items in faults.items() if items]:
        raise ValueError(
            f"The state dict does not fit these arguments ({'; '.join(found)}). "
            "Pass the arguments that the reference block was built with."
        )


def _bidirectional(given: dict[str, Any]) -> tuple[SplatAttention, Sources, set[str]]:
    width, count = given["d_model"], given["M"]
    # The reference accepts window settings that its other settings make inert. Ours refuses them, so they are dropped.
    has_windows = not given["rotary"] and round(count * given["global_frac"]) < count
    windows = {
        "window_overlap": given["overlap"],
        "min_window_width": given["sigma_floor"],
        "global_fraction": given["global_frac"],
        "train_windows": given["train_centers"] and has_windows,
    }
    layer = SplatAttention(
        width,
        num_codebooks=count,
        num_anchors=given["K"],
        temperature=given["tau"],
        dropout=given["dropout"],
        rotary=given["rotary"],
        head_gates=given["head_gates"],
        train_codebooks=given["train_codebooks"],
        address_frame=given["addr_proj"],
        normalization="reader",
        **({} if given["rotary"] else windows),
    )
    sources: Sources = {
        "anchors": (["codebook"], (count * given["K"], width)),
        "address_proj.weight": (["w_a.weight"], (width, width)),
        "v_proj.weight": (["w_v.weight"], (width, width)),
        "o_proj.weight": (["w_o.weight"], (width, width)),
        "value_bias": (["w_v.bias"], (width,)),
        "output_bias": (["w_o.bias"], (width,)),
        "head_gate": (["head_gate"], (count,)),
        "centre_offset": (["center_off"], (count,)),
        "log_width": (["log_sig"], (count,)),
    }
    unused = {"center_off", "log_sig"} if given["train_centers"] else set()
    return layer, {name: sources[name] for name in layer.state_dict()}, unused


def _causal(given: dict[str, Any]) -> tuple[CausalSplatAttention, Sources, set[str]]:
    width, count, address_dim = given["d"], given["n_const"], given["D"]
    layer = CausalSplatAttention(
        width, num_codebooks=count, num_anchors=given["K"], address_dim=address_dim, temperature=given["tau"]
    )
    prefixes = [""] if count == 1 else [f"consts.{index}." for index in range(count)]
    sources: Sources = {
        "anchors": ([f"{prefix}addr.codebook" for prefix in prefixes], (given["K"], address_dim)),
        "q_proj.weight": ([f"{prefix}q.weight" for prefix in prefixes], (address_dim, width)),
        "k_proj.weight": ([f"{prefix}k.weight" for prefix in prefixes], (address_dim, width)),
        "v_proj.weight": (["v.weight"], (width, width)),
        "o_proj.weight": (["o.weight"], (width, width)),
    }
    return layer, sources, {f"{prefix}addr.home" for prefix in prefixes}  # `home` only records the initial anchors
