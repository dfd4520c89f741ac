"""`seq2seq`, in `train` and `eval`."""

import json

import pytest
import torch
from tiny import tiny_converted, tiny_host, tiny_tokenizer
from transformers import AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq, AutoModelForTokenClassification
from workflow import ROOT, changed, run, sentences

from splat_hf.cli import main
from splat_hf.evaluation.health import effective_rank, measure_health
from splat_hf.evaluation.metrics import text_metrics

RECIPE = ROOT / "examples" / "recipes" / "seq2seq.yaml"
ROWS = [{"source": text, "target": ("no, poor film", "yes! a hit")[label]} for text, label in sentences(8)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("seq2seq"), tiny_tokenizer()
    tokenizer.padding_side = "left"
    models = {
        "t5": tiny_converted("t5", AutoModelForSeq2SeqLM, tiny_host("t5", AutoModelForSeq2SeqLM, dropout_rate=0.0)),
        "bart": tiny_converted("bart", AutoModelForSeq2SeqLM, tiny_host("bart", AutoModelForSeq2SeqLM, dropout=0.0)),
        "plain": tiny_host("bart", AutoModelForSeq2SeqLM),
        "whisper": tiny_host("whisper", AutoModelForSpeechSeq2Seq),
        "llama": tiny_host(),
    }
    for name, model in models.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    return folder


def test_the_recipe_learns_to_write_its_targets_and_eval_agrees(folder, tmp_path, capsys):
    data = folder / "rows.jsonl"
    options = {"data": data, "eval_data": data, "max_steps": 30, "learning_rate": 1e-2, "max_length": 40}
    results = run(tmp_path, RECIPE, model=folder / "bart", per_device_train_batch_size=8, **options)
    capsys.readouterr()
    main(["eval", str(tmp_path), "--teacher", str(folder / "plain"), "--data", str(data), "--length", "40", "--json"])
    scores = json.loads(capsys.readouterr().out)
    perplexity = pytest.approx(results["eval_perplexity"], rel=1e-4)
    assert scores["model"] == {"rows": 8, "target_perplexity": perplexity, "exact_match": 1.0, "rouge_l": 1.0}
    assert scores["teacher"]["exact_match"] == 0


@pytest.mark.parametrize(("family", "tune"), [("t5", "splat"), ("bart", "lora")])
def test_the_loss_is_that_of_the_targets_and_only_what_is_named_learns(folder, tmp_path, family, tune):
    options = {"data": folder / "rows.jsonl", "max_steps": 1, "per_device_train_batch_size": 8, "max_length": 40}
    options |= {"label_smoothing_factor": 1e-9} if family == "bart" else {}  # Trainer then withholds the labels
    loss = run(tmp_path, task="seq2seq", model=folder / family, tune=tune, scale_budget=False, **options)["train_loss"]
    model, tokenizer, losses = AutoModelForSeq2SeqLM.from_pretrained(folder / family), tiny_tokenizer(), []
    for row in ROWS:
        source, target = (torch.tensor([tokenizer.encode(text)]) for text in (row["source"], f"{row['target']}<eos>"))
        losses += [model(source, labels=target).loss.item()] * target.shape[1]
    assert loss == pytest.approx(sum(losses) / len(losses), rel=1e-4)
    names = changed(folder / family, tmp_path)
    for side in ("encoder", "decoder"):
        assert {".splat." in name for name in names if f"{side}." in name} == {True, tune == "splat"}
    assert not any("shared" in name or "norm" in name for name in names if ".splat." not in name)


def test_health_reads_each_layer_in_its_own_stack(folder, capsys):
    model = AutoModelForSeq2SeqLM.from_pretrained(folder / "t5")
    batch = {"input_ids": torch.arange(30)[None], "labels": torch.arange(20)[None]}
    output, health = model(**batch, output_hidden_states=True), measure_health(model, batch)
    states = [*output.decoder_hidden_states[1:], *output.encoder_hidden_states[1:]]
    ranks = {index: effective_rank(states[index][0].detach()) for index in model.config.splat_layers}
    assert {index: layer["effective_rank"] for index, layer in health.layers.items()} == pytest.approx(ranks, rel=1e-4)
    main(["inspect", str(folder / "t5"), "--length", "30", "--json"])
    assert set(json.loads(capsys.readouterr().out)["layers"]) == {"0", "2", "3", "4"}


def test_t5_learns_tags_with_its_converted_encoder_alone(folder, tmp_path):
    (data := tmp_path / "tags.jsonl").write_text(json.dumps({"tokens": ["Ada", "left", "London"], "tags": [*"POL"]}))
    run(tmp_path / "out", task="token_classification", model=folder / "t5", data=data, max_steps=1, learning_rate=1e-9)
    got = AutoModelForTokenClassification.from_pretrained(tmp_path / "out").transformer
    want, ids = AutoModelForSeq2SeqLM.from_pretrained(folder / "t5").encoder, torch.arange(30)[None]
    torch.testing.assert_close(got(ids)[0], want(ids)[0])


@pytest.mark.parametrize(
    ("model", "task", "message"),
    [
        ("plain", "causal_lm", "is an encoder-decoder.* Use --task seq2seq"),
        ("llama", "seq2seq", "needs an encoder-decoder"),
        ("whisper", "seq2seq", "from text to text"),
    ],
)
def test_a_model_of_another_shape_is_refused(folder, tmp_path, model, task, message):
    with pytest.raises(ValueError, match=message):
        run(tmp_path, task=task, model=folder / model, data=folder / "rows.jsonl", column="source")


def test_texts_score_as_worked_by_hand():
    cases = [("the cat sat down", "The dog, the cat lay down"), ("a  b", "a b"), ("", "a"), ("b a a", "a a b")]
    scores = text_metrics(*map(list, zip(*cases, strict=True)))
    assert scores == pytest.approx({"exact_match": 1 / 4, "rouge_l": (6 / 10 + 1 + 0 + 4 / 6) / 4})
