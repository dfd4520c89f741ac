"""`convert` in Python beside the command, and both on a model that is converted already."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file
from tiny import liven, tiny_converted, tiny_host, tiny_tokenizer, tokens
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer
from workflow import flags

from splat_hf import SplatConfig, SplatModel, convert
from splat_hf.cli import main
from splat_hf.export.card import write_card

BUDGET = {"length": 32, "tokens": 192}
SMALL = BUDGET | {"window": 4, "slots": 4}
REPORT = {"README.md", "conversion.json", "conversion.png"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    from sentence_transformers import SentenceTransformer

    root = tmp_path_factory.mktemp("sources")
    (root / "text.txt").write_text("".join(random.Random(0).choices("abcdefg \n", k=3000)))
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    hosts = {"qwen": tiny_host("qwen3", num_hidden_layers=2), "bert": tiny_host("bert", AutoModel)}
    for name, model in hosts.items():
        model.save_pretrained(root / name)
        (tokenizer if name == "qwen" else tiny_tokenizer()).save_pretrained(root / name)
    SentenceTransformer(str(root / "bert"), device="cpu").save(str(root / "embedder"), create_model_card=False)
    return root


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def host_weights(weights):
    return {name: weight for name, weight in weights.items() if ".splat." not in name}


def test_python_writes_the_commands_folder(root, tmp_path):
    data = root / "text.txt"
    main(["convert", str(root / "qwen"), str(tmp_path / "command"), *flags(**SMALL, data=data)])
    expected = contents(tmp_path / "command")
    assert json.loads(expected["tokenizer_config.json"])["response_template"]
    convert(root / "qwen", **SMALL, data=data).save_pretrained(tmp_path / "saved")
    assert contents(tmp_path / "saved") == {name: x for name, x in expected.items() if name not in REPORT}
    model = convert(root / "qwen", **SMALL, data=data, output=tmp_path / "output")
    assert contents(tmp_path / "output") == expected
    loaded = AutoModelForCausalLM.from_pretrained(model.config.name_or_path)
    assert_close(model(tokens(1, 40)).logits, loaded(tokens(1, 40)).logits)


def test_with_an_output_and_no_data_a_loaded_model_samples_its_text_as_in_the_command(root, tmp_path):
    tiny_host(num_hidden_layers=2).save_pretrained(tmp_path / "host")
    tiny_tokenizer().save_pretrained(tmp_path / "host")
    main(["convert", str(tmp_path / "host"), str(tmp_path / "command"), *flags(**SMALL)])
    convert(tiny_host(num_hidden_layers=2), **SMALL, tokenizer=tiny_tokenizer(), output=tmp_path / "python")
    assert contents(tmp_path / "python").keys() == contents(tmp_path / "command").keys()
    assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("python", "command")))


def test_saving_carries_the_pooling_and_the_new_length_and_replaces_no_tokenizer(root, tmp_path):
    from sentence_transformers import SentenceTransformer

    model = convert(root / "embedder", max_length=1100)
    model.save_pretrained(tmp_path / "out")
    assert (tmp_path / "out" / "1_Pooling" / "config.json").exists()
    assert SentenceTransformer(str(tmp_path / "out"), device="cpu", trust_remote_code=True).max_seq_length == 1100
    own = tiny_tokenizer()
    own.model_max_length = 77
    own.save_pretrained(tmp_path / "own")
    model.save_pretrained(tmp_path / "own")
    assert AutoTokenizer.from_pretrained(tmp_path / "own").model_max_length == 77


def test_a_tuned_conversion_without_data_says_that_it_has_no_scorer_until_it_is_calibrated(root, tmp_path):
    tuned = liven(convert(root / "qwen", window=6, sinks=1, slots=5, num_anchors=3, softmax_layers=[1]))
    tuned.model.norm.weight.data *= 2
    tuned.generation_config.max_new_tokens = 7
    tuned.save_pretrained(tmp_path / "tuned")
    write_card(tmp_path / "tuned", base_model=None, recipe={}, sections={}, model=tuned)
    card = (tmp_path / "tuned" / "README.md").read_text()
    assert "No scorer was fitted" in card and "never calibrated" in card

    main(["convert", str(tmp_path / "tuned"), str(tmp_path / "out"), *flags(**BUDGET, data=root / "text.txt")])
    assert "No scorer" not in (tmp_path / "out" / "README.md").read_text()
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    config = model.config
    assert (config.window, config.sinks, config.slots, config.num_anchors, config.softmax_layers) == (6, 1, 5, 3, [1])
    assert model.model.layers[0].self_attn.splat.scorer.inner.any() and model.generation_config.max_new_tokens == 7
    assert_close(host_weights(model.state_dict()), host_weights(tuned.state_dict()), atol=0, rtol=0)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").response_template
    assert_close(convert(tuned, **BUDGET, data=root / "text.txt").state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("family", "auto", "options"),
    [
        ("llama", AutoModelForCausalLM, {"softmax_layers": [], "slots": 6}),
        ("gpt_neox", AutoModelForCausalLM, {"window": 0}),
        ("bert", AutoModel, {"num_anchors": 4}),
        ("t5", AutoModelForSeq2SeqLM, {"sinks": 1}),
    ],
)
def test_calibrating_again_takes_new_options_and_keeps_the_hosts_weights(root, family, auto, options):
    earlier = tiny_converted(family, auto)
    before = {name: weight.clone() for name, weight in earlier.state_dict().items()}
    model = convert(earlier, **BUDGET, **options, data=root / "text.txt", tokenizer=tiny_tokenizer())
    expected = {"window": 4, "num_anchors": 8, "softmax_layers": [1], "calibrated": True} | options
    assert {name: getattr(model.config, name) for name in expected} == expected
    assert_close(host_weights(model.state_dict()), host_weights(before), atol=0, rtol=0)
    assert_close(earlier.state_dict(), before, atol=0, rtol=0)
    with torch.no_grad():
        next(model.parameters()).add_(1)
    assert_close(earlier.state_dict(), before, atol=0, rtol=0)


def test_a_native_model_has_no_teacher_to_be_calibrated_to(root):
    native = SplatModel(SplatConfig(vocab_size=32, hidden_size=16, num_hidden_layers=1, num_attention_heads=2))
    with pytest.raises(ValueError, match="native Splat model"):
        convert(native, data=root / "text.txt")
