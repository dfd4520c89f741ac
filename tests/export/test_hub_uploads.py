import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import ModelCard, ModelCardData
from loopback_hub import loopback_hub
from markdown_it import MarkdownIt
from tiny import liven, run_without_package, tiny_converted, tiny_host
from workflow import python

from splat_hf import convert
from splat_hf.export.card import STOCK_DESCRIPTION, write_card
from splat_hf.export.hub import table

TOKEN = "hf_" + "madeup" * 6
LINK = "https://example.com/licence"
PUSHED = ("user/model", "user/stock", "user/full", "user/lora")

FAILING = {"user/interrupted", "user/adapter", "user/causal_lm", "user/with_trl"}
LOCAL_ADAPTERS = {"user/local-base", "user/local-run", "user/injected", "user/alone"}
FILLED = ModelCard.from_template(
    ModelCardData(license="mit"), model_description=STOCK_DESCRIPTION, developers="Someone"
).content.encode()

LOAD = """
import os
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

logits = {}
for name in torch.load("logits.pt"):
    assert len(AutoTokenizer.from_pretrained(name, trust_remote_code=True)) == 259
    model = AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True)
    assert type(model).__module__.startswith("transformers_modules")
    logits[name] = model(torch.arange(3, 43)[None]).logits.detach()
torch.save(logits, "loaded.pt")

model = AutoModelForCausalLM.from_pretrained("user/stale", trust_remote_code=True)
model.push_to_hub("user/same-weights")
model.get_input_embeddings().weight.data += 1
model.push_to_hub("user/stale")
again = AutoModelForCausalLM.from_pretrained("user/stale", trust_remote_code=True)
torch.testing.assert_close(again.state_dict(), model.state_dict())

for part in (model, model.config):
    with pytest.raises(ValueError, match="overwrite the changes in user/edited-code's splat_modeling_cache"):
        part.push_to_hub("user/edited-code")

model = AutoModelForCausalLM.from_pretrained(os.path.abspath("full"), trust_remote_code=True)
settings = {"use_cpu": True, "report_to": "none", "max_steps": 1, "save_steps": 1, "push_to_hub": True}
rows = [{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}]
Trainer(model, TrainingArguments("unfinished-alone", **settings), train_dataset=rows).train()
AutoModelForCausalLM.from_pretrained("user/unfinished-alone", trust_remote_code=True)

publish = {"push_to_hub": True, "hub_model_id": "user/alone", "hub_token": os.environ["HF_TOKEN"]}
args = TrainingArguments("alone", use_cpu=True, report_to="none", **publish)
Trainer(get_peft_model(model, LoraConfig(target_modules=["q_proj"])), args).push_to_hub()
"""


