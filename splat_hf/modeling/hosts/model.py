"""Turns a host model (a Llama, a BERT, a ViT) into a converted one, by hanging splat layers on its attention."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig, PreTrainedModel

from ...configuration.attached import host_reach
from ...configuration.config import SplatConfig
from ..attached.decoder import CausalAttachedAttention
from ..attached.encoder import EncoderAttachedAttention
from ..attached.layer import AttachedAttention
from .attention import IMPLEMENTATION, attention_modules, divert_cache
from .feed_forward import feed_in_pieces


class AttachedModelMixin:
    """Sits before the host's class among the bases of a converted model."""

    config: Any
    host_class: Any

    def __init__(self: Any, config: SplatConfig, *args: Any, **kwargs: Any) -> None:
        config.backbone_config._attn_implementation_internal = IMPLEMENTATION
        if config._experts_implementation_internal is not None:
            config.backbone_config._experts_implementation = config._experts_implementation_internal
        super().__init__(config.backbone_config, *args, **kwargs)  # type: ignore[call-arg]
        self.attach(config)

    def attach(self: Any, config: SplatConfig) -> None:
        """Give the host, already built from `config.backbone_config`, its splat layers."""
        self.config, self.name_or_path = config, config.name_or_path
        config.backbone_config._attn_implementation_internal = IMPLEMENTATION
        for index, module in enumerate(attention_modules(self)):
            module.splat = new_layer(module, config) if index in config.splat_layers else None
            module.splat_index = index
            module.register_forward_pre_hook(divert_cache, with_kwargs=True)
        feed_in_pieces(self)
        models = [module for module in self.modules() if isinstance(module, PreTrainedModel)]
        for inner in models[1:]:
            inner.save_pretrained = refuse_to_save_trunk
        models[-1].register_forward_pre_hook(check_inputs, with_kwargs=True)
        self.set_attn_implementation(config._attn_implementation_internal)

    def set_attn_implementation(self: Any, attn_implementation: str | dict[str, str] | None, **kwargs: Any) -> None:
        """Choose the kernel of the softmax layers. The splat layers stay on."""
        kernel = attn_implementation.get("") if isinstance(attn_implementation, dict) else attn_implementation
        if kernel is None or kernel.startswith("splat_"):
            kernel = "sdpa"
        if kernel not in ("sdpa", "eager"):
            raise ValueError(
                f"attn_implementation={kernel!r} is not available in a converted model. Its softmax layers run "
                "'sdpa', which uses flash kernels where it can, or 'eager'."
            )
        self.config._attn_implementation = kernel
        for module in attention_modules(self):
            module.softmax_kernel = kernel

    def check_layers(self: Any) -> None:
        """Refuse a config that was edited after the layers were built: saved, it would describe another model."""
        config = self.config
        layers = {module.splat_index: module.splat for module in attention_modules(self) if module.splat is not None}
        built = {(layer.window, layer.sinks, layer.num_anchors) for layer in layers.values()}
        if list(layers) != config.splat_layers or built - {(config.window, config.sinks, config.num_anchors)}:
            raise ValueError(
                "The config's window, sinks, num_anchors or softmax_layers were changed after the model was built, "
                "which has no effect on it. Set them back, save, and pass the new values to from_pretrained."
            )

    def initialize_weights(self: Any) -> None:
        # The host's initialiser skips modules that it does not know. Parameters that were loaded are left alone.
        for module in self.modules():
            if isinstance(module, AttachedAttention) and not getattr(module, "_is_hf_initialized", False):
                module.reset_parameters()
        super().initialize_weights()  # type: ignore[misc]

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        # Transformers answers this by reading the source file of the class.
        return cls.host_class._can_set_experts_implementation()

    @staticmethod
    def create_masks_for_generate(attention_mask: Tensor | None, **kwargs: Any) -> Tensor | None:
        """With a static cache, keep the mask 2-D, and as long as the cache, so that its shape never changes."""
        if attention_mask is None:
            return None
        cache = next(value for value in kwargs.values() if hasattr(value, "is_compileable"))
        length = max(layer.get_max_length() for layer in cache.layers)
        return nn.functional.pad(attention_mask, (0, max(length - attention_mask.shape[1], 0)))


def refuse_to_save_trunk(*args: Any, **kwargs: Any) -> None:
    raise ValueError(
        "Saved alone, this trunk would load without its splat layers. Save the whole model, and load that with "
        "AutoModel to get the trunk."
    )


def new_layer(module: Any, config: SplatConfig) -> AttachedAttention:
    """A splat layer that fits a host's attention module, on its device and in its dtype."""
    host = config.backbone_config
    width = next(getattr(module, n) for n in ("head_dim", "head_size", "attention_head_size") if hasattr(module, n))
    heads = host.num_attention_heads
    kind = CausalAttachedAttention if module.is_causal else EncoderAttachedAttention
    layer = kind(heads, getattr(host, "num_key_value_heads", None) or heads, width, config.attached_options())
    layer.reach = host_reach(host)
    weight = next(module.parameters())
    # An offloaded host keeps its weights on the meta device between calls.
    hook = getattr(module, "_hf_hook", None)
    device = getattr(hook, "execution_device", None)
    return layer.to(weight.device if device is None else device, weight.dtype if weight.is_floating_point() else None)


def position_limit(host: PreTrainedConfig) -> int | None:
    """How many tokens a host with learned positions can take. Rotary hosts and native models have no hard limit."""
    if (
        host.model_type == "splat"
        or getattr(host, "rope_parameters", None)
        or not hasattr(host, "max_position_embeddings")
    ):
        return None
    reserved = host.pad_token_id + 1 if "roberta" in host.model_type else 0
    return host.max_position_embeddings - reserved


def check_inputs(trunk: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook that names the position limit, and keeps a NaN in padding out of the softmax layers."""
    embeds, mask = kwargs.get("inputs_embeds"), kwargs.get("attention_mask")
    tokens = embeds if embeds is not None else args[0] if args else kwargs.get("input_ids")
    host = trunk.config.get_text_config()
    limit = position_limit(host)
    if limit is not None and tokens is not None and not torch.compiler.is_compiling():
        cached = [value.get_seq_length() for value in kwargs.values() if isinstance(value, Cache)]
        length, positions = tokens.shape[1] + sum(n for n in cached if isinstance(n, int)), kwargs.get("position_ids")
        if length > limit and (positions is None or positions.max() >= host.max_position_embeddings):
            raise ValueError(
                f"The input has {length} tokens, but this {host.model_type} model has positions for "
                f"{limit}. Conversion does not lift the host's position limit: truncate or split the input."
            )
    if embeds is not None and isinstance(mask, Tensor) and mask.ndim == 2:
        live = mask[:, -embeds.shape[1] :, None].to(embeds.device) != 0
        kwargs["inputs_embeds"] = torch.where(live | embeds.isfinite(), embeds, 0)
    return args, kwargs
