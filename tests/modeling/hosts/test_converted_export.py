"""Saving, loading and configuring converted checkpoints."""

import copy
import json
import pickle

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import liven, tiny_converted, tiny_host, tokens
from torch.testing import assert_close
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
)

from splat_hf import SplatConfig, SplatForCausalLM, SplatForMaskedLM, convert
from splat_hf.configuration.config import FORMAT_VERSION
from splat_hf.modeling.cache import carried_cache

IDS = tokens(2, 30)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, folder = tiny_converted(), tmp_path_factory.mktemp("saved")
    model.save_pretrained(folder)
    assert (model(IDS).logits - tiny_host()(IDS).logits).abs().max() > 0.1  # so equal logits show that splat is on
    return folder, model(IDS).logits.detach()


def test_another_head_misses_and_ignores_only_the_heads_own_keys(saved):
    _, info = AutoModel.from_pretrained(saved[0], output_loading_info=True)
    assert (set(info["missing_keys"]), set(info["unexpected_keys"])) == (set(), {"lm_head.weight"})
    model, info = AutoModelForSequenceClassification.from_pretrained(saved[0], num_labels=5, output_loading_info=True)
    assert (set(info["missing_keys"]), set(info["unexpected_keys"])) == ({"score.weight"}, {"lm_head.weight"})
    assert model(IDS).logits.shape == (2, 5)
    assert model.config.id2label == model.config.backbone_config.id2label


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
def test_attn_implementation_leaves_splat_on(saved, kernel):
    model = AutoModelForCausalLM.from_pretrained(saved[0], attn_implementation=kernel)
    assert_close(model(IDS).logits, saved[1])
    model.set_attn_implementation("eager")
    model.config._attn_implementation = "sdpa"
    assert_close(model(IDS).logits, saved[1])


def test_a_kernel_that_would_turn_splat_off_is_refused(saved):
    with pytest.raises(ValueError, match="flash_attention_2"):
        AutoModelForCausalLM.from_pretrained(saved[0], attn_implementation="flash_attention_2")
    model = AutoModelForCausalLM.from_pretrained(saved[0])
    model.model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="turn splat off"):
        model(IDS)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-5), (torch.bfloat16, 0.05), (torch.float16, 0.01)])
def test_another_dtype_gives_the_same_logits(saved, dtype, error):
    model = SplatForCausalLM.from_pretrained(saved[0], dtype=dtype)
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    assert model.config.dtype == model.config.backbone_config.dtype == dtype
    assert (model(IDS).logits - saved[1]).norm() < error * saved[1].norm()
    assert model.generate(IDS, max_new_tokens=3, min_new_tokens=3).shape == (2, 33)


def test_an_offloaded_model_gives_the_same_logits_and_text(saved, tmp_path):
    device_map = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    device_map["model.layers"] = "disk"
    model = AutoModelForCausalLM.from_pretrained(saved[0], device_map=device_map, offload_folder=tmp_path)
    assert model.model.layers[0].self_attn.splat.frame.is_meta
    assert_close(model(IDS).logits, saved[1])
    assert torch.equal(model.generate(IDS, max_new_tokens=5), tiny_converted().generate(IDS, max_new_tokens=5))


def test_resized_embeddings_keep_the_logits_and_survive_saving(saved, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(saved[0])
    model.resize_token_embeddings(300)
    model.save_pretrained(tmp_path)
    logits = AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits
    assert logits.shape[-1] == 300
    assert_close(logits[..., :259], saved[1])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_gives_the_same_logits(saved, duplicate):
    assert_close(duplicate(tiny_converted())(IDS).logits, saved[1])


def test_a_model_built_from_a_config_takes_a_converted_ones_weights(saved):
    model = SplatForCausalLM(AutoConfig.from_pretrained(saved[0])).eval()
    model.load_state_dict(tiny_converted().state_dict())
    assert_close(model(IDS).logits, saved[1])


def test_converting_leaves_the_source_model_alone():
    teacher = tiny_host()
    expected, config = teacher(IDS).logits, teacher.config.to_dict()
    with torch.no_grad():
        for parameter in convert(teacher, window=4).parameters():
            parameter.zero_()
    assert torch.equal(teacher(IDS).logits, expected)
    assert teacher.config.to_dict() == config


def test_a_save_that_would_lose_something_is_refused(tmp_path):
    model = tiny_converted()
    with pytest.raises(ValueError, match="without its splat layers"):
        model.model.save_pretrained(tmp_path / "trunk")
    model.config.window = 16
    with pytest.raises(ValueError, match="changed after the model was built"):
        model.save_pretrained(tmp_path / "edited")


def test_an_adapter_on_a_fresh_conversion_does_not_name_the_teacher_as_its_base(tmp_path):
    tiny_host().save_pretrained(tmp_path)
    model = get_peft_model(convert(tmp_path), LoraConfig(target_modules="all-linear"))
    assert not model.active_peft_config.base_model_name_or_path


def test_the_experts_kernel_reaches_the_host(tmp_path):
    tiny_converted("mixtral").save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    assert model.model.config._experts_implementation == "eager"


def test_a_newer_format_is_refused(saved):
    fields = json.loads((saved[0] / "config.json").read_text())
    assert fields["format_version"] == FORMAT_VERSION
    with pytest.raises(ValueError, match="Upgrade splat_hf"):
        SplatConfig.from_dict(fields | {"format_version": FORMAT_VERSION + 1})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"softmax_layers": [3]}, "`softmax_layers` holds 3.*0 to 2"),
        ({"softmax_layers": [-1]}, "`softmax_layers` holds -1"),
        ({"softmax_layers": 3}, "Keep 0 to 2"),
        ({"window": -1}, "`window` is -1"),
        ({"window": 0, "sinks": 4}, "`sinks` has no effect"),
        ({"windw": 8}, "Unknown option 'windw'"),
        ({"tokens": 1000}, "`tokens` has no effect without `data`"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        convert(tiny_host(), **options)


def test_a_config_names_an_unknown_option_and_a_missing_head(saved):
    with pytest.raises(ValueError, match="Unknown option 'windw'"):
        SplatConfig(tiny_host().config, windw=8)
    with pytest.raises(ValueError, match="does not exist for llama"):
        SplatForMaskedLM.from_pretrained(saved[0])


@pytest.mark.parametrize("family", ["granite", "gemma", "starcoder2", "phi"])
def test_an_unlisted_decoder_on_the_attention_interface_converts(family):
    teacher = tiny_host(family, head_dim=8)
    model = liven(convert(teacher, window=8, sinks=0, slots=2, softmax_layers=[]))
    logits, expected = model(IDS).logits, teacher(IDS).logits
    assert_close(logits[:, :8], expected[:, :8], atol=1e-4, rtol=1e-4)
    assert (logits - expected)[:, -1].abs().max() > 1e-2
    prompt = model(IDS[:, :-1], use_cache=True)
    assert_close(model(IDS[:, -1:], **carried_cache(prompt)).logits, logits[:, -1:], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "auto", "config", "reason"),
    [
        ("bloom", AutoModelForCausalLM, {}, "attention interface"),
        ("bert", AutoModelForCausalLM, {"is_decoder": True}, "only as an encoder"),
    ],
)
def test_what_cannot_be_converted_rightly_is_refused_by_name(family, auto, config, reason):
    with pytest.raises(ValueError, match=f"{family}.*{reason}"):
        convert(tiny_host(family, auto, **config), window=0)
