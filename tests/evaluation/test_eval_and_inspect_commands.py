import json
import os
import shutil

import pytest
import torch
from tiny import MASK, liven, tiny_converted, tiny_host, tiny_tokenizer
from tokenizers.processors import TemplateProcessing
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSequenceClassification

from splat_hf.cli import main
from splat_hf.conversion.attach import attach
from splat_hf.evaluation import scoring

TEXT = "".join(f"line {index} of a plain text\n" for index in range(40))
SHARES = [[1, 3], [2, 2], [2, 2]]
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
        "slotted": liven(attach(tiny_host(), window=4, sinks=1, slots=200, slot_shares=SHARES, calibrated=True)),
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
    (folder / "more.csv").write_text("text,label\ndddd,no\n")
    shutil.copytree(folder / "teacher", folder / "cut")
    os.truncate(folder / "cut" / "model.safetensors", 9000)
    wider = tiny_tokenizer()
    wider.add_tokens(["plain"])
    wider.save_pretrained(folder / "wider")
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


def losses(name, windows):
    logits = AutoModelForCausalLM.from_pretrained(name)(windows).logits
    return cross_entropy(logits[:, :-1].mT, windows[:, 1:], reduction="none")


def test_perplexity_by_position_cuts_the_longest_windows_into_bands(command, folder):
    line = "eval student --data text.txt --task position --task perplexity --length 8 --length 17 --windows 2 --bands 2"
    scores, tokens = command(line + " --json")["model"], torch.tensor(tiny_tokenizer()(TEXT).input_ids[:34])
    first, second = losses("student", tokens.view(2, 17)).view(2, 2, 8).mean((0, 2)).exp().tolist()
    assert scores["position"] == pytest.approx({"9": first, "17": second}, rel=1e-5)
    short = torch.cat([losses("student", window[None])[0] for window in tokens.split(8)])  # the last has two tokens
    assert scores["perplexity"]["8"] == pytest.approx(short.mean().exp().item(), rel=1e-5)
    assert "tokens 10 to 17" in command(line + " --plot p.svg") and "last position" in (folder / "p.svg").read_text()


def test_every_window_opens_as_the_tokenizer_opens_a_text(command, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.bos_token = "<mask>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<mask> $A", special_tokens=[("<mask>", MASK)])
    tokenizer.save_pretrained(tmp_path)
    windows = torch.tensor(tokenizer(TEXT).input_ids[:32]).view(2, 16).index_fill(1, torch.tensor(0), MASK)
    scores = command(f"eval teacher --data text.txt --tokenizer {tmp_path} --length 16 --windows 2 --json")["model"]
    assert scores["perplexity"]["16"] == pytest.approx(losses("teacher", windows).mean().exp().item(), rel=1e-5)


@pytest.mark.parametrize("data", ["--data {0}/a.txt --data {0}/b.txt", "--data {0} --split train"])
def test_every_source_and_file_is_read(command, tmp_path, data):
    texts = {"a.txt": TEXT, "b.txt": TEXT.upper()}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    windows = torch.tensor([tiny_tokenizer()(text).input_ids[:16] for text in texts.values()])
    scores = command(f"eval teacher {data.format(tmp_path)} --length 16 --windows 2 --json")["model"]
    assert scores["perplexity"]["16"] == pytest.approx(losses("teacher", windows).mean().exp().item(), rel=1e-5)


def test_recall_covers_each_length_and_depth_and_is_drawn(command, folder):
    line = "eval student --data text.txt --task recall --lengths 110 120 --depths 0 1 --trials 1 --plot r.svg --json"
    assert command(line) == {"model": {"recall": {length: {"0.0": 0, "1.0": 0} for length in ("110", "120")}}}
    assert "depth of the key" in (folder / "r.svg").read_text()


def test_recall_plants_several_keys_of_each_kind_in_a_prompt(command, monkeypatch):
    prompts = []

    def finds_late_words(model, tokenizer, filler, length, depths, kind, seed):
        prompts.append((kind, depths, seed))
        return [kind == "words" and depth > 0.4 for depth in depths]

    monkeypatch.setattr(scoring, "needle_recall", finds_late_words)
    line = "eval student --data text.txt --task recall --length 99 --depths 0 0.5 --depths 1"
    line += " --needles words code --keys 2"
    assert command(line + " --json")["model"] == {
        "recall_words": {"99": {"0.0": 0, "0.5": 1, "1.0": 1}},
        "recall_code": {"99": {"0.0": 0, "0.5": 0, "1.0": 0}},
    }
    assert prompts[:3] == [("words", [0, 0.5], 0), ("words", [1, 0], 1), ("words", [0.5, 1], 2)] and len(prompts) == 6
    assert "recall of words at 99 tokens, depth 0.5" in command(line)


