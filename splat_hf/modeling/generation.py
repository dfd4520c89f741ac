"""What stock `generate()` needs to know about splat layers."""

from typing import Any

from transformers.cache_utils import Cache

from .cache import carried_cache, state_layer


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

    def _assisted_decoding(self, *args: Any, **kwargs: Any) -> Any:
        """Left recording, the cache would keep a copy of its state for each later step."""
        try:
            return super()._assisted_decoding(*args, **kwargs)  # type: ignore[misc]
        finally:
            for cache in carried_cache(kwargs).values():
                for index in self.config.splat_layers:
                    state_layer(cache, index).stop_recording()
