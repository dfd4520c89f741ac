"""`max_length`: a longer table of learned positions."""

import json
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from tiny import EOS, VOCAB, tiny_converted, tiny_host, tiny_tokenizer, tokens
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from splat_hf import convert
from splat_hf.cli import main
from splat_hf.conversion import extension, logits, report
from splat_hf.conversion.distillation import Distiller
from splat_hf.conversion.teacher import mismatch, outputs
from splat_hf.evaluation import perplexity

AUTOS = dict.fromkeys(["bert", "roberta", "distilbert", "electra"], AutoModel) | {"bart": AutoModelForSeq2SeqLM}
AUTOS |= dict.fromkeys(["gpt2", "opt"], AutoModelForCausalLM)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    file = tmp_path_factory.mktemp("data") / "text.txt"
    file.write_text("".join(bytes(row).decode() + "\n" for row in (tokens(300, 19) % 16 + 97).tolist()))
    return file


@pytest.mark.parametrize("family", AUTOS)
@torch.no_grad()
def test_short_inputs_stay_as_they_were_and_the_new_limit_survives_saving(family, tmp_path):
    host = tiny_host(family, AUTOS[family], max_position_embeddings=300)
    convert(host, window=40, max_length=400).save_pretrained(tmp_path)
    model = AUTOS[family].from_pretrained(tmp_path)
    assert_close(model(tokens(2, 40))[0], host(tokens(2, 40))[0], atol=1e-4, rtol=1e-4)
    assert model(tokens(1, 400))[0].isfinite().all() and host.config.max_position_embeddings == 300
    with pytest.raises(ValueError, match="positions for 400"):
        model(tokens(1, 401))


@torch.no_grad()
def test_each_token_of_a_long_input_has_the_position_at_which_the_teacher_reads_it(monkeypatch):
    monkeypatch.setattr(extension, "CHUNK", 12)
    host, ids = tiny_host("bert", AutoModel, max_position_embeddings=20), tokens(1, 70)
    model = convert(host, window=4, max_length=70)
    chunked = extension.in_chunks(lambda batch: host.embeddings(**batch)[None], {"input_ids": ids}, 20)[0]
    same = torch.isclose(model.embeddings(ids), chunked, atol=1e-5).all(dim=-1)[0]
    assert (~same).nonzero()[:, 0].tolist() == [19, 69]  # the old table's last row, and the closing token


@torch.no_grad()
def test_the_memorys_mass_does_not_grow_with_a_long_row_nor_with_its_padding():
    model = convert(tiny_host("bert", AutoModel, max_position_embeddings=100), window=4, max_length=1600)
    found, live = [], torch.arange(1600) < torch.tensor([[100], [400], [1600]])
    layer = model.encoder.layer[0].attention.self.splat
    layer.register_forward_pre_hook(lambda _, args: found.append(layer.read(*args).mass[:, :, :100]))
    model(tokens(1, 1600).expand(3, -1), live)
    masses = found[0].mean(dim=(1, 2, 3))
    assert_close(masses, masses[:1].expand(3), atol=0, rtol=0.2)


@pytest.mark.parametrize("length", [21, 29, 30, 45])
@torch.no_grad()
def test_a_language_model_that_is_read_in_chunks_predicts_each_token_from_those_before_it(length):
    model, ids = convert(tiny_host("gpt2", max_position_embeddings=20), window=20), tokens(1, length)
    found = extension.in_chunks(partial(outputs, model), {"input_ids": ids}, 20)
    assert found.shape[1] == length
    assert_close(found[:, :19], outputs(model, {"input_ids": ids[:, :19]}))
    assert_close(found[:, 20], outputs(model, {"input_ids": ids[:, 9:21]})[:, -1])


def test_a_sentence_transformer_and_its_tokenizer_follow_and_name_the_limit(text, tmp_path):
    from sentence_transformers import SentenceTransformer

    tiny_host("bert", AutoModel, max_position_embeddings=32).save_pretrained(tmp_path / "bert")
    tiny_tokenizer().save_pretrained(tmp_path / "bert")
    SentenceTransformer(str(tmp_path / "bert"), device="cpu").save(str(tmp_path / "source"), create_model_card=False)
    options = ["--data", str(text), "--window", "4", "--tokens", "6144", "--max-length", "128"]
    main(["convert", str(tmp_path / "source"), str(tmp_path / "out"), *options])
    rows = json.loads((tmp_path / "out" / "conversion.json").read_text())["rows"]
    assert (
        rows["converted"]["token_cosine"]["extended inputs"] > rows["plain window"]["token_cosine"]["extended inputs"]
    )
    model = SentenceTransformer(str(tmp_path / "out"), device="cpu", trust_remote_code=True)
    assert model.max_seq_length == AutoTokenizer.from_pretrained(tmp_path / "out").model_max_length == 128
    source = SentenceTransformer(str(tmp_path / "source"), device="cpu")
    assert_close(*(each.encode("abc", convert_to_tensor=True) for each in (model, source)))
    first, late, beyond = model.encode(["a" * 200, "a" * 120 + "b" * 80, "a" * 128 + "b" * 72], convert_to_tensor=True)
    assert torch.allclose(first, beyond, atol=1e-5) and not torch.allclose(first, late, atol=1e-3)
    model.max_seq_length = 200
    with pytest.raises(ValueError, match="positions for 128"):
        model.encode("a" * 200)


