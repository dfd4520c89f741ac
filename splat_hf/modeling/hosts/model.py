"""Turns a host model (a Llama, a BERT, a ViT) into a converted one, by hanging splat layers on its attention."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from ...configuration.attached import AttachedOptions, host_length, host_reach, key_heads
from ...configuration.config import SplatConfig
from ..attached.decoder import CausalAttachedAttention
from ..attached.encoder import EncoderAttachedAttention
from ..attached.layer import AttachedAttention
from .attention import IMPLEMENTATION, divert
from .families import position_limit
from .feed_forward import feed_in_pieces
from .sites import attention_modules, find_sites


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
        for site in list(find_sites(self)):
            module = self.get_submodule(site.name)
            module.splat_site = site
            module.register_forward_pre_hook(divert, with_kwargs=True)
        self.build_layers()
        feed_in_pieces(self)
        models = [module for module in self.modules() if isinstance(module, PreTrainedModel)]
        for inner in models[1:]:
            inner.save_pretrained = refuse_to_save_trunk
        models[-1].register_forward_pre_hook(check_inputs, with_kwargs=True)
        self.set_attn_implementation(config._attn_implementation_internal)

    def build_layers(self: Any) -> None:
        """Give each site the new, untrained layer that the config asks for."""
        self.built_with = options = self.config.attached_options()
        slots = options.head_slots(self.config.backbone_config)
        for module in attention_modules(self):
            index = module.splat_site.layer
            module.splat = new_layer(module, options, slots[index]) if index in slots else None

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
            module.splat_site.kernel = kernel

    def check_layers(self: Any) -> None:
        """Refuse a config that was edited after the layers were built: saved, it would describe another model."""
        built, now = vars(self.built_with), vars(self.config.attached_options())
        if changed := [name for name in built if built[name] != now[name] and name != "untrained"]:
            raise ValueError(
                f"The config's `{changed[0]}` was changed after the model was built, which has no effect on it. "
                "Set it back, save, and pass the new value to from_pretrained."
            )
        zeros = [
            x for name, x in self.named_parameters() if name.endswith((".opening", ".value_map")) and not x.is_meta
        ]
        if any(getattr(x, "to_local", x.detach)().any() for x in zeros):
            self.config.untrained = False

    def initialize_weights(self: Any) -> None:
        # The host's initialiser skips modules that it does not know. Parameters that were loaded are left alone.
        for module in self.modules():
            if isinstance(module, AttachedAttention):
                tensors = (*module.parameters(), *module.buffers())
                if not any(all(getattr(x, "_is_hf_initialized", False) for x in xs) for xs in ([module], tensors)):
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


def new_layer(module: Any, options: AttachedOptions, slots: list[int]) -> AttachedAttention:
    """A splat layer that fits a host's attention module, on its device and in its dtype."""
    host = module.config
    width = next(getattr(module, n) for n in ("head_dim", "head_size", "attention_head_size") if hasattr(module, n))
    sizes = host.num_attention_heads, key_heads(host), width, options
    layer: AttachedAttention
    if module.is_causal:  # only: decoder
        reach, cap = host_reach(host), max(options.max_distance or host_length(host) // 2, options.window)
        capped = module.splat_site.embedding is not None and reach is None
        layer = CausalAttachedAttention(*sizes, slots=slots, cap=cap if capped else None, reach=reach)
    if not module.is_causal:  # only: encoder
        layer = EncoderAttachedAttention(*sizes)
    weight = next(module.parameters())
    # An offloaded host keeps its weights on the meta device between calls.
    hook = getattr(module, "_hf_hook", None)
    device = getattr(hook, "execution_device", None)
    return layer.to(weight.device if device is None else device, weight.dtype if weight.is_floating_point() else None)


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
