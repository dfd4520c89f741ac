"""Turns a host model (a Llama, a BERT, a ViT) into a converted one, by hanging splat layers on its attention."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from ...configuration.attached import AttachedOptions, host_reach
from ...configuration.config import SplatConfig
from ...configuration.stacks import stacks_of
from ..attached.budget import Budget
from ..attached.decoder import CausalAttachedAttention
from ..attached.encoder import EncoderAttachedAttention
from ..attached.layer import AttachedAttention
from ..attached.pure import PureSplatAttention
from ..compiled import CompiledStep
from .attention import IMPLEMENTATION, divert, read_marks
from .families import stack_limit
from .feed_forward import feed_in_pieces
from .irregular import hand_on_positions, keep_stock_attention, share_bias_table
from .scaling import BudgetScaling
from .sites import attention_modules, find_sites
from .turn_hooks import after_turn, before_turn, carry_rope_deltas, hand_on_ids, tokens_of


class AttachedModelMixin:
    """Sits before the host's class among the bases of a converted model."""

    config: Any
    host_class: Any

    def __init__(self: Any, config: SplatConfig, *args: Any, **kwargs: Any) -> None:
        config.backbone_config._attn_implementation_internal = IMPLEMENTATION
        for name in config.backbone_config.sub_configs:  # only: irregular
            if (part := getattr(config.backbone_config, name)) is not None:
                part.dtype = config.dtype  # the host builds each tower in its own config's
        if config._experts_implementation_internal is not None:
            config.backbone_config._experts_implementation = config._experts_implementation_internal
        super().__init__(config.backbone_config, *args, **kwargs)  # type: ignore[call-arg]
        if "ForConditionalGeneration" in self.host_class.__name__:  # only: irregular
            self.loss_type = "ForConditionalGeneration"  # it goes by the class's name, and Trainer counts labels by it
        self.attach(config)

    def attach(self: Any, config: SplatConfig) -> None:
        """Give the host, already built from `config.backbone_config`, its splat layers."""
        self.config, self.name_or_path = config, config.name_or_path
        sites = list(find_sites(self, stacks_of(config.backbone_config)))
        self.budget_scaling = BudgetScaling(config)
        for site in sites:
            module = self.get_submodule(site.name)
            module.splat_site = site
            site.scaling = self.budget_scaling if site.stack.causal and not site.cross else None
            module.register_forward_pre_hook(divert, with_kwargs=True)
            if hasattr(module, "relative_attention_bias") and not site.cross:  # only: irregular
                module.register_forward_pre_hook(share_bias_table, with_kwargs=True)
        for site in {site.owner: site for site in sites}.values():
            feed_in_pieces(owner := self.get_submodule(site.owner))
            owner.register_forward_pre_hook(clean_padding, with_kwargs=True)
            if limit := stack_limit(owner.config, site.stack):  # only: tabled or encoder or irregular
                owner.splat_limit = limit
                owner.register_forward_pre_hook(check_length, with_kwargs=True)
            if site.stack.causal:
                owner.register_forward_pre_hook(self.budget_scaling.before_decoder, with_kwargs=True)
                owner.register_forward_pre_hook(before_turn, with_kwargs=True)
                owner.register_forward_hook(after_turn, with_kwargs=True)
                if hasattr(config.backbone_config, "text_config") and not config.is_encoder_decoder:
                    self.base_model.register_forward_pre_hook(hand_on_ids, with_kwargs=True)
            if site.stack.path and site.stack.causal:  # only: irregular
                owner.register_forward_pre_hook(hand_on_positions, with_kwargs=True)
        for holder in (module for module in self.modules() if "rope_deltas" in vars(module)):
            carry_rope_deltas(holder)
        self.take_over_attention()  # only: irregular
        self.build_layers()
        cached = (site for site in sites if site.stack.causal and site.layer in config.splat_layers)
        if first := next(cached, None):
            self.get_submodule(first.block).register_forward_pre_hook(read_marks, with_kwargs=True)
        for inner in self.modules():
            if inner is not self and isinstance(inner, PreTrainedModel) and attention_modules(inner):
                inner.save_pretrained = refuse_to_save_trunk
        self.set_attn_implementation(config._attn_implementation_internal)

    def take_over_attention(self: Any) -> None:  # only: irregular
        """A stack may have a config of its own, and a tower that is not converted keeps the kernel in its."""
        for config in (self.config.backbone_config, *(module.config for module in attention_modules(self))):
            config._attn_implementation_internal = IMPLEMENTATION
        for tower in (x for x in self.modules() if isinstance(x, PreTrainedModel) and not attention_modules(x)):
            if tower.config._attn_implementation == IMPLEMENTATION:
                keep_stock_attention(tower)

    def build_layers(self: Any) -> None:
        """Give each site the new, untrained layer that the config asks for."""
        self.built_with = options = self.config.attached_options()
        slots = options.head_slots(self.config.backbone_config)
        for module in attention_modules(self):
            index = None if module.splat_site.cross else module.splat_site.layer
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

    def train(self: Any, mode: bool = True) -> Any:
        if mode and "budget_scaling" in vars(self):
            self.budget_scaling.note_trainer()
        return super().train(mode)  # type: ignore[misc]

    def get_compiled_call(self: Any, compile_config: Any) -> Any:
        """What `generate` runs for each step on a static cache."""
        compiled = super().get_compiled_call(compile_config)  # type: ignore[misc]
        return CompiledStep(self, compiled, self.__call__) if self.config.window else compiled

    def saved_state(self: Any, index: int, tensors: dict[str, Tensor], header: dict[str, Any]) -> Any:
        """Layer `index`'s state, from its tensors in a file of `save_cache` with this header."""
        module = next(x for x in attention_modules(self) if x.splat_site.layer == index and x.splat is not None)
        return module.splat.state_from(tensors, header, module)

    def check_layers(self: Any) -> None:
        """Refuse a config that was edited after the layers were built: saved, it would describe another model."""
        built, now = vars(self.built_with), vars(self.config.attached_options())
        if changed := [name for name in built if built[name] != now[name] and name != "untrained"]:
            raise ValueError(
                f"The config's `{changed[0]}` was changed after the model was built, which has no effect on it. "
                "Set it back, save, and pass the new value to from_pretrained."
            )
        layers = [module for module in self.modules() if isinstance(module, AttachedAttention)]
        zeros = [layer.value_map if layer.opening is None else layer.opening for layer in layers]
        if any(getattr(x, "to_local", x.detach)().any() for x in zeros if not x.is_meta):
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
        cache = getattr(cache, "self_attention_cache", cache)  # only: irregular
        length = max(layer.get_max_length() for layer in cache.layers)
        return nn.functional.pad(attention_mask, (0, max(length - attention_mask.shape[1], 0)))