def test_labels_follow_the_models_own_order_and_a_local_metric_runs(command, monkeypatch, tmp_path):
    import evaluate

    monkeypatch.setattr(evaluate.config, "HF_METRICS_CACHE", tmp_path)
    monkeypatch.setattr(evaluate.config, "HF_EVALUATE_OFFLINE", True)
    scores = command("eval classifier --data rows.csv --data more.csv --metric ./ones --json")["model"]
    assert (scores["rows"], scores["ones"]) == (4, 3)


def test_inspect_shows_and_draws_each_splat_layer(command, folder):
    report = command("inspect student --data text.txt --length 64 --json --plot health.png")
    assert report["tokens"] == 64
    assert "1" not in report["layers"]  # it is a softmax layer
    assert 0 < report["layers"]["0"]["splat_share"] < 1
    assert (folder / "health.png").read_bytes().startswith(b"\x89PNG")
    assert "anchor usage" in command("inspect student")


def test_slots_set_the_models_budget_and_leave_the_teacher(command):
    line = "eval slotted --teacher teacher --data text.txt --length 64 --windows 1 --json"
    ample, few = (command(line + option) for option in ("", " --slots 2"))
    tokens = torch.tensor([tiny_tokenizer()(TEXT).input_ids[:64]])
    expected = AutoModelForCausalLM.from_pretrained("slotted", slots=2)(tokens, labels=tokens).loss.exp().item()
    assert few["model"]["perplexity"]["64"] == pytest.approx(expected, rel=1e-5)
    assert ample["model"]["perplexity"] == pytest.approx(few["teacher"]["perplexity"], rel=1e-4)
    assert few["model"]["perplexity"] != pytest.approx(few["teacher"]["perplexity"], rel=1e-3)


def test_inspect_lists_each_heads_slots_and_the_tokens_in_them(command):
    line = "inspect slotted --data text.txt --length 60 --slots 4 --head 0,0 --head 0,1"
    report = command(line + " --json")
    assert report["slots"] == {"0": [2, 6], "1": [4, 4], "2": [4, 4]}
    assert {head: len(kept) for head, kept in report["kept"].items()} == {"0,0": 2, "0,1": 6}
    assert all(1 <= int(at) < 56 and TEXT[int(at)] == token for at, token in report["kept"]["0,1"].items())
    assert "Head 0,1 keeps 6" in command(line)


def test_inspects_default_input_overflows_the_slots_and_a_shorter_one_says_so(command):
    report = command("inspect slotted --json")
    assert report["tokens"] == 800 and all(len(layer) == 5 for layer in report["layers"].values())
    printed = command("inspect slotted --data text.txt --length 20 --head 1,0 --plot short.svg")
    assert "Raise --length" in printed and f"1  {TEXT[1:16]!r}" in printed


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
        ("eval cut --data text.txt --length 8", "cut/model.safetensors"),
        ("eval student --data text.txt --teacher teacher --teacher gpt2", "--teacher is given twice"),
        ("eval student --data text.txt --lengths 10000000", "at most 4,194,304"),
        ("eval student --data text.txt --windows 1000000", "At most 134,217,728 tokens"),
        ("eval student --data text.txt --task recall --trials 1000000000", "--trials must be from 1 to 10,000"),
        ("eval student --data text.txt --task recall --length 200 --keys 9", "9 key(s) needs at least"),
        ("eval teacher --data text.txt --length 8 --slots 4", "--slots is for converted decoders"),
        ("eval student --data text.txt --length 32 --tokenizer wider", "beyond the model's vocabulary"),
        ("inspect student --data text.txt --tokenizer wider", "beyond the model's vocabulary"),
        ("inspect student --tokenizer a --tokenizer b", "--tokenizer is given twice"),
        ("inspect student --length 10000000", "at most 4,194,304"),
        ("inspect student --head 1,0", "no head 1,0"),
        ("inspect student --split dev", "no effect without --data"),
        ("inspect teacher", "has no splat layers"),
    ],
)
def test_a_request_that_cannot_be_measured_says_why(command, capsys, line, message):
    with pytest.raises(SystemExit):
        command(line)
    assert message in capsys.readouterr().err.splitlines()[-1]
