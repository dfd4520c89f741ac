"""`splat-hf study`: its data, its pairing of arms, its statistics and its file of runs."""

import json
import math
import random
from pathlib import Path

import pytest
import torch
from tiny import tiny_host, tiny_tokenizer
from transformers import AutoModel

from splat_hf.cli import main
from splat_hf.lab.studies import causal, ladder
from splat_hf.lab.studies.fit import fit
from splat_hf.lab.studies.report import markdown_table, paired_difference
from splat_hf.lab.studies.results import matching, read_rows

LADDER = "ladder --data text.txt --teacher teacher --steps 2"


@pytest.fixture
def study(tmp_path, monkeypatch):
    """Runs the command in a folder with a tiny teacher and 600 sentences, and returns the stored runs."""
    monkeypatch.chdir(tmp_path)
    tiny_host("bert", AutoModel).save_pretrained("teacher")
    tiny_tokenizer().save_pretrained("teacher")
    generator = random.Random(0)
    lines = ["".join(generator.choices("abcdefgh", k=generator.randint(12, 30))) for _ in range(600)]
    Path("text.txt").write_text("\n".join(lines) + "\n")

    def run(options):
        main(["study", "--results", "runs/mine.jsonl", *options.split()])
        stored = Path("runs/mine.jsonl").read_text()
        return [json.loads(line) for line in stored.splitlines()]

    return run


def test_every_arm_of_the_ladder_trains_and_differs_from_the_others(study, capsys):
    rows = study(f"{LADDER} --seeds 0 --plot ladder.png")
    assert [row["arm"] for row in rows] == list(ladder.ARMS)
    assert len({row["measures"]["cosine"] for row in rows}) == len(rows)
    printed = capsys.readouterr().out
    assert all(arm.label in printed for arm in ladder.ARMS.values())
    assert Path("ladder.png").read_bytes().startswith(b"\x89PNG")


def test_a_causal_run_measures_recall_and_bytes(study, monkeypatch):
    monkeypatch.setattr(causal, "RECALL_ROWS", 4)
    rows = study("causal --data text.txt --steps 2 --seeds 0")
    assert len({row["measures"]["bits"] for row in rows}) == len(causal.ARMS)
    sizes = [row["measures"]["parameters"] for row in rows]
    assert max(sizes) < 1.03 * min(sizes)
    for row in rows:
        assert row["measures"].keys() == causal.CAUSAL.measures.keys()
        assert 3 < row["measures"]["bits"] < 8.2 and row["measures"]["recall"] < 0.1  # between the text's and chance


def test_a_study_resumes_keeps_other_settings_apart_and_repeats_exactly(study, capsys):
    first = study(f"{LADDER} --arms softmax --seeds 0")
    second = study(f"{LADDER} --arms softmax rotary --seeds 0 1")
    assert second[:1] == first and len(second) == 4
    assert study(f"{LADDER} --arms softmax --seeds 0 --validation")[4]["measures"] != first[0]["measures"]
    capsys.readouterr()
    assert len(study("ladder --teacher teacher --steps 2 --report")) == 5
    assert "The 4 runs took" in capsys.readouterr().out
    Path("runs/mine.jsonl").unlink()
    assert study(f"{LADDER} --arms rotary --seeds 1")[0]["measures"] == second[3]["measures"]


def test_without_results_a_study_prints_its_table_and_writes_nothing(study, capsys):
    before = set(Path().rglob("*"))
    main(["study", *LADDER.split(), "--arms", "softmax", "--seeds", "0", "1"])
    assert "The 2 runs took" in capsys.readouterr().out and set(Path().rglob("*")) == before


def test_a_messy_copy_of_the_sentences_gives_the_same_run(study):
    clean = study(f"{LADDER} --arms softmax --seeds 0")[0]
    lines = Path("text.txt").read_text().splitlines()
    Path("runs/mine.jsonl").unlink()
    Path("text.txt").write_bytes(("\ufeff" + " \r\n\r\n".join([*lines, *lines[:9]])).encode())
    assert study(f"{LADDER} --arms softmax --seeds 0")[0]["measures"] == clean["measures"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("ladder", "Give --data"),
        (f"{LADDER} --arms soft", "no arm 'soft'"),
        (f"{LADDER} --steps 0", "must be positive"),
        (f"{LADDER} --plot plot.doc", "must end in"),
        (f"{LADDER} --results text.txt", "line 1 is not a run"),
        (f"{LADDER} --report", "no effect with --report"),
        ("ladder --data short.txt --teacher teacher", "100 different sentences"),
        ("causal --data short.txt", "11,264 bytes"),
        ("causal --data text.txt --teacher teacher", "no effect outside"),
        ("causal --report", "no stored runs"),
    ],
)
def test_bad_input_is_named_and_leaves_no_file(study, options, cause, capsys):
    Path("short.txt").write_text("Only this.\n")
    with pytest.raises(SystemExit):
        study(options)
    assert cause in capsys.readouterr().err and not list(Path().rglob("*.jsonl"))


def test_an_arm_whose_definition_changed_is_run_again(study, monkeypatch, capsys):
    study(f"{LADDER} --arms softmax --seeds 0")
    monkeypatch.setitem(ladder.ARMS, "softmax", ladder.ARMS["softmax"]._replace(fields=ladder.ARMS["anchored"].fields))
    capsys.readouterr()
    assert len(study(f"{LADDER} --arms softmax --seeds 0")) == 2 and "The 1 runs" in capsys.readouterr().out


