"""`splat-hf convert` and `convert(data=...)`, from a checkpoint on disk to another."""

import json
import random
import subprocess
import sys

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from tiny import tiny_converted, tiny_host, tiny_tokenizer, tokens
from torch.testing import assert_close
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoTokenizer,
    DeepseekV3Config,
    ViTImageProcessor,
)

from splat_hf import convert
from splat_hf.cli import main
from splat_hf.conversion import distillation, logits, origin, pipeline, teacher
from splat_hf.conversion.calibration import open_calibration
from splat_hf.conversion.recipe import Recipe
from splat_hf.modeling.attached.diagnosis import diagnose

SMALL = ["--window", "4", "--length", "32", "--tokens", "384", "--num-anchors", "8", "--slots", "4"]
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root, generator = tmp_path_factory.mktemp("sources"), random.Random(0)
    words = ["".join(generator.choices("abcdefghijklmnop", k=4)) for _ in range(50)]
    (root / "text.txt").write_text("".join(" ".join(generator.choices(words, k=4)) + "\n" for _ in range(600)))
    (root / "short.txt").write_text("Only this.\n")
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    decoder = tiny_host()
    decoder.generation_config.max_new_tokens = 7
    for name, model in {"llama": decoder, "bert": tiny_host("bert", AutoModel)}.items():
        model.save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)
    decoder.save_pretrained(root / "untokenized")
    DeepseekV3Config(num_hidden_layers=4).save_pretrained(root / "deepseek")
    return root


def run(files, output, *options, model="llama"):
    sizes = SMALL if model == "llama" else SMALL[:-2]
    main(["convert", str(files / model), str(output), "--data", str(files / "text.txt"), *sizes, *options])


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_conversion_saves_a_whole_checkpoint_and_prints_its_controls(files, tmp_path, capsys):
    before = contents(files)
    run(files, tmp_path, "--softmax-layers", "1", "--length", "128", "--tokens", "512")
    printed, report = capsys.readouterr().out, json.loads((tmp_path / "conversion.json").read_text())
    assert list(report["rows"]) == ["teacher", "converted", "slots alone", "KeyDiff", "plain window"]
    assert all(name in printed for name in [*report["rows"], "perplexity at 512", "cache MB", "Slots of each"])
    teachers, *others = (row["cache_bytes"] for row in report["rows"].values())
    assert others == pytest.approx([others[0]] * 4, rel=0.01) and others[0] < teachers
    assert len({row["perplexity"]["512"] for row in report["rows"].values()}) == 5
    assert [row["cache_bytes"] < others[0] for row in report["budgets"]] == [True, True]
    assert sum(map(sum, report["slots"].values())) == 4 * 2 * 2
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model.config.softmax_layers == report["softmax_layers"] and len(report["shares"]) == 2
    assert model.generation_config.max_new_tokens == 7
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == TEMPLATE
    assert "conversion.png" in (tmp_path / "README.md").read_text()
    assert not any(str(files).encode() in data for data in contents(tmp_path).values())
    assert not (tmp_path / ".partial").exists() and contents(files) == before


def distance(model, host, ids):
    with torch.no_grad():
        return (model(ids)[0] - host(ids)[0]).norm()


