"""Converted checkpoints in other libraries: sentence-transformers' `CrossEncoder`, and torchao."""

import copy

import pytest
import torch
from tiny import tiny_converted, tiny_host, tiny_tokenizer, tokens
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, TorchAoConfig

from splat_hf import convert
from splat_hf.modeling.cache import carried_cache

IDENTITY = "torch.nn.modules.linear.Identity"
PAIRS = [("Sky?", "Blue"), ("Sea?", "It is deep"), ("Who keeps the lighthouse?", "Nobody has for years. " * 4)]


@pytest.mark.parametrize(
    "setting",
    [{"sbert_ce_default_activation_function": IDENTITY}, {"sentence_transformers": {"activation_fn": IDENTITY}}],
    ids=["older", "newer"],
)
def test_a_cross_encoder_keeps_its_activation_and_its_scores_within_the_window(tmp_path, setting):
    cross_encoder = pytest.importorskip("sentence_transformers").CrossEncoder
    teacher = tiny_host("bert", AutoModelForSequenceClassification, num_labels=1, **setting)
    for name, model in {"teacher": teacher, "converted": convert(teacher, window=16, exact_tokens=0)}.items():
        model.save_pretrained(tmp_path / name)
        tiny_tokenizer().save_pretrained(tmp_path / name)
    cross_encoder(str(tmp_path / "converted")).save_pretrained(str(tmp_path / "again"), create_model_card=False)
    expected = cross_encoder(str(tmp_path / "teacher")).predict(PAIRS, convert_to_tensor=True)
    for name in ("converted", "again"):
        ranker = cross_encoder(str(tmp_path / name))
        scores = ranker.predict(PAIRS, convert_to_tensor=True)
        assert isinstance(ranker.activation_fn, torch.nn.Identity)
        assert_close(scores[:2], expected[:2])
        assert abs(scores[2] - expected[2]) > 1e-3  # beyond the window, so the batch went through the splat layers


@torch.no_grad()
def test_int8_weights_give_the_results_of_their_rounded_values(tmp_path):
    quantization = pytest.importorskip("torchao.quantization")
    model, ids, int8 = tiny_converted(), tokens(2, 40), quantization.Int8WeightOnlyConfig()
    model.save_pretrained(tmp_path / "whole")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "whole", quantization_config=TorchAoConfig(int8))
    loaded.save_pretrained(tmp_path / "int8")
    quantization.quantize_(in_place := copy.deepcopy(model), int8)

    for small in (loaded, AutoModelForCausalLM.from_pretrained(tmp_path / "int8"), in_place):
        rounded = copy.deepcopy(model)
        packed = {name: weight for name, weight in small.named_parameters() if hasattr(weight, "qdata")}
        assert {weight.qdata.dtype for weight in packed.values()} == {torch.int8} and len(packed) >= 3 * 7
        for name, weight in packed.items():
            rounded.get_parameter(name).copy_(weight.dequantize())
        assert_close(small(ids).logits, rounded(ids).logits, atol=1e-4, rtol=1e-4)

        output = small.generate(ids, max_new_tokens=4, return_dict_in_generate=True)
        small.save_cache(*carried_cache(output).values(), tmp_path / "chat")
        cache = small.load_cache(tmp_path / "chat")
        resumed = small.generate(output.sequences, past_key_values=cache, max_new_tokens=4)
        assert torch.equal(resumed, rounded.generate(ids, max_new_tokens=8))
