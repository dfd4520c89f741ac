"""A host that generates is converted rightly, or refused."""

import pytest
import torch
from tiny import tiny_host, tokens
from transformers import AutoModel, Glm4ForCausalLM

from splat_hf import convert
from splat_hf.conversion import survey


def test_a_family_whose_only_head_generates_is_refused_as_an_encoder():
    with pytest.raises(ValueError, match="is_decoder=False"):
        convert(tiny_host("bert-generation", is_decoder=False))


@pytest.mark.parametrize("family", ["bert-generation", "bert", "electra"])
def test_a_checkpoint_with_a_generating_head_on_an_encoder_is_refused(family, tmp_path):
    tiny_host(family, is_decoder=False).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="is_decoder=False"):
        convert(tmp_path)


def test_the_same_family_converts_as_a_decoder_and_as_a_bare_encoder(tmp_path):
    host = tiny_host("bert-generation", is_decoder=True)
    settings = {"input_ids": tokens(2, 9), "max_new_tokens": 7, "do_sample": False}
    assert torch.equal(convert(host).generate(**settings), host.generate(**settings))
    tiny_host("bert-generation", AutoModel).save_pretrained(tmp_path)
    assert convert(tmp_path).config.splat_layers


def test_a_host_that_generates_only_with_a_cache_of_its_own_is_refused():
    with pytest.raises(ValueError, match=r"minimax cannot be converted: .*does not generate as its teacher"):
        convert(tiny_host("minimax", layer_types=["full_attention"] * 3, head_dim=8))


def test_a_host_whose_generation_goes_wrong_in_silence_is_refused(monkeypatch):
    prepare = Glm4ForCausalLM.prepare_inputs_for_generation

    def by_class_name(self, *args, **kwargs):
        inputs = prepare(self, *args, **kwargs)
        if type(self).__name__ != "Glm4ForCausalLM":
            inputs["input_ids"] = inputs["input_ids"].flip(0)
        return inputs

    monkeypatch.setattr(Glm4ForCausalLM, "prepare_inputs_for_generation", by_class_name)
    monkeypatch.setattr(survey, "_findings", survey._findings.__wrapped__)
    with pytest.raises(ValueError, match="does not generate as its teacher"):
        convert(tiny_host("glm4"))
