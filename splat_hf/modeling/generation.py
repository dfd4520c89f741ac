"""What stock `generate()` needs to know about splat layers."""

from typing import Any

from transformers.cache_utils import Cache

from .cache import state_layer


class SplatGenerationMixin:
    """Puts the splat layers into the cache before the first forward pass, so that assisted decoding can record."""

    config: Any

    def _prepare_cache_for_generation(
        self, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        super()._prepare_cache_for_generation(generation_config, model_kwargs, *args, **kwargs)  # type: ignore[misc]
        for cache in model_kwargs.values():  # its name differs between Transformers versions
            if isinstance(cache, Cache):
                for index in self.config.splat_layers:
                    layer = state_layer(cache, index)
                    layer.record_past = bool(generation_config.is_assistant)