@pytest.fixture(scope="module")
def hub(files, tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("hub"), tmp_path_factory.mktemp("source")
    for file in files.llama.iterdir():
        (source / file.name).write_bytes(file.read_bytes())
    (source / "README.md").write_text(
        f"---\nbase_model: maker/teacher\nlicense: apache-2.0\nlicense_link: {LINK}\n---\n"
    )
    with loopback_hub() as server, pytest.MonkeyPatch.context() as patch:
        server.repos["user/own-card"] = {"README.md": b"---\nlicense: mit\n---\nMy own words.\n", "hub.py": b"mine = 1"}
        server.repos["user/filled-card"] = {"README.md": FILLED}
        server.repos["user/licence-only"] = {"README.md": b"---\nlicense: mit\n---\n"}
        server.fail_once |= FAILING
        environment = {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HUB_CACHE": str(folder / "cache")}
        environment |= {"HF_HOME": str(folder / "home"), "HF_HUB_OFFLINE": "0", "TRANSFORMERS_OFFLINE": "0"}
        for name, value in (environment | {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}).items():
            patch.setenv(name, value)
        python(Path(__file__).with_name("push_everything.py"), source, files.text, folder)
        run_without_package(LOAD, folder)
    assert not server.fail_once
    return SimpleNamespace(repos=server.repos, history=server.history, folder=folder)


def card(hub, repo):
    return ModelCard(hub.repos[repo]["README.md"].decode())


def test_every_upload_and_checkpoint_gives_equal_logits_without_the_package(hub):
    expected = torch.load(hub.folder / "logits.pt")
    assert len(expected) == len(PUSHED) + 3
    torch.testing.assert_close(torch.load(hub.folder / "loaded.pt"), expected, atol=0, rtol=0)


@pytest.mark.parametrize("repo", PUSHED)
def test_an_upload_is_complete_and_holds_no_token_path_or_pickle(hub, repo):
    uploaded = hub.repos[repo]
    assert {
        "README.md",
        "config.json",
        "model.safetensors",
        "splat_modeling_public.py",
        "tokenizer.json",
    } <= uploaded.keys()
    for name, content in uploaded.items():
        assert not name.endswith((".bin", ".pt", ".pth"))
        assert "/" not in name
        assert TOKEN.encode() not in content
        assert str(hub.folder.parent).encode() not in content, name


@pytest.mark.parametrize("repo", ["user/unfinished", "user/unfinished-alone", "user/with-callback"])
def test_an_upload_during_a_run_carries_the_code(hub, repo):
    assert {name for name in hub.repos["user/model"] if name.endswith(".py")} < hub.repos[repo].keys()


def test_the_callback_adds_the_code_to_the_output_folder(hub):
    assert (hub.folder / "with-callback" / "splat_modeling_public.py").is_file()


def test_no_upload_holds_the_token_or_a_local_path_even_after_a_failed_commit(hub):
    assert {repo for repo, _, _ in hub.history} >= FAILING | LOCAL_ADAPTERS
    assert "last-checkpoint/trainer_state.json" in hub.repos["user/local-run"]
    for secret in (TOKEN, str(hub.folder.parent)):
        assert not [(repo, name) for repo, name, content in hub.history if secret.encode() in content]


def test_an_uploaded_adapter_names_only_a_base_on_the_hub_and_a_saved_one_keeps_its_folder(hub):
    def base(settings):
        return json.loads(settings)["base_model_name_or_path"]

    assert base(hub.repos["user/adapter"]["adapter_config.json"]) == "user/model"
    assert {base(hub.repos[repo]["adapter_config.json"]) for repo in LOCAL_ADAPTERS} == {None}
    assert Path(base((hub.folder / "local-run" / "adapter_config.json").read_text())).is_dir()


def test_trainer_replaces_only_a_card_that_nobody_has_edited(hub):
    assert "# second" in card(hub, "user/trainer-twice").text
    assert card(hub, "user/trainer-twice").data.license == "apache-2.0"
    assert "My own words." in card(hub, "user/trainer-edited").text
    assert b"notes.txt" in hub.repos["user/trainer-edited"][".gitignore"]


def test_a_fresh_conversion_is_pushed_with_its_teachers_tokenizer_and_licence(hub):
    found = card(hub, "user/fresh")
    assert "tokenizer.json" in hub.repos["user/fresh"]
    assert b'"edited"' in hub.repos["user/fresh"]["tokenizer_config.json"]  # a second push has kept it
    assert found.data.license == "mit"
    assert "untrained" in found.text and "No scorer" in found.text and "own words" not in found.text


def test_a_vision_model_is_pushed_with_its_image_processor(hub):
    assert b"ViTImageProcessor" in hub.repos["user/vision"]["preprocessor_config.json"]


def test_the_token_is_not_left_in_the_checkpoints_of_a_recipe(hub):
    assert not any(TOKEN.encode() in file.read_bytes() for file in (hub.folder / "full").rglob("*.*") if file.is_file())


@pytest.mark.parametrize(("repo", "base"), [("user/full", "user/model"), ("user/lora", "maker/teacher")])
def test_the_card_names_base_licence_recipe_results_and_limits(hub, repo, base):
    found = card(hub, repo)
    assert (found.data.base_model, found.data.license, found.data["license_link"]) == (base, "apache-2.0", LINK)
    for part in (
        f'from_pretrained("{repo}", trust_remote_code=True)',
        '"max_steps": 2',
        "eval_perplexity",
        "## Limits",
    ):
        assert part in found.text


def test_results_travel_only_with_the_weights_and_config_that_they_describe(hub):
    for name in ("same-weights", "round-trip", "by-list"):
        assert "eval_perplexity" in card(hub, f"user/{name}").text
        assert f'from_pretrained("user/{name}"' in card(hub, f"user/{name}").text
    for name in ("other-weights", "other-window", "tuned-in-place", "edited-card", "stale"):
        assert "eval_perplexity" not in card(hub, f"user/{name}").text
    assert {"mine", "splat-attention"} <= set(card(hub, "user/model").data.tags)


@pytest.mark.parametrize("repo", ["user/round-trip", "user/tuned-in-place"])
def test_a_model_that_is_pushed_back_keeps_its_base(hub, repo):
    found = card(hub, repo)
    assert (found.data.base_model, found.data["license_link"]) == ("user/model", LINK)
    assert "Base model: user/model" in found.text


def test_a_push_keeps_what_a_person_wrote(hub):
    assert hub.repos["user/own-card"]["hub.py"] == b"mine = 1"
    assert hub.repos["user/edited-code"]["splat_modeling_cache.py"].endswith(b"mine = 1\n")
    assert card(hub, "user/filled-card").text == ModelCard(FILLED.decode()).text
    for name in ("own-card", "edited-card"):
        assert "My own words." in card(hub, f"user/{name}").text
    for name in ("own-card", "edited-card", "filled-card", "licence-only"):
        assert card(hub, f"user/{name}").data.license == "mit"
    assert "## Limits" in card(hub, "user/licence-only").text
    assert "eval_perplexity" in (hub.folder / "full" / "README.md").read_text()


def test_only_a_tokenizer_that_fits_the_weights_is_pushed(hub):
    assert "tokenizer.json" not in hub.repos["user/resized"]
    assert b"<new>" in hub.repos["user/added-token"]["tokenizer.json"]


@pytest.mark.parametrize(
    ("family", "softmax_layers", "untrained"), [("llama", [], False), ("llama", [0, 2], True), ("gpt2", [], False)]
)
def test_a_card_says_what_is_untrained_and_what_limits_the_length(tmp_path, family, softmax_layers, untrained):
    model = convert(tiny_host(family), softmax_layers=softmax_layers)
    if not untrained:
        liven(model)
    model.save_pretrained(tmp_path)
    write_card(tmp_path, base_model=None, recipe={}, sections={}, model=model)
    text = (tmp_path / "README.md").read_text()
    assert ("untrained" in text) == untrained
    assert ("keep full attention" in text) == ("attention: 0, 2." in text) == bool(softmax_layers)
    assert ("limits an input to 1,024 tokens" in text) == (family == "gpt2")


def test_users_text_stays_text_in_a_card(tmp_path):
    text = "<b>x</b> [a](https://example.com) | _c_ `d`\n```\n# e"
    recipe = {"column": text, "data": tmp_path / "private" / "a.txt", "hub_token": "secret", "note": TOKEN}
    sections = {"Results": table(["label"], [[text], [f"{tmp_path}/private/b.txt"]])}
    (model := tiny_converted()).save_pretrained(tmp_path)
    write_card(tmp_path, base_model=str(tmp_path), recipe=recipe, sections=sections, model=model)
    written = (tmp_path / "README.md").read_text()
    page = MarkdownIt().enable("table").render(ModelCard(written).text)
    assert "<td>&lt;b&gt;x&lt;/b&gt; [a](https://example.com) | _c_ `d` ``` # e</td>" in page
    assert "<td>b.txt</td>" in page
    assert not [part for part in ("<b>", "<a ", "<em>", "<h1>e", "private", "secret", TOKEN) if part in page]
