from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import ModelCard
from loopback_hub import loopback_hub
from markdown_it import MarkdownIt
from tiny import run_without_package, tiny_converted
from workflow import python

from splat_hf.export.card import write_card
from splat_hf.export.hub import table

TOKEN = "hf_" + "madeup" * 6
PUSHED = ("user/model", "user/stock", "user/full", "user/lora")

LOAD = """
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

logits = {}
for name in torch.load("logits.pt"):
    assert len(AutoTokenizer.from_pretrained(name, trust_remote_code=True)) == 259
    model = AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True)
    assert type(model).__module__.startswith("transformers_modules")
    logits[name] = model(torch.arange(3, 43)[None]).logits.detach()
torch.save(logits, "loaded.pt")
"""


@pytest.fixture(scope="module")
def hub(files, tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("hub"), tmp_path_factory.mktemp("source")
    for file in files.llama.iterdir():
        (source / file.name).write_bytes(file.read_bytes())
    (source / "README.md").write_text("---\nbase_model: maker/teacher\nlicense: apache-2.0\n---\n")
    with loopback_hub() as server, pytest.MonkeyPatch.context() as patch:
        server.repos["user/own-card"] = {"README.md": b"---\nlicense: mit\n---\nMy own words.\n"}
        environment = {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HUB_CACHE": str(folder / "cache")}
        environment |= {"HF_HOME": str(folder / "home"), "HF_HUB_OFFLINE": "0", "TRANSFORMERS_OFFLINE": "0"}
        for name, value in (environment | {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}).items():
            patch.setenv(name, value)
        python(Path(__file__).with_name("push_everything.py"), source, files.text, folder)
        run_without_package(LOAD, folder)
    return SimpleNamespace(repos=server.repos, folder=folder)


def card(hub, repo):
    return ModelCard(hub.repos[repo]["README.md"].decode())


def test_every_upload_and_checkpoint_gives_equal_logits_without_the_package(hub):
    expected = torch.load(hub.folder / "logits.pt")
    assert len(expected) == len(PUSHED) + 1
    torch.testing.assert_close(torch.load(hub.folder / "loaded.pt"), expected, atol=0, rtol=0)


@pytest.mark.parametrize("repo", PUSHED)
def test_an_upload_is_complete_and_holds_no_token_path_or_pickle(hub, repo):
    uploaded = hub.repos[repo]
    assert {"README.md", "config.json", "model.safetensors", "modeling_public.py", "tokenizer.json"} <= uploaded.keys()
    for name, content in uploaded.items():
        assert not name.endswith((".bin", ".pt", ".pth"))
        assert "/" not in name
        assert TOKEN.encode() not in content
        assert str(hub.folder.parent).encode() not in content, name


def test_the_callback_adds_code_to_an_upload_during_a_run(hub):
    assert {name for name in hub.repos["user/model"] if name.endswith(".py")} < hub.repos["user/unfinished"].keys()


def test_the_callback_keeps_the_pickled_token_out_of_an_adapters_upload(hub):
    assert TOKEN.encode() in (hub.folder / "adapter" / "training_args.bin").read_bytes()
    assert "adapter_model.safetensors" in hub.repos["user/adapter"]
    assert not [name for name, content in hub.repos["user/adapter"].items() if TOKEN.encode() in content]


def test_a_vision_model_is_pushed_with_its_image_processor(hub):
    assert b"ViTImageProcessor" in hub.repos["user/vision"]["preprocessor_config.json"]


def test_the_token_is_not_left_in_the_checkpoints_of_a_recipe(hub):
    assert not any(TOKEN.encode() in file.read_bytes() for file in (hub.folder / "full").rglob("*.*") if file.is_file())


@pytest.mark.parametrize(("repo", "base"), [("user/full", "user/model"), ("user/lora", "maker/teacher")])
def test_the_card_names_base_licence_recipe_results_and_limits(hub, repo, base):
    found = card(hub, repo)
    assert (found.data.base_model, found.data.license) == (base, "apache-2.0")
    for part in (
        f'from_pretrained("{repo}", trust_remote_code=True)',
        '"max_steps": 2',
        "eval_perplexity",
        "## Limits",
    ):
        assert part in found.text


def test_results_travel_only_with_the_weights_that_they_describe(hub):
    assert "eval_perplexity" in card(hub, "user/same-weights").text
    assert "eval_perplexity" not in card(hub, "user/other-weights").text
    assert "My own words." in card(hub, "user/own-card").text
    assert {"mine", "splat-attention"} <= set(card(hub, "user/model").data.tags)


def test_users_text_stays_text_in_a_card(tmp_path):
    text = "<b>x</b> [a](https://example.com) | _c_ `d`\n```\n# e"
    recipe = {"column": text, "data": tmp_path / "private" / "a.txt", "hub_token": "secret", "note": TOKEN}
    sections = {"Results": table(["label"], [[text], [f"{tmp_path}/private/b.txt"]])}
    write_card(tmp_path, base_model=str(tmp_path), recipe=recipe, sections=sections, model=tiny_converted())
    written = (tmp_path / "README.md").read_text()
    page = MarkdownIt().enable("table").render(ModelCard(written).text)
    assert "<td>&lt;b&gt;x&lt;/b&gt; [a](https://example.com) | _c_ `d` ``` # e</td>" in page
    assert "<td>b.txt</td>" in page
    assert not [part for part in ("<b>", "<a ", "<em>", "<h1>e", "private", "secret", TOKEN) if part in page]
