"""The native trunk: a pre-norm encoder or decoder that mixes splat, softmax and DeltaFormer layers.

Shapes: B batch, T tokens, W hidden size.
"""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers import PreTrainedModel, initialization
from transformers.cache_utils import Cache, DynamicCache
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils.output_capturing import capture_outputs

from ...configuration.config import SplatConfig
from ...configuration.native import NativeOptions
from ...ops.address import scaled_anchors
from ...ops.codes import signed_code, unit_vectors
from ...ops.position import check_columns, check_mask, document_starts, live_tokens, neighbour_indices, zero_padding
from ...ops.precision import span_length, state_dtype
from ..cache import state_layer
from ..turns import check_turn, note_turn, remembered_mask
from .bidirectional import SplatAttention
from .causal import CausalSplatAttention
from .codebook import CodebookLayer, join_tokens, split_tokens
from .deltaformer import DeltaFormerAttention
from .softmax import SoftmaxAttention

# Transformers renamed this argument and output field. Both names are accepted, and outputs use the installed one.
_OUTPUT_FIELDS = {field.name for field in dataclasses.fields(BaseModelOutputWithPast)}
CACHE_NAME = "cache" if "cache" in _OUTPUT_FIELDS else "past_key_values"


class DenseFeedForward(nn.Module):
    """SwiGLU."""

    def __init__(self, options: NativeOptions) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(options.hidden_size, options.intermediate_size, bias=False)
        self.up_proj = nn.Linear(options.hidden_size, options.intermediate_size, bias=False)
        self.down_proj = nn.Linear(options.intermediate_size, options.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x))


class ZeroProjection(nn.Linear):
    """A linear map that starts at zero."""

    def reset_parameters(self) -> None:
        initialization.zeros_(self.weight)

    reset_splat_parameters = reset_parameters


class AnchoredFeedForward(CodebookLayer):
    """dense(x) + Σ_k w_k(x) · σ(g_k) · expert_k(x), with w the signed code over three anchors (AbstractPhil).

    The experts' output weights start at zero, so it is born equal to its dense branch.
    """

    EXPERTS = 3
    TEMPERATURE = 0.1
    INITIAL_GATE = -3.0

    def __init__(self, options: NativeOptions) -> None:
        super().__init__((1, self.EXPERTS, options.hidden_size), trained=True)
        self.dense = DenseFeedForward(options)
        # The experts lie side by side, so that the sum over them is one matmul.
        self.expert_up_proj = nn.Linear(options.hidden_size, self.EXPERTS * options.expert_size, bias=False)
        self.expert_down_proj = ZeroProjection(self.EXPERTS * options.expert_size, options.hidden_size, bias=False)
        self.gate_bias = nn.Parameter(torch.empty(self.EXPERTS))
        self.reset_splat_parameters()

    def reset_splat_parameters(self) -> None:
        super().reset_splat_parameters()
        initialization.constant_(self.gate_bias, self.INITIAL_GATE)

    def forward(self, x: Tensor) -> Tensor:
        logits = unit_vectors(x.to(state_dtype(x))) @ scaled_anchors(self.anchors, self.TEMPERATURE)[0].mT
        weights = signed_code(logits.unsqueeze(-1), self.TEMPERATURE) * self.gate_bias.sigmoid().unsqueeze(-1)
        hidden = silu(self.expert_up_proj(x)).unflatten(-1, (self.EXPERTS, -1))
        return self.dense(x) + self.expert_down_proj((hidden * weights.to(hidden.dtype)).flatten(-2))