def refuse_to_save_trunk(*args: Any, **kwargs: Any) -> None:
    raise ValueError(
        "Saved alone, this trunk would load without its splat layers. Save the whole model, and load that with "
        "AutoModel to get the trunk."
    )


def head_width(module: Any) -> int:
    names = ("head_dim", "head_size", "attention_head_size", "key_value_proj_dim")
    return next((getattr(module, name) for name in names if hasattr(module, name)), 0)


def budget_of(module: Any, options: AttachedOptions, slots: list[int]) -> Budget:
    length = None if module.splat_site.embedding is None else options.shift_length(module.config)
    block, exact = options.block(), options.exact()
    return Budget(options.window, options.sinks, tuple(slots), block, exact, length)


def new_layer(module: Any, options: AttachedOptions, slots: list[int]) -> AttachedAttention:
    """A splat layer that fits a host's attention module, on its device and in its dtype."""
    stack = module.splat_site.stack
    sizes = stack.heads, stack.key_heads, head_width(module), options
    layer: AttachedAttention  # only: package
    if stack.causal:  # only: decoder
        reach = host_reach(module.config)
        if options.window:
            layer = CausalAttachedAttention(*sizes, budget_of(module, options, slots), reach)
        else:
            layer = PureSplatAttention(*sizes, reach)
    if not stack.causal:  # only: encoder
        layer = EncoderAttachedAttention(*sizes, getattr(module.config, "splat_chunks", ()))
    weight = next(module.parameters())
    # An offloaded host keeps its weights on the meta device between calls.
    hook = getattr(module, "_hf_hook", None)
    device = getattr(hook, "execution_device", None)
    return layer.to(weight.device if device is None else device, weight.dtype if weight.is_floating_point() else None)


def checking_length(forward: Callable[..., Any]) -> Callable[..., Any]:
    """sentence-transformers calls a trunk's `forward` itself, which runs no hook."""

    @functools.wraps(forward)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "splat_limit" in vars(self):
            check_length(self, args, kwargs)
        return forward(self, *args, **kwargs)

    return checked


def check_length(trunk: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A forward pre-hook that names the position limit."""
    tokens = tokens_of(args, kwargs)
    if tokens is None or torch.compiler.is_compiling():
        return
    host, limit, positions = trunk.config.get_text_config(), trunk.splat_limit, kwargs.get("position_ids")
    cached = [value.get_seq_length() for value in kwargs.values() if isinstance(value, Cache)]
    length = tokens.shape[1] + sum(n for n in cached if isinstance(n, int))
    if length > limit and (positions is None or positions.max() >= getattr(host, "max_position_embeddings", limit)):
        raise ValueError(
            f"The input has {length} tokens, but this {host.model_type} model has positions for {limit}. "
            "Truncate or split the input, or convert the original with a greater --max-length."
        )


def clean_padding(trunk: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook that keeps a NaN in padding out of the softmax layers."""
    embeds, mask = kwargs.get("inputs_embeds"), kwargs.get("attention_mask")
    if embeds is not None and isinstance(mask, Tensor) and mask.ndim == 2:
        live = mask[:, -embeds.shape[1] :, None].to(embeds.device) != 0
        kwargs["inputs_embeds"] = torch.where(live | embeds.isfinite(), embeds, 0)
    return args, kwargs
