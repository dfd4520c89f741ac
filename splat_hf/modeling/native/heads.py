"""The heads of the native trunk. Classification and question answering are Transformers' generic ones."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import GenerationMixin, PreTrainedModel
from transformers.cache_utils import Cache
from transformers.modeling_layers import (
    GenericForQuestionAnswering,
    GenericForSequenceClassification,
    GenericForTokenClassification,
)
from transformers.modeling_outputs import CausalLMOutputWithPast, MaskedLMOutput
from transformers.utils import can_return_tuple, logging

from ...configuration.config import SplatConfig
from .trunk import CACHE_NAME, NativeModel, NativePreTrainedModel

logger = logging.get_logger(__name__)


class _LanguageModel(NativePreTrainedModel):
    _tied_weights_keys: ClassVar[dict[str, str]] = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: SplatConfig) -> None:
        super().__init__(config)
        self.model = NativeModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()


class NativeForCausalLM(_LanguageModel, GenerationMixin):
    def __init__(self, config: SplatConfig) -> None:
        if not config.is_causal:
            raise ValueError("With is_causal=False, every token sees its label. Use is_causal=True, or a masked LM.")
        super().__init__(config)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        outputs = self.model(
            input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache, return_dict=True, **kwargs
        )
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(outputs.last_hidden_state[:, kept])
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(
            loss=loss, logits=logits, hidden_states=outputs.hidden_states, **{CACHE_NAME: getattr(outputs, CACHE_NAME)}
        )

    def create_masks_for_generate(
        self, inputs_embeds: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> Tensor | None:
        """Under a static cache, keep the mask 2-D and give it one width, so that a decode step compiles once."""
        if attention_mask is None:
            return None
        if set(self.config.layer_types) == {"linear_attention"}:  # a state needs only the new tokens' columns
            return attention_mask[:, -inputs_embeds.shape[1] :].clone(memory_format=torch.contiguous_format)
        return pad(attention_mask, (0, kwargs[CACHE_NAME].get_max_length() - attention_mask.shape[1]))


class NativeForMaskedLM(_LanguageModel):
    def __init__(self, config: SplatConfig) -> None:
        if config.is_causal:
            logger.warning("With is_causal=True, a masked token sees only its left. An encoder has is_causal=False.")
        super().__init__(config)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> MaskedLMOutput:
        outputs = self.model(
            input_ids, attention_mask, position_ids, inputs_embeds=inputs_embeds, return_dict=True, **kwargs
        )
        logits = self.lm_head(outputs.last_hidden_state)
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=self.config.vocab_size, **kwargs)
        return MaskedLMOutput(loss=loss, logits=logits, hidden_states=outputs.hidden_states)


# The generic heads' own constructors build the trunk through AutoModel, which would ask again whether to trust a
# checkpoint's code. These build it directly, and inherit `forward`.


class NativeForSequenceClassification(GenericForSequenceClassification, NativePreTrainedModel):
    def __init__(self, config: SplatConfig) -> None:
        NativePreTrainedModel.__init__(self, config)  # type: ignore[call-arg]
        self.num_labels = config.num_labels
        self.model = NativeModel(config)
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)
        self.post_init()


class NativeForTokenClassification(GenericForTokenClassification, NativePreTrainedModel):
    def __init__(self, config: SplatConfig) -> None:
        NativePreTrainedModel.__init__(self, config)  # type: ignore[call-arg]
        self.num_labels = config.num_labels
        self.model = NativeModel(config)
        rate = config.hidden_dropout if config.classifier_dropout is None else config.classifier_dropout
        self.dropout = nn.Dropout(rate)
        self.score = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()


class NativeForQuestionAnswering(GenericForQuestionAnswering, NativePreTrainedModel):
    def __init__(self, config: SplatConfig) -> None:
        NativePreTrainedModel.__init__(self, config)  # type: ignore[call-arg]
        self.model = NativeModel(config)
        self.qa_outputs = nn.Linear(config.hidden_size, 2)
        self.post_init()


NATIVE_CLASSES: dict[str, type[PreTrainedModel]] = {
    "SplatModel": NativeModel,
    "SplatForCausalLM": NativeForCausalLM,
    "SplatForMaskedLM": NativeForMaskedLM,
    "SplatForSequenceClassification": NativeForSequenceClassification,
    "SplatForTokenClassification": NativeForTokenClassification,
    "SplatForQuestionAnswering": NativeForQuestionAnswering,
}
