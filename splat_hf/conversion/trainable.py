"""Which weights a conversion changes by default."""

from transformers import PreTrainedModel

from ..configuration.stacks import is_decoder
from ..modeling.hosts.families import input_kind
from .recipe import Recipe
from .survey import survey


def what_to_train(host: PreTrainedModel, recipe: Recipe) -> str | None:
    """What distillation changes. None skips it."""
    offloaded = any(parameter.is_meta for parameter in host.parameters())
    if offloaded and recipe.train not in (None, "splat"):
        raise ValueError(f"train={recipe.train!r} cannot change weights that device_map offloads. Use train='splat'.")
    survey(host.config)
    # Whisper's answers gain more from a longer transfer than from distilling its encoder. T5 was not compared so.
    needless = (is_decoder(host.config) or host.config.is_encoder_decoder) and not recipe.max_length
    # A task's head was fitted to the weights as they are, and then keeps its answers on inputs that fit the window.
    tuned = type(host).__name__.endswith(("Classification", "QuestionAnswering", "MultipleChoice"))
    kept = offloaded or tuned or recipe.max_length  # a longer table must leave short inputs as they were
    # At the rate that suits a text encoder, an image encoder ends further from its teacher than a plain window does.
    return recipe.train or (None if needless else "full" if input_kind(host.config) == "text" and not kept else "splat")
