"""Checkpoints that a release saved (tiny and random, from `record.py`) open whole and compute what they did."""

from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from splat_hf.configuration.config import FORMAT_VERSION


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", ["converted-decoder", "converted-encoder", "native-decoder", "native-encoder"])
def test_a_released_checkpoint_opens_whole(version, name):
    folder = Path(__file__).parent / str(version) / name
    auto = AutoModelForCausalLM if name.endswith("decoder") else AutoModelForMaskedLM
    model, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    expected = load_file(folder / "expected.safetensors")
    assert_close(model(expected["ids"]).logits, expected["logits"], atol=1e-4, rtol=1e-4)
