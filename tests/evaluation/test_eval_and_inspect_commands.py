import json

import pytest
import torch
from tiny import tiny_converted, tiny_host, tiny_tokenizer
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSequenceClassification

from splat_hf.cli import main

TEXT = "".join(f"line {index} of a plain text\n" for index in range(40))
COUNTING_METRIC = """
import datasets
import evaluate

class Ones(evaluate.Metric):
    def _info(self):
        features = datasets.Features({name: datasets.Value("int64") for name in ("predictions", "references")})
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references):
        return {"ones": sum(references)}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    labels = {"id2label": {0: "yes", 1: "no"}, "label2id": {"yes": 0, "no": 1}}
    models = {
        "student": tiny_converted("llama", window=4, sinks=1, softmax_layers=[1]),
        "teacher": tiny_host("llama"),
        "gpt2": tiny_host("gpt2"),
        "encoder": tiny_host("bert", AutoModelForMaskedLM),
        "classifier": tiny_host("llama", AutoModelForSequenceClassification, **labels),
    }
    for name, model in models.items():
        model.save_pretrained(folder / name)
        tiny_tokenizer().save_pretrained(folder / name)
    models["student"].save_pretrained(folder / "bare")
    (folder / "text.txt").write_text(TEXT)
    (folder / "rows.csv").write_text("text,label\na,No\nbb,no\nccc,yes\n")
    (folder / "ones").mkdir()
    (folder / "ones" / "ones.py").write_text(COUNTING_METRIC)
    return folder


@pytest.fixture
def command(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)

    def run(line):
        main(line.split())
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in line else printed

    return run


def test_perplexity_by_length_stands_beside_the_teachers(command):
    line = "eval student --teacher teacher --data text.txt --lengths 16 32 --windows 2"
    results, printed = command(line + " --json"), command(line)
    tokens = torch.tensor(tiny_tokenizer()(TEXT).input_ids[:64])
    for role, name in (("model", "student"), ("teacher", "teacher")):
        model = AutoModelForCausalLM.from_pretrained(name)
        for length in (16, 32):
            expected = model(tokens.view(-1, length), labels=tokens.view(-1, length)).loss.exp().item()
            assert results[role]["perplexity"][str(length)] == pytest.approx(expected, rel=1e-5)
            assert f"{expected:.4g}" in printed


def test_recall_covers_each_length_and_depth_and_is_drawn(command, folder):
    line = "eval student --data text.txt --task recall --lengths 90 100 --depths 0 1 --trials 1 --plot r.svg --json"
    assert command(line) == {"model": {"recall": {length: {"0.0": 0, "1.0": 0} for length in ("90", "100")}}}
    assert "depth of the key" in (folder / "r.svg").read_text()


def test_labels_follow_the_models_own_order_and_a_local_metric_runs(command, monkeypatch, tmp_path):
    import evaluate

    monkeypatch.setattr(evaluate.config, "HF_METRICS_CACHE", tmp_path)
    monkeypatch.setattr(evaluate.config, "HF_EVALUATE_OFFLINE", True)
    scores = command("eval classifier --data rows.csv --metric ./ones --json")["model"]
    assert (scores["rows"], scores["ones"]) == (3, 2)


def test_inspect_shows_and_draws_each_splat_layer(command, folder):
    report = command("inspect student --data text.txt --length 64 --json --plot health.png")
    assert report["tokens"] == 64
    assert "1" not in report["layers"]  # it is a softmax layer
    assert 0 < report["layers"]["0"]["splat_share"] < 1
    assert (folder / "health.png").read_bytes().startswith(b"\x89PNG")
    assert "anchor usage" in command("inspect student")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("eval ./nowhere --data text.txt", "No such model folder"),
        ("eval bare --data text.txt", "tokenizer"),
        ("eval student --data text.txt --lengths 5000", "too few for 5000"),
        ("eval gpt2 --data text.txt --lengths 50000", "learned positions"),
        ("eval encoder --data text.txt", "need a causal model"),
        ("eval student --data rows.csv --task classification", "would measure random ones"),
        ("eval student --data text.txt --plot a.doc", "must end in"),
        ("eval student --data text.txt --trials 9", "--trials does nothing without --task recall"),
        ("eval student --data text.txt --task recall --windows 1", "--windows does nothing without --task perplexity"),
        ("eval student --data text.txt --label-column x", "--label-column does nothing without --task classification"),
        ("eval student --data text.txt --lengths 8 --device nonsense", "--device nonsense cannot be used"),
        ("inspect student --split dev", "no effect without --data"),
        ("inspect teacher", "has no splat layers"),
    ],
)
def test_a_request_that_cannot_be_measured_says_why(command, capsys, line, message):
    with pytest.raises(SystemExit):
        command(line)
    assert message in capsys.readouterr().err.splitlines()[-1]
