"""Linear-time splat attention for Hugging Face Transformers."""

import transformers

from . import modeling
from .attention_bidirectional import SplatAttention
from .attention_causal import CausalSplatAttention
from .attention_deltaformer import DeltaFormerAttention
from .configuration import AUTO_CLASSES, SplatConfig
from .conversion import convert
from .modeling import (
    SplatForCausalLM,
    SplatForImageClassification,
    SplatForMaskedLM,
    SplatForQuestionAnswering,
    SplatForSequenceClassification,
    SplatForTokenClassification,
    SplatModel,
)
from .ops_deltaformer import deltaformer_attention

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
        getattr(transformers, auto).register(SplatConfig, getattr(modeling, name), exist_ok=True)


_register()
