"""The code that a checkpoint carries: what is in it, that it runs alone, and what saving it may replace."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tiny import run_without_package, tiny_converted, tokens
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from splat_hf import SplatConfig
from splat_hf.export.code import generate_code

KINDS = ("converted decoder", "converted encoder", "native decoder", "native encoder")
TABLED = "converted decoder tabled"
RELEASED = Path(__file__).parents[1] / "formats" / "1"
IDS = tokens(2, 90)
# A hand edit of a file that the config's own module does not import.
EDIT = """
_train = SavingMixin.train
SavingMixin.train = lambda self, mode=True: _train(self, mode).requires_grad_(False)
"""
ALONE = """
import torch, transformers

GREEDY = {"max_new_tokens": 8, "do_sample": False}
results = {}
for name, (auto, ids) in torch.load("inputs.pt").items():
    load = lambda name, auto=auto: getattr(transformers, auto).from_pretrained(name, trust_remote_code=True)
    first = load(name)
    first.save_pretrained(name)
    first.save_pretrained(name + "-again")
    second = load(name + "-again")
    assert type(second).__module__.startswith("transformers_modules")
    results[name] = {
        "logits": torch.stack([first(ids).logits, second(ids).logits]),
        "trunk": load(name, "AutoModel")(ids).last_hidden_state,
        "text": second.generate(ids, **GREEDY) if "Causal" in auto else ids,
        "drafted": second.generate(ids[:1], prompt_lookup_num_tokens=2, **GREEDY) if "Causal" in auto else ids,
        "length": second.config.get_text_config().max_position_embeddings,
        "weights": dict(second.state_dict()),
        "trains": any(weight.requires_grad for weight in first.parameters()),
    }
