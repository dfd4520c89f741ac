"""What stock `generate()` needs to know about splat layers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import CompileConfig, StoppingCriteriaList

from .cache import (
    DRAFT_TOKENS,
    SplatCacheLayer,
    cache_among,
    carried_cache,
    empty_cache,
    first_splat_layer,
    state_layer,
)
from .compiled import CompiledStep
from .matmul import wide_matmuls
from .turns import (
    check_padding,
    check_turn,
    current_marks,
    disagreeing_row,
    keep_rope_deltas,
    note_turn,
    restore_rope_deltas,
)


class Progress(StoppingCriteriaList):
    """The stopping criteria of a running generation, which also tell the cache how far that has come."""

    has_begun = False  # whether its first call is over. The others follow from that one, and need no check
    hides_pads = False  # whether the cache is kept from reading the pads that follow a finished row
    finished: Tensor | None = None  # bool [B], if it is

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        stops = super().__call__(*args, **kwargs)
        if self.hides_pads:
            self.finished = stops if self.finished is None else self.finished | stops
        return stops


class SplatGenerationMixin:
    def _splat_layers(self: Any, arguments: dict[str, Any]) -> list[SplatCacheLayer]:
        """Those of the cache among these arguments, which are put in place if they are not yet."""
        cache = cache_among(*arguments.values())
        return [] if cache is None else [state_layer(cache, index) for index in self.config.cached_layers]

    def _prepare_cache_for_generation(
        self: Any, generation_config: Any, model_kwargs: dict[str, Any], generation_mode: Any, *args: Any, **kwargs: Any
    ) -> None:
        settings = generation_config  # this call's own copy
        if settings.cache_implementation == "quantized":
            raise ValueError(
                'cache_implementation="quantized" would leave the splat layers as they are. For a smaller cache, '
                "load the model with fewer `slots` or in half precision."
            )
        if "_compiled_config" in vars(self) and not settings.is_assistant and generation_mode != "assisted_generation":
            settings.compile_config = settings.compile_config or self._compiled_config
            if not (settings.cache_implementation or carried_cache(model_kwargs)):
                settings.cache_implementation = "static"
        super()._prepare_cache_for_generation(settings, model_kwargs, generation_mode, *args, **kwargs)  # type: ignore[misc]
        layers = self._splat_layers(model_kwargs)
        for layer in layers if settings.is_assistant else ():
            layer.record_drafts(DRAFT_TOKENS)

    def _prepare_position_ids_for_generation(self: Any, inputs_tensor: Tensor, model_kwargs: dict[str, Any]) -> Any:
        if not hasattr(self.base_model, "rope_deltas"):
            return super()._prepare_position_ids_for_generation(inputs_tensor, model_kwargs)  # type: ignore[misc]
        restore_rope_deltas(self.base_model, cache_among(*model_kwargs.values()))
        positions = super()._prepare_position_ids_for_generation(inputs_tensor, model_kwargs)  # type: ignore[misc]
        keep_rope_deltas(self.base_model, cache_among(*model_kwargs.values()))
        return positions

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
            if not all(layer.state for layer in self._splat_layers(inputs)):
                return self(**inputs)
            if self.config.is_encoder_decoder or inputs.get("input_ids") is None:
                return compiled(**inputs)
            tokens, mask, positions = inputs["input_ids"], inputs.get("attention_mask"), inputs.get("position_ids")
            check_turn(self.base_model, cache_among(*inputs.values()), mask, tokens)
            output = compiled(**inputs)
            note_turn(self.base_model, cache_among(*inputs.values()), tokens, mask, positions)
            return output

        return call

    def _prefill(self: Any, input_ids: Tensor, generation_config: Any, model_kwargs: Any, *args: Any, **kw: Any) -> Any:
        """A mask that has changed for cached tokens is met by reading the whole sequence again, if that is given."""
        cache, mask = cache_among(*model_kwargs.values()), model_kwargs.get("attention_mask")
        marks = None if self.config.is_encoder_decoder else current_marks(cache)
        length = input_ids.shape[1]
        is_whole = marks is not None and length > marks.seen and (mask is None or mask.shape[1] == length)
        if marks is not None and is_whole and disagreeing_row(marks, mask) is not None:
            check_turn(self.base_model, cache, None, input_ids[:, marks.seen :])  # before the cache is given up
            if not marks.is_text:
                check_padding(marks, mask)
            empty_cache(cache)
        return super()._prefill(input_ids, generation_config, model_kwargs, *args, **kw)  # type: ignore[misc]

    def _sample(
        self: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **given: Any,
    ) -> Any:
        progress = Progress(stopping_criteria)
        cache = cache_among(*given.values())
        layer = first_splat_layer(cache)
        outlives_call = generation_config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)
        pads_rows = len(input_ids) > 1 and any(hasattr(criterion, "eos_token_id") for criterion in progress)
        progress.hides_pads = bool(layer and outlives_call and pads_rows and not self.config.is_encoder_decoder)
        if layer is not None:
            layer.generation = progress
        try:
            with wide_matmuls(self):
                return super()._sample(input_ids, logits_processor, progress, generation_config, **given)  # type: ignore[misc]
        finally:
            if layer is not None:
                layer.generation = None

    def _update_model_kwargs_for_generation(self: Any, outputs: Any, model_kwargs: Any, *args: Any, **kw: Any) -> Any:
        """The pads that follow a finished row are masked, so that a later turn goes on from its last real token."""
        given = super()._update_model_kwargs_for_generation(outputs, model_kwargs, *args, **kw)  # type: ignore[misc]
        layer = first_splat_layer(cache_among(*given.values()))
        if layer is None or layer.generation is None:
            return given
        layer.generation.has_begun = True
        if (finished := layer.generation.finished) is not None:
            if given.get("attention_mask") is None:
                given["attention_mask"] = finished.new_ones(len(finished), int(layer.seen) + 1)
            given["attention_mask"][:, -1] = ~finished
        return given

    def _assisted_decoding(self: Any, *args: Any, inputs_tensor: Any = None, **kwargs: Any) -> Any:
        """Left recording, the cache would copy its state at each later step. `generate` reads this signature."""
        layers = self._splat_layers(kwargs)
        for layer in layers:
            layer.record_drafts()
        try:
            return super()._assisted_decoding(*args, inputs_tensor=inputs_tensor, **kwargs)  # type: ignore[misc]
        finally:
            for layer in layers:
                layer.stop_recording()


def keeping_the_cache(prepare_inputs: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    """Phi-3 drops its cache at its original length, to read all again. A new one would not record for drafts."""

    @functools.wraps(prepare_inputs)
    def prepare(model: Any, *args: Any, **given: Any) -> dict[str, Any]:
        inputs = prepare_inputs(model, *args, **given)
        caches = carried_cache(given)
        if caches and not carried_cache(inputs):
            empty_cache(*caches.values())
            return inputs | caches
        return inputs

    return prepare