def test_a_decoder_is_distilled_beyond_its_table_and_generates_there(text, tmp_path):
    tiny_host("gpt2", max_position_embeddings=32).save_pretrained(tmp_path / "source")
    tiny_tokenizer().save_pretrained(tmp_path / "source")
    options = ["--data", str(text), "--window", "4", "--slots", "4", "--tokens", "1024", "--max-length", "80"]
    main(["convert", str(tmp_path / "source"), str(tmp_path / "out"), *options])
    rows = json.loads((tmp_path / "out" / "conversion.json").read_text())["rows"]
    assert "80" in rows["teacher"]["perplexity"] and "80" in rows["converted"]["perplexity"]
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert model.generate(tokens(1, 76), max_new_tokens=4, suppress_tokens=[EOS]).shape == (1, 80)


@pytest.mark.parametrize(
    ("family", "cause"), [("llama", "none to extend"), ("vit", "none to extend"), ("bert", "already")]
)
def test_a_length_that_extends_nothing_is_refused(family, cause):
    with pytest.raises(ValueError, match=cause):
        convert(tiny_host(family, AutoModel), max_length=100)


def test_a_host_whose_mask_would_have_length_by_length_entries_is_refused():
    with pytest.raises(ValueError, match="`bias` has length × length"):
        convert(tiny_host("gpt_bigcode", num_key_value_heads=1), max_length=2000)


def test_a_few_tokens_still_distil_for_a_step_and_never_make_a_whole_rows_logits(text, tmp_path, monkeypatch):
    tiny_host("gpt2", max_position_embeddings=32).save_pretrained(tmp_path / "source")
    tiny_tokenizer().save_pretrained(tmp_path / "source")
    for module in (logits, perplexity):
        monkeypatch.setattr(module, "LOGITS_BUDGET", 16 * VOCAB)
    lengths, steps = [], []

    def note(module, args, output):
        if isinstance(module, Distiller):
            steps.append(isinstance(output, dict))
        elif getattr(module, "out_features", None) == VOCAB:
            lengths.append(output.shape[1])

    options = ["--data", str(text), "--window", "4", "--slots", "4", "--tokens", "64", "--max-length", "80"]
    monkeypatch.setattr(report, "fast_matmuls", lambda *args: nullcontext())  # its trial reads up to 256 tokens
    with torch.nn.modules.module.register_module_forward_hook(note):
        main(["convert", str(tmp_path / "source"), str(tmp_path / "out"), *options])
    assert sum(steps) == 1 and max(lengths) == 32


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_the_divergence_in_pieces_has_the_whole_ones_value_and_gradient(family, monkeypatch):
    monkeypatch.setattr(logits, "LOGITS_BUDGET", 7 * VOCAB)
    model, batch, other = tiny_converted(family), {"input_ids": tokens(2, 30)}, {"input_ids": tokens(2, 30, seed=1)}
    weights = [weight for name, weight in model.named_parameters() if ".splat." in name]
    whole = mismatch(outputs(model, batch), outputs(model, other).detach(), batch)
    pieces = logits.divergence(model, logits.head_inputs(model, batch), logits.head_inputs(model, other), 1.0)
    assert_close(*([loss, *torch.autograd.grad(loss, weights)] for loss in (pieces, whole)))


def test_distillation_learns_from_rows_that_fit_the_slots():
    distiller = Distiller(tiny_converted(slots=200), "splat")
    assert distiller(input_ids=tokens(1, 22))["loss"] > 1e-3


@pytest.mark.parametrize(("family", "max_length"), [("gpt2", None), ("electra", None), ("roberta", 100)])
def test_calibrating_again_keeps_the_table_and_the_teachers_limit(family, max_length, text):
    host = tiny_host(family, AUTOS[family], max_position_embeddings=300 if family == "roberta" else 32)
    options = {"data": text, "tokenizer": tiny_tokenizer(), "tokens": 64}
    model = convert(convert(host, window=4, max_length=80), max_length=max_length, **options)
    direct = convert(host, window=4, max_length=max_length or 80, **options)
    assert model.config.splat_chunks == direct.config.splat_chunks
    assert_close(model.state_dict(), direct.state_dict())