torch.save(results, "results.pt")
"""


def auto_for(name):
    return AutoModelForMaskedLM if "encoder" in name else AutoModelForCausalLM


def build(kind):
    if kind.startswith("converted"):
        return tiny_converted("bert" if "encoder" in kind else "gpt2" if kind == TABLED else "llama", auto_for(kind))
    torch.manual_seed(0)
    config = SplatConfig(vocab_size=259, hidden_size=32, num_hidden_layers=2, is_causal="decoder" in kind)
    return auto_for(kind).from_config(config).eval()


def code_in(folder):
    return {file.name: file.read_text() for file in folder.glob("*.py")}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """Models, and what one process without the package made of their folders."""
    folder = tmp_path_factory.mktemp("alone")
    models = {kind.replace(" ", "-"): build(kind) for kind in KINDS}
    models |= {"renamed-keys": tiny_converted("gpt_neox"), "a/out": tiny_converted(), "b/out": tiny_converted()}
    models |= {"tabled": build(TABLED), "any-length": tiny_converted(softmax_layers=[])}
    inputs = dict.fromkeys(models, IDS)
    for released in RELEASED.iterdir():
        name = f"released/{released.name}"
        shutil.copytree(released, folder / name)
        for file in ("configuration.py", "modeling.py"):  # the files that this config.json names
            (folder / name / file).write_text("raise SystemError\n")
        every_step = {"block_size": 1, "exact_tokens": 0} if released.name == "converted-decoder" else {}
        models[name] = auto_for(name).from_pretrained(folder / name, trust_remote_code=True, **every_step)
        inputs[name] = load_file(released / "expected.safetensors")["ids"]
    for name, model in models.items():
        model.save_pretrained(folder / name)
    with (folder / "b/out/splat_modeling_saving.py").open("a") as file:
        file.write(EDIT)
    torch.save({name: (auto_for(name).__name__, ids) for name, ids in inputs.items()}, folder / "inputs.pt")
    run_without_package(ALONE, folder)
    return folder, models, inputs, torch.load(folder / "results.pt")


def test_without_the_package_each_kind_loads_generates_and_saves_again(alone):
    folder, models, inputs, results = alone
    for name, model in models.items():
        ids, found = inputs[name], results[name]
        assert_close(found["logits"], torch.stack([model(ids).logits] * 2))
        assert_close(found["trunk"], model.base_model(ids).last_hidden_state)
        assert_close(found["weights"], dict(model.state_dict()), atol=0, rtol=0)
        if model.can_generate():
            assert torch.equal(found["text"], model.generate(ids, max_new_tokens=8, do_sample=False))
            assert torch.equal(found["drafted"], model.generate(ids[:1], max_new_tokens=8, do_sample=False))
        assert found["length"] == model.config.max_position_embeddings
        assert {file.suffix for file in (folder / f"{name}-again").glob("[!.]*")} == {".py", ".json", ".safetensors"}


@pytest.mark.parametrize("kind", KINDS)
def test_a_released_folder_that_is_saved_over_keeps_its_logits_and_its_files(alone, kind):
    folder, _, _, results = alone
    name = kind.replace(" ", "-")
    expected = load_file(RELEASED / name / "expected.safetensors")["logits"]
    assert_close(results[f"released/{name}"]["logits"][1], expected, atol=1e-4, rtol=1e-4)
    assert code_in(folder / "released" / name)["modeling.py"] == "raise SystemError\n"
    assert code_in(folder / "released" / f"{name}-again") == generate_code(kind)


def test_two_folders_of_one_name_each_run_and_save_their_own_code(alone):
    folder, _, _, results = alone
    assert (results["a/out"]["trains"], results["b/out"]["trains"]) == (True, False)
    assert code_in(folder / "a/out-again") == generate_code("converted decoder")
    assert code_in(folder / "b/out-again") == code_in(folder / "b/out") != code_in(folder / "a/out")


@pytest.mark.parametrize("kind", [*KINDS, TABLED])
def test_a_kind_ships_no_other_kinds_code_and_no_downloads(kind, tmp_path):
    build(kind).save_pretrained(tmp_path)
    files = code_in(tmp_path)
    nodes = [node for text in files.values() for node in ast.walk(ast.parse(text))]
    classes = {node.name for node in nodes if isinstance(node, ast.ClassDef)}
    assert ("NativeOptions" in classes, "AttachedOptions" in classes) == ("native" in kind, "converted" in kind)
    assert ("SplatForCausalLM" in classes) == ("decoder" in kind)
    assert ("CausalAttachedAttention" in classes) == ("converted decoder" in kind)
    assert ("EncoderAttachedAttention" in classes) == (kind == "converted encoder")
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    allowed = {"torch", "transformers", "safetensors", *["triton"] * ("native" in kind)}
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names <= allowed
    assert all(name.startswith("splat_") for name in files)
    # No path, however rare, may use a name that was left out.
    lint = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F", tmp_path]
    assert (done := subprocess.run(lint, capture_output=True, text=True)).returncode == 0, done.stdout


def test_a_users_files_outlive_any_save(tmp_path):
    mine = dict.fromkeys(("hub.py", "cache.py", "modeling.py", "splat_tools.py"), "mine = 1\n")
    for name, text in mine.items():
        (tmp_path / name).write_text(text)
    build("native decoder").config.save_pretrained(tmp_path)
    assert code_in(tmp_path) == mine | generate_code("native decoder")
    build("converted decoder").save_pretrained(tmp_path)
    assert code_in(tmp_path) == mine | generate_code("converted decoder")


@pytest.mark.parametrize("edit", [lambda text: text + "mine = 1\n", lambda text: "mine = 1\n"])
def test_a_save_over_edited_code_is_refused_before_anything_is_written(tmp_path, edit):
    tiny_converted().save_pretrained(tmp_path)
    file = tmp_path / "splat_modeling_cache.py"
    file.write_text(edit(file.read_text()))
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=r"overwrite your changes in .*splat_modeling_cache\.py"):
        tiny_converted("gpt2").save_pretrained(tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_temperature_with_no_sampling_is_saved_as_it_is(tmp_path):
    model = tiny_converted()
    model.generation_config.temperature = 0.6
    model.save_pretrained(tmp_path)
    assert type(model.generation_config) is transformers.GenerationConfig
    settings = AutoModelForCausalLM.from_pretrained(tmp_path).generation_config
    assert (settings.temperature, bool(settings.do_sample)) == (0.6, False)
