"""`token_classification` and `question_answering`, in `train` and `eval`."""

import json
import random

import numpy as np
import pytest
import torch
from tiny import tiny_converted, tiny_host, tiny_tokenizer
from transformers import AutoModel, AutoModelForQuestionAnswering, EvalPrediction
from workflow import ROOT, run

from splat_hf.cli import main
from splat_hf.data.labelled import question_examples
from splat_hf.data.rows import Rows
from splat_hf.evaluation.metrics import Answers, Entities
from splat_hf.evaluation.prediction import best_answers, entities

RECIPES = ROOT / "examples" / "recipes"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("spans"), random.Random(0)
    tags = {"Ann": "B-PER", "Lee": "I-PER", "Oslo": "B-LOC", "saw": "O", "in": "O"}
    sentences = [" ".join(generator.choices(["Ann Lee", "Oslo", "saw", "in"], k=2 + n % 5)).split() for n in range(16)]
    tagged = [{"tokens": words, "ner_tags": [tags[word] for word in words]} for words in sentences]
    contexts = [f"{'ab ' * (n % 9)}{'X1Y' if n % 4 else 'cd'}{' ef' * (n % 5)}" for n in range(16)]
    asked = [{"question": "id?", "context": text, "answer": "X1Y" * ("X" in text)} for text in contexts]
    for name, rows in {"token_classification": tagged, "question_answering": asked}.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tokenizer = tiny_tokenizer()
    tokenizer.padding_side = "left"
    models = {"bert": tiny_converted("bert", AutoModel), "llama": tiny_converted(), "plain": tiny_host()}
    for name, model in models.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder


@pytest.mark.parametrize(
    ("task", "model", "tune"), [("token_classification", "llama", "lora"), ("question_answering", "bert", "full")]
)
def test_a_recipe_learns_its_task_and_eval_agrees(folder, tmp_path, capsys, task, model, tune):
    data = folder / f"{task}.jsonl"
    options = {"data": data, "eval_data": data, "max_length": 24, "tune": tune, "per_device_eval_batch_size": 5}
    options |= {"max_steps": 25, "learning_rate": 1e-2, "per_device_train_batch_size": 8}
    results = run(tmp_path, RECIPES / f"{task}.yaml", model=folder / model, **options)
    assert results["eval_f1"] > 0.9
    capsys.readouterr()
    main(["eval", str(tmp_path), "--data", str(data), "--length", "24", "--json"])
    scores = json.loads(capsys.readouterr().out)["model"]
    assert scores.pop("rows") == 16
    assert {f"eval_{name}": value for name, value in scores.items()}.items() <= results.items()


@pytest.mark.parametrize("model", ["llama", "plain"])
def test_a_new_question_head_sits_on_the_checkpoints_trunk(folder, tmp_path, model):
    """Llama's question head keeps its trunk under another name than its other heads do."""
    data = folder / "question_answering.jsonl"
    run(tmp_path, task="question_answering", model=folder / model, data=data, max_steps=1, learning_rate=1e-9)
    trunk = AutoModel.from_pretrained(folder / model).state_dict()
    for source in [tmp_path, folder / model][: 1 + (model != "plain")]:
        torch.testing.assert_close(AutoModelForQuestionAnswering.from_pretrained(source).base_model.state_dict(), trunk)
    if model != "plain":
        torch.testing.assert_close(AutoModel.from_pretrained(tmp_path).state_dict(), trunk)


def test_logits_that_point_at_the_labels_give_the_answers_in_any_order(folder):
    rows, tokenizer = Rows(folder / "question_answering.jsonl", labelled="answers"), tiny_tokenizer()
    examples = list(question_examples(rows, tokenizer, 12))[::-1]
    tokens, logits = np.full((len(examples), 12), -100), np.zeros((len(examples), 12, 2))
    for index, example in enumerate(examples):
        tokens[index, : len(example["input_ids"])] = example["input_ids"]
        logits[index, [example["start_positions"], example["end_positions"]], [0, 1]] = 1
    found = [text for _, text in best_answers(EvalPrediction(logits, None, tokens), rows, tokenizer, 12)]
    assert found == ["", "X1Y", "X1Y", "X1Y"] * 4


def test_entities_and_answers_score_as_worked_by_hand():
    tags = ["I-A", "I-A", "B-A", "I-B", "O", "I-B", "S-B", "B-A", "E-A", "I-A"]
    spans = [("A", 0, 1), ("A", 2, 2), ("B", 3, 3), ("B", 5, 5), ("B", 6, 6), ("A", 7, 8), ("A", 9, 9)]
    assert entities(tags) == set(spans)
    guess, truth = [["B-A", "O", "B-B"], ["B-A"]], [["B-A", "I-A", "B-B"], ["O"]]
    scores = Entities(keep_in_memory=True).compute(predictions=guess, references=truth)
    assert scores == pytest.approx({"precision": 1 / 3, "recall": 1 / 2, "f1": 2 / 5})
    cases = [("The Red Sea.", ["Nile", "red sea"]), ("red big fox", ["a fox"]), ("", []), ("fox", [])]
    scores = Answers(keep_in_memory=True).compute(
        predictions=[{"id": "", "prediction_text": text} for text, _ in cases],
        references=[{"id": "", "answers": {"text": texts, "answer_start": [0] * len(texts)}} for _, texts in cases],
    )
    assert scores == pytest.approx({"exact_match": 2 / 4, "f1": (1 + 0.5 + 1 + 0) / 4})
