"""Linear-time splat attention for Hugging Face Transformers."""

import transformers

from .configuration.config import AUTO_CLASSES, SplatConfig
from .conversion import convert
from .modeling import public
from .modeling.native.bidirectional import SplatAttention
from .modeling.native.causal import CausalSplatAttention
from .modeling.native.deltaformer import DeltaFormerAttention
from .modeling.public import (
    SplatForCausalLM,
    SplatForImageClassification,
    SplatForMaskedLM,
    SplatForQuestionAnswering,
    SplatForSequenceClassification,
    SplatForTokenClassification,
    SplatModel,
)
from .ops.deltaformer import deltaformer_attention

__all__ = [
    "CausalSplatAttention",
    "DeltaFormerAttention",
    "SplatAttention",
    "SplatConfig",
    "SplatForCausalLM",
    "SplatForImageClassification",
    "SplatForMaskedLM",
    "SplatForQuestionAnswering",
    "SplatForSequenceClassification",
    "SplatForTokenClassification",
    "SplatModel",
    "convert",
    "deltaformer_attention",
]


def _register() -> None:
    transformers.AutoConfig.register("splat", SplatConfig, exist_ok=True)
    for auto, name in AUTO_CLASSES.items():
        getattr(transformers, auto).register(SplatConfig, getattr(public, name), exist_ok=True)


_register()
