"""Loading a checkpoint with other options than it was saved with."""

import pytest
import torch
from tiny import tiny_converted, tiny_host, tokens
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM

from splat_hf import SplatConfig, SplatForCausalLM, convert
from splat_hf.conversion.attach import attach

PURE = {"window": 0, "sinks": 0, "slots": 0}
SAVED = {
    "hybrid": tiny_converted,
    "pure": lambda: tiny_converted(**PURE),
    "encoder": lambda: tiny_converted("bert", AutoModel),
    "no slots": lambda: attach(tiny_host(), window=4, slots=0, calibrated=True, untrained=False),
    "native": lambda: SplatForCausalLM(
        SplatConfig(vocab_size=32, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, is_causal=True)
    ),
}


@pytest.mark.parametrize(
    ("saved", "options", "named"),
    [
        ("hybrid", {"softmax_layers": []}, "softmax_layers"),
        ("hybrid", {"softmax_layers": [0]}, "softmax_layers"),
        ("encoder", {"softmax_layers": []}, "softmax_layers"),
        ("hybrid", {"num_anchors": 4, "ignore_mismatched_sizes": True}, "num_anchors"),
        ("hybrid", PURE | {"block_size": None}, "window"),
        ("pure", {"window": 4}, "window"),
        ("hybrid", {"calibrated": False}, "calibrated"),
        ("hybrid", {"slot_shares": None}, "slot_shares"),
        ("no slots", {"slots": 8}, "slots"),
        ("native", {"layer_types": ["linear_attention", "full_attention"]}, "layer_types"),
    ],
)
@pytest.mark.parametrize("auto", [AutoModel, AutoModelForCausalLM])
def test_an_option_for_which_there_are_no_weights_is_refused_by_name(saved, options, named, auto, tmp_path):
    SAVED[saved]().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"`{named}`"):
        (AutoModel if saved == "encoder" else auto).from_pretrained(tmp_path, **options)


def test_a_layer_can_go_back_to_softmax(tmp_path):
    tiny_converted().save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, softmax_layers=[0, 1, 2])
    assert_close(model(tokens(1, 30)).logits, tiny_host()(tokens(1, 30)).logits, atol=1e-5, rtol=1e-5)


@torch.no_grad()
def test_an_untrained_conversion_gets_layers_that_are_shut_and_stays_marked(tmp_path):
    convert(tiny_host(), window=4, slots=2, softmax_layers=[1]).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, softmax_layers=[])
    window = convert(tiny_host(), window=4, slots=2)
    assert_close(model(tokens(1, 60)).logits, window(tokens(1, 60)).logits)
    model.save_pretrained(tmp_path / "again")
    assert model.config.untrained
