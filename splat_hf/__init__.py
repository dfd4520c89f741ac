"""Linear-time splat attention for Hugging Face Transformers."""

import transformers

from .configuration.config import AUTO_CLASSES, SplatConfig
from .configuration.shipping import ShipsCode
from .conversion import convert
from .conversion.survey import survey
from .export.code import generate_code
from .export.upload import is_replaceable, prepare_upload
from .modeling import public
from .modeling.native.bidirectional import SplatAttention
from .modeling.native.causal import CausalSplatAttention
from .modeling.native.deltaformer import DeltaFormerAttention
from .modeling.public import (
    SplatForAudioClassification,
    SplatForCausalLM,
    SplatForCTC,
    SplatForImageClassification,
    SplatForImageTextToText,
    SplatForMaskedLM,
    SplatForMultipleChoice,
    SplatForPreTraining,
    SplatForQuestionAnswering,
    SplatForSeq2SeqLM,
    SplatForSequenceClassification,
    SplatForSpeechSeq2Seq,
    SplatForTokenClassification,
    SplatForZeroShotImageClassification,
    SplatModel,
)
from .modeling.saving import keep_token_out_of_pickles
from .modeling.uploads import GuardedUploads
from .ops.deltaformer import deltaformer_attention

__all__ = [
    "CausalSplatAttention",
    "DeltaFormerAttention",
    "SplatAttention",
    "SplatConfig",
    "SplatForAudioClassification",
    "SplatForCTC",
    "SplatForCausalLM",
    "SplatForImageClassification",
    "SplatForImageTextToText",
    "SplatForMaskedLM",
    "SplatForMultipleChoice",
    "SplatForPreTraining",
    "SplatForQuestionAnswering",
    "SplatForSeq2SeqLM",
    "SplatForSequenceClassification",
    "SplatForSpeechSeq2Seq",
    "SplatForTokenClassification",
    "SplatForZeroShotImageClassification",
    "SplatModel",
    "convert",
    "deltaformer_attention",
]


def _register() -> None:
    transformers.AutoConfig.register("splat", SplatConfig, exist_ok=True)
    for auto, name in AUTO_CLASSES.items():
        getattr(transformers, auto).register(SplatConfig, getattr(public, name), exist_ok=True)
    transformers.AutoModelForMultimodalLM.register(SplatConfig, public.SplatForImageTextToText, exist_ok=True)
    # What the package adds to the code that a checkpoint carries.
    SplatConfig.survey = staticmethod(survey)
    ShipsCode.code_files = staticmethod(generate_code)  # type: ignore[method-assign]
    ShipsCode.prepare_upload = prepare_upload  # type: ignore[method-assign,assignment]
    GuardedUploads.is_replaceable = staticmethod(is_replaceable)  # type: ignore[method-assign]
    keep_token_out_of_pickles()


_register()