@pytest.mark.parametrize(
    ("family", "train"),
    [("llama", None), ("llama", "splat"), ("gpt2", "lora"), ("mixtral", "lora"), ("llama", "full"), ("bert", None)],
)
def test_training_brings_the_model_closer_to_its_teacher(files, family, train):
    host, tokenizer = tiny_host(family, AutoModel if family == "bert" else AutoModelForCausalLM), tiny_tokenizer()
    options = {"window": 4, "softmax_layers": [1], "num_anchors": 8, "slots": None if family == "bert" else 8}
    model = convert(host, **options, data=files / "text.txt", tokenizer=tokenizer, tokens=4096, length=256, train=train)
    ids = tokenizer((files / "text.txt").read_text()[:256], return_tensors="pt").input_ids
    assert distance(model, host, ids) < 0.9 * distance(convert(host, **options), host, ids)
    weights = model.state_dict()
    assert {name for name in weights if ".splat." not in name} == host.state_dict().keys()
    unchanged = all(torch.equal(weights[name], value) for name, value in host.state_dict().items())
    assert unchanged == (train in (None, "splat"))
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("train", ["lora", "full"])
def test_the_teacher_stays_the_original_while_the_student_changes(train):
    distiller, batch = distillation.Distiller(tiny_converted(), train), {"input_ids": tokens(1, 30)}
    with torch.no_grad():
        for parameter in distiller.host_parameters:
            parameter.add_(0.1)
        assert_close(distiller._teach(batch), tiny_host().model(**batch)[0], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("needed", [0, 2])
def test_selection_keeps_the_layer_that_matters(files, needed):
    host = tiny_host()
    for index, layer in enumerate(host.model.layers):
        layer.self_attn.o_proj.weight.data *= 1.0 if index == needed else 0.02
    model = convert(host, 4, 2, 1, data=files / "text.txt", tokenizer=tiny_tokenizer(), tokens=128, length=64)
    assert model.config.softmax_layers == [needed]


def test_a_host_with_huge_scores_gets_a_gate_that_is_not_saturated(files):
    host, shares = tiny_host(), []
    for layer in host.model.layers:
        layer.self_attn.q_proj.weight.data *= 1000
    model = convert(host, 4, 2, 0, data=files / "text.txt", tokenizer=tiny_tokenizer(), tokens=512, length=64, slots=2)
    splat = model.model.layers[0].self_attn.splat
    splat.register_forward_pre_hook(lambda layer, args: shares.append(diagnose(layer, *args)["share"]))
    model(tokens(1, 64))
    assert ((shares[0] > 1e-4) & (shares[0] < 1 - 1e-4)).float().mean() > 0.8


def test_held_out_text_is_never_trained_on(files):
    recipe = Recipe(window=4, length=32)
    calibration = open_calibration([str(files / "text.txt")], tiny_tokenizer(), tiny_host().config, recipe)
    trained = {tuple(row) for row in next(calibration.batches(32 * 1000, 0))["input_ids"].tolist()}
    assert len(trained) == 600 * 20 // 32 - 4
    assert not any(tuple(batch["input_ids"][0].tolist()) in trained for batch in calibration.held_out)


def test_recomputing_layers_gives_the_same_weights_and_leaves_the_callers_seed(files, monkeypatch):
    host, results = tiny_host("opt", dropout=0.5), []
    state = torch.get_rng_state(), random.getstate()
    for budget in (teacher.ACTIVATION_BUDGET, 0):
        monkeypatch.setattr(teacher, "ACTIVATION_BUDGET", budget)
        model = convert(
            host,
            4,
            2,
            1,
            data=files / "text.txt",
            tokenizer=tiny_tokenizer(),
            tokens=256,
            length=32,
            slots=4,
            train="lora",
        )
        results.append(model.state_dict())
    assert_close(*results)
    assert torch.equal(torch.get_rng_state(), state[0]) and random.getstate() == state[1]


def test_an_interrupted_run_is_no_checkpoint_and_resumes_to_the_same_weights(files, tmp_path, monkeypatch, capsys):
    run(files, tmp_path / "whole", "--softmax-layers", "1", "--train", "lora")
    steps, mismatch = [], logits.mismatch

    def interrupted_once(*args):
        steps.append(None)
        if len(steps) == 3:
            raise KeyboardInterrupt
        return mismatch(*args)

    monkeypatch.setattr(logits, "mismatch", interrupted_once)
    with pytest.raises(SystemExit, match="130"):
        run(files, tmp_path / "broken", "--softmax-layers", "1", "--train", "lora")
    assert not list((tmp_path / "broken").rglob("config.json"))
    with pytest.raises(SystemExit):
        run(files, tmp_path / "broken", "--softmax-layers", "2")
    assert "unfinished conversion with another softmax_layers" in capsys.readouterr().err
    monkeypatch.setattr(pipeline, "transfer", None)
    run(files, tmp_path / "broken", "--softmax-layers", "1", "--train", "lora")
    assert len(steps) == 4 + 1
    assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("whole", "broken")))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_without_data_a_decoder_samples_its_own_text_in_half_precision(files, tmp_path, dtype):
    main(["convert", str(files / "llama"), str(tmp_path), *SMALL, "--dtype", dtype, "--softmax-layers", "0"])
    assert {weight.dtype for weight in load_file(tmp_path / "model.safetensors").values()} == {getattr(torch, dtype)}
    rows = json.loads((tmp_path / "conversion.json").read_text())["rows"]
    assert rows["converted"]["cache_bytes"] < rows["teacher"]["cache_bytes"]


