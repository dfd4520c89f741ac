"""The manual's code runs as it is written, its commands parse, and its links lead somewhere."""

import argparse
import doctest
import importlib
import random
import re
import shlex
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from tiny import tiny_converted, tiny_host, tiny_tokenizer, tokens
from transformers import Trainer, TrainingArguments

from splat_hf.cli import COMMANDS, main

ROOT = Path(__file__).parents[1]
PAGES = {str(page.relative_to(ROOT)): page.read_text("utf-8") for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
PAGES = dict(sorted(PAGES.items()))
WITH_EXAMPLES = sorted(
    ".".join(file.relative_to(ROOT).with_suffix("").parts)
    for file in ROOT.glob("splat_hf/**/*.py")
    if re.search(r"^ *>>> ", file.read_text("utf-8"), re.MULTILINE)
)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


def commands(page):
    lines = [line for block in blocks(page, "bash") for line in block.replace("\\\n", " ").splitlines()]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("splat-hf ")]


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A current folder that holds what the manual names. A folder of a Hub model's name stands in for that model."""
    monkeypatch.chdir(tmp_path)
    teacher = tiny_host(num_hidden_layers=6, hidden_size=16, num_attention_heads=2, num_key_value_heads=1)
    for name, model in {"HuggingFaceTB/SmolLM2-135M": teacher, "you/my-splat": tiny_converted()}.items():
        model.save_pretrained(name)
        tiny_tokenizer().save_pretrained(name)
    Path("train.txt").write_text("".join(random.Random(0).choices("abcdefg \n", k=12_000)))
    Path("reviews.csv").write_text("title,body\nA film,It was long.\n")
    Path("pairs.csv").write_text("sentence1,sentence2,score\nA dog runs.,A dog is running.,3.8\n")
    square = (512, 512)
    both_sides = dict.fromkeys(("codebook", "w_a.weight", "w_v.weight", "w_o.weight"), square)
    both_sides |= {"w_v.bias": (512,), "w_o.bias": (512,)}
    parts = {"addr.codebook": (64, 128), "q.weight": (128, 512), "k.weight": (128, 512)}
    causal = {f"consts.{index}.{name}": shape for index in range(4) for name, shape in parts.items()}
    causal |= {"v.weight": square, "o.weight": square}
    for name, shapes in {"splat_attention": both_sides, "causal_hub": causal}.items():
        save_file({key: torch.randn(shape) for key, shape in shapes.items()}, f"{name}.safetensors")


def readers_own(page):
    """The objects that a page asks its reader to bring."""
    if page not in ("docs/training.md", "docs/hub.md"):
        return {}
    model, args = tiny_converted(), TrainingArguments("run", max_steps=2, use_cpu=True, report_to="none")
    if page == "docs/hub.md":
        return {"trainer": Trainer(model, args)}
    return {"model": model, "args": args, "rows": [{"input_ids": row, "labels": row} for row in tokens(8, 24)]}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_a_pages_python_runs(page, workspace):
    names = readers_own(page)
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), names)
    if page == "README.md":
        assert names["model"].config.splat_layers and names["output"].shape[1] > len("The lighthouse")


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_a_modules_docstring_examples_run(name, workspace):
    failed, attempted = doctest.testmod(importlib.import_module(name), extraglobs={"torch": torch})
    assert attempted and not failed


class Parsed(Exception):
    pass


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_a_pages_commands_have_only_options_that_exist(page, monkeypatch):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, argv):
        parsed = parse(parser, argv)
        # `train` first parses an empty list, to learn its defaults.
        if parser.prog != "splat-hf" and (argv or parser.prog != "splat-hf train"):
            raise Parsed
        return parsed

    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    for argv in commands(page):
        with pytest.raises(Parsed):
            main(argv)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_a_place_in_the_manual(command, capsys):
    with pytest.raises(SystemExit) as ending:
        main([command, "--help"])
    assert ending.value.code == 0 and f"usage: splat-hf {command}" in capsys.readouterr().out
    assert any(argv[0] == command for page in PAGES for argv in commands(page))


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_lead_to_files_and_headings(page):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        file = (ROOT / page).parent / target if target else ROOT / page
        assert file.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-").lower() for title in titles]
