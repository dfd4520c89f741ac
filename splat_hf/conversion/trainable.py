"""Which weights a conversion changes by default."""

from transformers import PreTrainedModel

from ..configuration.stacks import is_decoder
from .recipe import Recipe
from .survey import survey


def what_to_train(host: PreTrainedModel, recipe: Recipe) -> str | None:
    """What distillation changes. None skips it."""
    offloaded = any(parameter.is_meta for parameter in host.parameters())
    if offloaded and recipe.train not in (None, "splat"):
        raise ValueError(f"train={recipe.train!r} cannot change weights that device_map offloads. Use train='splat'.")
    survey(host.config)
    # The answers of Whisper and of T5 gain more from a longer transfer than from distilling the encoder.
    needless = (is_decoder(host.config) or host.config.is_encoder_decoder) and not recipe.max_length
    # The host's weights stay, so that an input within the exact tokens keeps its teacher's embedding or score.
    return recipe.train or (None if needless else "splat")
