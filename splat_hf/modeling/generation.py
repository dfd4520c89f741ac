"""What stock `generate()` needs to know about splat layers."""

import copy
from itertools import product
from typing import Any

import torch
from transformers import CompileConfig

from .cache import carried_cache, state_layer
from .compiled import CompiledStep

CPU_PIECE, DEVICE_PIECE = 1536, 16384  # tokens of a prompt


class SplatGenerationMixin:
    """Puts the splat layers into the cache before the first forward pass, so that assisted decoding can record."""

    def _prepare_cache_for_generation(
        self: Any, generation_config: Any, model_kwargs: dict[str, Any], generation_mode: Any, *args: Any, **kwargs: Any
    ) -> None:
        settings, drafting = generation_config, bool(generation_config.is_assistant)  # this call's own copy
        if "_compiled_config" in vars(self) and not drafting and generation_mode != "assisted_generation":
            settings.compile_config = settings.compile_config or self._compiled_config
            if not (settings.cache_implementation or carried_cache(model_kwargs)):
                settings.cache_implementation = "static"
        super()._prepare_cache_for_generation(settings, model_kwargs, generation_mode, *args, **kwargs)  # type: ignore[misc]
        for cache, index in product(carried_cache(model_kwargs).values(), self.config.cached_layers):
            state_layer(cache, index).record_past = drafting

    def compile_decoding(self: Any, **options: Any) -> None:
        """Compile the decode step on its first use. `options` are the fields of Transformers' `CompileConfig`."""
        config = CompileConfig(**options)
        host = self.config.backbone_config  # only: converted
        alone = host is not None and not host.is_encoder_decoder and host.get_text_config() is host  # only: converted
        if alone and self.config.window and len(self.config.splat_layers) == host.num_hidden_layers:  # only: converted
            compiled = torch.compile(self._call_impl, **config.to_dict())
            self._compiled_call_impl = CompiledStep(self, compiled, self._call_impl, any_length=True)
            return
        config._compile_all_devices = True  # a layer that keeps keys needs Transformers' static cache
        self._compiled_config = config  # not in the generation config, which is saved

    def get_compiled_call(self: Any, compile_config: Any) -> Any:
        """The call that allocates a static cache's states runs eagerly, or they would belong to a CUDA graph."""
        compiled = super().get_compiled_call(compile_config)  # type: ignore[misc]

        def call(**inputs: Any) -> Any:
            layers = (state_layer(x, i) for x in carried_cache(inputs).values() for i in self.config.cached_layers)
            return (compiled if all(layer.state for layer in layers) else self)(**inputs)

        return call

    def _prefill(  # only: converted
        self: Any, input_ids: Any, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Read a long prompt in pieces, where that gives the same result: the host's activations grow with a piece."""
        size, host = CPU_PIECE if input_ids.is_cpu else DEVICE_PIECE, self.config.backbone_config
        caches = list(carried_cache(model_kwargs).values())
        if (
            input_ids.shape[1] > size
            and not (host is None or self.config.softmax_layers or generation_config.prefill_chunk_size)
            and not (generation_config.output_hidden_states or generation_config.output_attentions)
            and not any(name in model_kwargs for name in ("inputs_embeds", "token_type_ids"))
            and not any(x in name for name in model_kwargs for x in ("pixel", "features", "encoder"))  # only: irregular
            and "prepare_inputs_for_generation" not in vars(self)  # peft's adds its prompt to the first call only
            and "longrope" not in str(getattr(host, "rope_parameters", None))  # its angles follow the whole length
            and any(not cache.is_compileable and not cache.get_seq_length() for cache in caches)
        ):
            generation_config = copy.copy(generation_config)
            generation_config.prefill_chunk_size = size
        return super()._prefill(input_ids, generation_config, model_kwargs, *args, **kwargs)  # type: ignore[misc]

    def _assisted_decoding(self: Any, *args: Any, inputs_tensor: Any = None, **kwargs: Any) -> Any:
        """Left recording, the cache would copy its state at each later step. `generate` reads this signature."""
        try:
            return super()._assisted_decoding(*args, inputs_tensor=inputs_tensor, **kwargs)  # type: ignore[misc]
        finally:
            for cache, index in product(carried_cache(kwargs).values(), self.config.cached_layers):
                state_layer(cache, index).stop_recording()
