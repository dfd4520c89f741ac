"""What a default conversion of a text encoder trains, keeps and reports."""

import json

import pytest
import torch
from tiny import tiny_host, tiny_tokenizer, tokens
from transformers import AutoModel

from splat_hf import convert
from splat_hf.cli import main

SIZES = {"window": 8, "length": 48, "tokens": 6144}  # every row of these fits the exact tokens, which are 64


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoder")
    (root / "text.txt").write_text("".join(bytes(row).decode() + "\n" for row in (tokens(300, 19) % 16 + 97).tolist()))
    for part in tiny_host("bert", AutoModel), tiny_tokenizer():
        part.save_pretrained(root / "source")
    options = [f"--{name}={size}" for name, size in SIZES.items()]
    main(["convert", str(root / "source"), str(root / "out"), "--data", str(root / "text.txt"), *options])
    return root


@torch.no_grad()
def test_a_text_within_the_exact_tokens_keeps_its_teachers_embedding(folder):
    model, teacher = (AutoModel.from_pretrained(folder / name) for name in ("out", "source"))
    for length in (5, 64):
        torch.testing.assert_close(model(tokens(2, length))[0], teacher(tokens(2, length))[0])


def test_the_exact_tokens_take_nothing_from_the_fit_of_the_splat_layers(folder):
    options = SIZES | {"data": folder / "text.txt", "tokenizer": tiny_tokenizer()}
    usual, without = (convert(tiny_host("bert", AutoModel), exact_tokens=n, **options) for n in (None, 0))
    torch.testing.assert_close(usual.state_dict(), without.state_dict())
    assert usual.encoder.layer[0].attention.self.splat.exact_tokens == 64


def test_the_report_measures_the_splat_layers_and_says_so(folder):
    rows = json.loads((folder / "out" / "conversion.json").read_text())["rows"]
    ours, window = (rows[name]["token_cosine"]["long inputs"] for name in ("converted", "plain window"))
    assert window < ours < 0.9999
    assert "up to 64 tokens gets the host's own attention" in (folder / "out" / "README.md").read_text()