def test_an_offloaded_model_converts_as_a_resident_one_does(files, tmp_path):
    device_map = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    options = {
        "window": 4,
        "softmax_layers": 1,
        "data": files / "text.txt",
        "tokens": 256,
        "length": 32,
        "slots": 4,
        "train": "splat",
    }
    convert(files / "llama", **options, device_map=device_map | {"model.layers": "disk"}).save_pretrained(tmp_path)
    expected = convert(files / "llama", **options).state_dict()
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), expected)


def test_two_processes_share_one_conversion(files, tmp_path):
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    options = ["--data", str(files / "text.txt"), *SMALL, "--softmax-layers", "1", "--train", "lora"]
    command = [
        *launch,
        "--main_process_port",
        "29617",
        "-m",
        "splat_hf",
        "convert",
        str(files / "llama"),
        str(tmp_path),
    ]
    result = subprocess.run(command + options, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.count("Saved to") == 1 and '"processes": 2' in (tmp_path / "README.md").read_text()
    maps = [value for name, value in load_file(tmp_path / "model.safetensors").items() if name.endswith("value_map")]
    assert len(maps) == 2 and all(value.abs().max() > 0.008 for value in maps)  # more than distillation alone moves it


def test_a_sentence_transformer_keeps_its_pooling(files, tmp_path):
    from sentence_transformers import SentenceTransformer

    source = SentenceTransformer(str(files / "bert"), device="cpu")
    source[1] = type(source[1])(32, pooling_mode="cls")
    source.save(str(tmp_path / "source"), create_model_card=False)
    run(files, tmp_path / "out", "--window", "0", model=tmp_path / "source")
    converted = SentenceTransformer(str(tmp_path / "out"), device="cpu", trust_remote_code=True)
    states = AutoModel.from_pretrained(tmp_path / "out")(**tiny_tokenizer()("some text", return_tensors="pt"))[0]
    assert_close(converted.encode("some text", convert_to_tensor=True), states[0, 0])


def test_a_vision_model_converts_on_a_folder_of_images(tmp_path):
    tiny_host("vit", AutoModelForImageClassification).save_pretrained(tmp_path / "vit")
    ViTImageProcessor(size={"height": 24, "width": 24}).save_pretrained(tmp_path / "vit")
    (tmp_path / "images").mkdir()
    for index in range(8):
        Image.fromarray(tokens(24, 24, 3, seed=index).byte().numpy()).save(tmp_path / "images" / f"{index}.png")
    options = ["--data", str(tmp_path / "images"), "--window", "4", "--tokens", "2048"]
    main(["convert", str(tmp_path / "vit"), str(tmp_path / "out"), *options])
    rows = json.loads((tmp_path / "out" / "conversion.json").read_text())["rows"]
    assert rows["converted"]["token_cosine"]["batch 0"] > rows["plain window"]["token_cosine"]["batch 0"]
    assert (tmp_path / "out" / "preprocessor_config.json").exists()


@pytest.mark.parametrize(
    ("model", "output", "options", "cause"),
    [
        ("./missing/model/folder", "out", [], "No such model folder"),
        (".", "out", [], "no config.json"),
        ("deepseek", "out", [], "latent attention"),
        ("untokenized", "out", [], "No tokenizer"),
        ("bert", "out", [], "Pass --data"),
        ("llama", "bert", [], "not an empty folder"),
        ("llama", "text.txt", [], "not an empty folder"),
        ("llama", "llama/out", [], "inside the source"),
        ("llama", "out", ["--data", "absent.txt"], "absent.txt"),
        ("llama", "out", ["--data", "short.txt"], "short.txt is too short"),
        ("bert", "out", ["--data", "short.txt"], "short.txt is too short"),
        ("llama", "out", ["--softmax-layers", "9"], "Keep 0 to 2"),
        ("llama", "out", ["--length", "36"], "learn nothing"),
        ("llama", "out", ["--length", "5000"], "sees 1024 tokens"),
    ],
)
def test_bad_input_gets_one_line_before_any_weights_load(files, model, output, options, cause, monkeypatch, capsys):
    monkeypatch.chdir(files)
    monkeypatch.setattr(origin, "load_host", None)
    with pytest.raises(SystemExit, match="1"):
        main(["convert", model, output, *options])
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not (files / "out").exists()


def test_data_too_short_for_the_default_length_is_read_in_shorter_sequences(files):
    host = tiny_host(max_position_embeddings=4096).config
    assert open_calibration([str(files / "text.txt")], tiny_tokenizer(), host, Recipe()).length == 1024