class NeighbourShift(nn.Module):
    """Adds to each token a learned share, per channel, of the live tokens before and after it in its document.

    The bidirectional block writes and reads through one code, so its weights are symmetric and say nothing of
    which token came first. This does.
    """

    INITIAL_SHARE = 0.5

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.shift = nn.Parameter(torch.empty(2 * hidden_size))
        self.reset_splat_parameters()

    def reset_splat_parameters(self) -> None:
        """Even channels start by looking left, and odd ones right."""
        odd = torch.arange(len(self.shift) // 2, device=self.shift.device) % 2
        initialization.copy_(self.shift, self.INITIAL_SHARE * torch.cat([1 - odd, odd]))

    def forward(self, x: Tensor, before: Tensor, after: Tensor) -> Tensor:
        left, right = self.shift.chunk(2)
        return x + left * before + right * after


def _attention(options: NativeOptions, index: int) -> nn.Module:
    kind, width = options.layer_types[index], options.hidden_size
    if kind == "linear_attention" and options.is_causal:  # only: decoder
        return CausalSplatAttention(width, layer_index=index, **options.splat_keywords(index))
    if kind == "linear_attention":  # only: encoder
        return SplatAttention(width, **options.splat_keywords(index))
    shared = {"rope_theta": options.rope_theta, "layer_index": index}
    if index in (options.deltaformer_layers or ()):  # only: decoder
        return DeltaFormerAttention(width, options.num_attention_heads, **shared)
    return SoftmaxAttention(width, options.num_attention_heads, is_causal=options.is_causal, **shared)


class NativeLayer(GradientCheckpointingLayer):
    def __init__(self, options: NativeOptions, index: int) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(options.hidden_size, eps=options.rms_norm_eps)
        self.self_attn = _attention(options, index)
        self.feed_forward_norm = nn.RMSNorm(options.hidden_size, eps=options.rms_norm_eps)
        shifts = options.token_shift and not options.is_causal and options.layer_types[index] == "linear_attention"
        self.neighbours = NeighbourShift(options.hidden_size) if shifts else None
        self.mlp = DenseFeedForward(options) if options.feed_forward == "dense" else AnchoredFeedForward(options)
        self.dropout = nn.Dropout(options.hidden_dropout)

    def forward(self, hidden_states: Tensor, **context: Any) -> Tensor:
        hidden_states = hidden_states + self.dropout(self.self_attn(self.attention_norm(hidden_states), **context))
        neighbours = None
        if self.neighbours is not None:
            live = live_tokens(context["attention_mask"], hidden_states)
            starts = document_starts(context["position_ids"], live, hidden_states)
            neighbours = neighbour_indices(hidden_states, live, starts)

        def feed_forward(x: Tensor, indices: Tensor) -> Tensor:
            normed = self.feed_forward_norm(x)
            if self.neighbours is not None:
                sides = (side.unsqueeze(-1) for side in indices.unbind(-1))
                taken = (hidden_states.gather(1, side.clamp_min(0).expand(x.shape)) * (side >= 0) for side in sides)
                normed = self.neighbours(normed, *map(self.feed_forward_norm, taken))
            return x + self.dropout(self.mlp(normed))

        # Without gradients, nothing as wide as the feed-forward need exist for all the tokens of a long input at once.
        batch, length, width = hidden_states.shape
        whole = torch.is_grad_enabled() or torch.compiler.is_compiling()
        spans = split_tokens(
            length if whole else span_length(hidden_states, batch * width, 1), hidden_states, neighbours
        )
        return join_tokens((feed_forward(*span) for span in spans), length)


class NativePreTrainedModel(PreTrainedModel):
    config_class = SplatConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules: ClassVar[list[str]] = ["NativeLayer"]
    _skip_keys_device_placement: ClassVar[list[str]] = ["cache", "past_key_values"]
    _can_record_outputs: ClassVar[dict[str, type]] = {"hidden_states": NativeLayer}
    _supports_sdpa = True
    _can_compile_fullgraph = True

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if hasattr(module, "reset_splat_parameters"):
            module.reset_splat_parameters()  # type: ignore[operator]
        else:
            super()._init_weights(module)


class NativeModel(NativePreTrainedModel):
    """Embeddings, `config.num_hidden_layers` layers and a final norm. It has no position table or length limit."""

    def __init__(self, config: SplatConfig) -> None:
        super().__init__(config)
        options = NativeOptions.of(config)
        # `layer_types` may have been assigned after the config was built.
        config.layer_types, config.deltaformer_layers = options.layer_types, options.deltaformer_layers
        self.embed_tokens = nn.Embedding(options.vocab_size, options.hidden_size)
        self.layers = nn.ModuleList(NativeLayer(options, index) for index in range(options.num_hidden_layers))
        self.norm = nn.RMSNorm(options.hidden_size, eps=options.rms_norm_eps)
        self.gradient_checkpointing = False
        self.post_init()

    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        past_key_values: Cache | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """`attention_mask` is [B, cached + T] with 1 for a live token. `position_ids` [B, T] mark packed documents."""
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        if kwargs.get("output_attentions"):
            raise ValueError("A native model builds no attention matrix. Remove output_attentions.")
        hidden = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        cache = self._prepare_cache(past_key_values if cache is None else cache, use_cache)
        live = self._live(attention_mask, hidden, cache)
        check_turn(self, cache, attention_mask, hidden)
        if attention_mask is None and set(self.config.layer_types) != {"linear_attention"}:
            attention_mask = remembered_mask(cache, hidden)  # for the layers that keep keys
        hidden = zero_padding(hidden, live)
        context: dict[str, Any] = {"position_ids": position_ids}
        if cache is not None:
            context["cache"] = cache
        for layer, kind in zip(self.layers, self.config.layer_types, strict=True):
            hidden = layer(hidden, attention_mask=live if kind == "linear_attention" else attention_mask, **context)
        note_turn(self, cache, hidden if input_ids is None else input_ids, attention_mask, None)
        return BaseModelOutputWithPast(last_hidden_state=self.norm(hidden), **{CACHE_NAME: cache})

    def _prepare_cache(self, cache: Cache | None, use_cache: bool | None) -> Cache | None:
        replays = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        if cache is not None and not self.config.is_causal:
            raise ValueError("An encoder (is_causal=False) cannot continue from a cache. Pass the whole input.")
        if cache is not None and replays:
            raise ValueError("Gradient checkpointing would write to the cache twice. Disable it, or pass no cache.")
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training
        if cache is None and use_cache and self.config.is_causal and not replays:
            cache = DynamicCache(config=self.config)
        if cache is not None:
            for index, kind in enumerate(self.config.layer_types):
                if kind == "linear_attention":
                    state_layer(cache, index)
        return cache

    @staticmethod
    def _live(attention_mask: Tensor | None, hidden: Tensor, cache: Cache | None) -> Tensor | None:
        """The mask's columns for this call's tokens. A static cache's mask may reach beyond them."""
        if attention_mask is None:
            return None
        check_mask(attention_mask, hidden)
        length = hidden.shape[1]
        if attention_mask.shape[1] == length:
            return attention_mask != 0
        seen = 0 if cache is None else cache.get_seq_length()
        if cache is not None and cache.is_compileable:
            return attention_mask[:, torch.arange(length, device=hidden.device) + seen] != 0
        check_columns(attention_mask, seen, length)
        return attention_mask[:, -length:] != 0
