"""Refuses to load a checkpoint with options for which it has no weights. Transformers would make up random ones."""

import re
from collections.abc import Collection
from typing import Any

NATIVE_RANDOM = re.compile(r"(^|\.)layers\.\d+\..*\.(weight|anchors)$")  # a decay or a shift has a fixed first value
# The option that decides whether a splat layer has a weight, or what shape it has. The first match counts.
OPTION_OF_WEIGHT = {"gate_": "window", "opening": "calibrated", "scorer": "slot_shares", "anchors": "num_anchors"}


def check_loaded_layers(model: Any, lacking: Collection[str], unused: Collection[str]) -> None:
    """`lacking` names the weights that are missing or have another shape, and `unused` those that found no place."""
    if getattr(model.config, "backbone_config", None) is None:
        _check_native(lacking)
    elif model.config.calibrated or not model.config.untrained:  # else its layers are shut, and it says so
        _check_converted(model, lacking, unused)


def _check_native(lacking: Collection[str]) -> None:
    if name := min(filter(NATIVE_RANDOM.search, lacking), default=None):
        raise ValueError(
            f"This checkpoint has no weight that fits {name}, so that layer would be random. Load it with the "
            "`layer_types` and the sizes that it was saved with."
        )


def _check_converted(model: Any, lacking: Collection[str], unused: Collection[str]) -> None:
    for path, layer in model.named_modules():
        if not path.endswith(".splat"):
            continue
        absent = _weights_of(path, lacking)
        if absent >= {name for name, _ in layer.named_parameters()}:
            raise _refusal("softmax_layers", f"it has no weights for {path}")
        unfit = absent | _weights_of(path, unused)
        for start, option in OPTION_OF_WEIGHT.items():
            if any(name.startswith(start) for name in unfit):
                raise _refusal(option, f"the weights of {path} were fitted to another value")
        if absent:
            raise ValueError(f"This checkpoint has no weight that fits {path}.{min(absent)}. Convert it again.")
    config = model.config
    if config.calibrated and config.slots and config.slot_shares is None and config._saved_slots == 0:
        raise _refusal("slots", "it was calibrated with none, and has no scorer to fill them")


def _weights_of(path: str, keys: Collection[str]) -> set[str]:
    """The names within the layer at `path`. A file that was saved with another head has another prefix."""
    found = set()
    for key in keys:
        holder, splat, name = key.partition(".splat.")
        own = f".{holder}.splat"
        if splat and (own.endswith(f".{path}") or f".{path}".endswith(own)):
            found.add(name)
    return found


def _refusal(option: str, reason: str) -> ValueError:
    return ValueError(
        f"This checkpoint cannot be loaded with this `{option}`: {reason}. Load it as it was saved, or calibrate it "
        f"for other options with `splat-hf convert`."
    )