def test_runs_on_other_data_never_share_a_file(study, capsys):
    study(f"{LADDER} --arms softmax --seeds 0")
    Path("text.txt").write_text(Path("text.txt").read_text().replace("\n", " ", 1))
    with pytest.raises(SystemExit):
        study(f"{LADDER} --arms softmax --seeds 1")
    assert "other data" in capsys.readouterr().err


def test_arms_with_one_seed_start_from_the_same_shared_weights():
    def weights(arm, seed):
        state = ladder.Student(ladder.ARMS[arm], 50, 8, seed).state_dict()
        return {name.replace(".dense", ""): weight for name, weight in state.items()}

    softmax = weights("softmax", 0)
    for arm in ("anchored", "windows", "both"):
        other = weights(arm, 0)
        shared = softmax.keys() & other.keys()
        assert len(shared) > 15 and all(torch.equal(softmax[name], other[name]) for name in shared)
    assert not torch.equal(softmax["encoder.embed_tokens.weight"], weights("softmax", 1)["encoder.embed_tokens.weight"])


def test_arms_with_one_seed_see_the_same_batches_in_the_same_order():
    def seen(arm, seed):
        model, batches = causal.build(causal.ARMS[arm], seed), []
        model.model.embed_tokens.register_forward_pre_hook(lambda _, args: batches.append(args[0].tolist()))
        fit(model, causal.draw_recall, 4, 1e-3, seed)
        return batches

    first = seen("softmax", 0)
    assert len(first) == 4 and first == seen("delta", 0) != seen("delta", 1)


def test_the_ladders_splits_share_no_sentence_and_unseen_tokens_become_one_id():
    ids = torch.stack([torch.full((200,), 7), torch.arange(200) + 10, torch.zeros(200).long()], dim=1)
    sentences = ladder.Sentences(ids, torch.arange(200.0)[:, None])
    (train, test), (same, tuning) = ladder.split(sentences, False), ladder.split(sentences, True)
    assert torch.equal(train.ids, same.ids) and len(test.ids) == len(tuning.ids) == 20
    assert sorted(torch.cat([train.targets, test.targets, tuning.targets])[:, 0].tolist()) == list(range(200))
    assert (train.ids[:, :2] > 1).all() and test.ids.unique(dim=0).tolist() == [[train.ids[0, 0], 1, 0]]


def test_the_ladders_scores():
    targets = torch.eye(4)
    assert ladder.score(3 * targets, targets) == pytest.approx({"cosine": 1, "top1": 1, "rank": 4})
    assert ladder.score(targets[[0, 0, 0, 0]], targets) == pytest.approx({"cosine": 0.25, "top1": 0.25, "rank": 1})


@pytest.mark.parametrize(("pairs", "rewrites"), [(1, 0), (1, 1), (8, 2), (128, 0)])
def test_recall_labels_are_what_a_dictionary_returns(pairs, rewrites):
    batch, rewritten = causal.recall_batch(5, pairs, rewrites, torch.Generator().manual_seed(pairs))
    start = 2 * (pairs + rewrites)
    for ids, labels, flags in zip(*(x.tolist() for x in (batch["input_ids"], batch["labels"], rewritten)), strict=True):
        keys, asked = ids[:start:2], ids[start:-1]
        memory = dict(zip(keys, ids[1:start:2], strict=True))
        assert sorted(asked) == sorted(memory) and len(asked) == pairs
        assert labels == [-100] * (start + 1) + [memory[key] for key in asked]
        assert flags[start + 1 :] == [keys.count(key) == 2 for key in asked] and sum(flags) == rewrites


@pytest.mark.parametrize("arm", causal.ARMS)
def test_no_causal_arm_sees_a_later_token(arm):
    model, ids = causal.build(causal.ARMS[arm], 0).eval(), torch.arange(12)[None]
    before, after = (model(x, use_cache=False).logits for x in (ids, ids.masked_fill(ids == 7, 99)))
    assert torch.allclose(before[:, :7], after[:, :7], atol=1e-6) and not torch.allclose(before[:, 8], after[:, 8])


def test_a_difference_counts_only_beyond_its_paired_interval():
    rival = {0: 0.1, 1: 0.5, 2: 0.9}
    assert paired_difference({0: 0.13, 1: 0.54, 2: 0.95, 7: 0.0}, rival) == (pytest.approx(0.04), True)
    assert paired_difference({0: 0.11, 1: 0.52, 2: 0.93}, rival) == (pytest.approx(0.02), False)  # t = 3.46 < 4.30
    assert paired_difference({0: 0.9}, rival) == (pytest.approx(0.8), False)
    assert paired_difference({5: 0.9}, rival) is None and paired_difference({0: math.nan, 1: 0.5}, rival) is None


@pytest.mark.parametrize("published", [ladder.LADDER, causal.CAUSAL], ids=lambda study: study.name)
def test_the_manual_shows_the_stored_runs_of_every_arm(published):
    root = Path(__file__).parents[2]
    rows = matching(read_rows(root / f"benchmarks/results/{published.name}.jsonl"), published, published.defaults)
    assert {row["arm"] for row in rows} == set(published.arms)
    assert markdown_table(published, rows) in (root / "docs/reproduction.md").read_text("utf-8")
