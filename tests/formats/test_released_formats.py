"""Checkpoints that a release saved (tiny and random, from `record.py`) open whole and compute what they did."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM

from splat_hf.configuration.config import FORMAT_VERSION

FOLDER = Path(__file__).parent
EVERY_STEP = {"block_size": 1, "exact_tokens": 0}  # how formats 1 and 2 evicted


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", ["converted-decoder", "converted-encoder", "native-decoder", "native-encoder"])
def test_a_released_checkpoint_opens_whole(version, name):
    folder = FOLDER / str(version) / name
    auto = AutoModelForCausalLM if name.endswith("decoder") else AutoModelForMaskedLM
    options = EVERY_STEP if version < 3 and name == "converted-decoder" else {}
    model, report = auto.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    expected = load_file(folder / "expected.safetensors")
    max_distance = json.loads((folder / "config.json").read_text()).get("max_distance")
    within = slice(max_distance and max_distance + 1)
    assert_close(model(expected["ids"]).logits[:, within], expected["logits"][:, within], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("version", "slots"), [(1, 0), (2, 3)])
def test_an_older_decoder_takes_the_default_block_and_is_saved_in_the_new_format(version, slots, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(FOLDER / str(version) / "converted-decoder")
    budget, config = model.model.layers[0].self_attn.splat.budget, model.config
    assert (budget.block, budget.exact, budget.length) == (16, 1 + slots + 2, config.max_position_embeddings)
    model.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert saved["format_version"] == FORMAT_VERSION and "max_distance" not in saved
    assert AutoModelForCausalLM.from_pretrained(tmp_path).model.layers[0].self_attn.splat.budget == budget


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_encoder_is_exact_only_within_its_window_unless_it_is_asked(version):
    folder = FOLDER / str(version) / "converted-encoder"
    for options, exact_tokens in (({}, 2), ({"exact_tokens": 30}, 30)):
        model = AutoModelForMaskedLM.from_pretrained(folder, **options)
        assert model.bert.encoder.layer[0].attention.self.splat.exact_tokens == exact_tokens


@pytest.mark.parametrize(("name", "options"), [("scaled-decoder", EVERY_STEP), ("scaled-encoder", {})])
def test_format_1_keeps_its_outputs_under_a_scaled_rotary_and_after_saving_again(name, options, tmp_path):
    folder = FOLDER / "1" / name
    expected, model = load_file(folder / "expected.safetensors"), AutoModel.from_pretrained(folder, **options)
    model.save_pretrained(tmp_path)
    for each in (model, AutoModel.from_pretrained(tmp_path)):
        assert_close(each(expected["ids"]).last_hidden_state, expected["states"], atol=1e-4, rtol=1e-4)
