"""Task metrics as `evaluate` modules. `evaluate.load("accuracy")` needs the Hub; these need no network."""

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import datasets
import evaluate
import numpy as np
from scipy import stats

from ..data.labelled import IGNORED
from ..data.rows import Rows
from .prediction import PREFIXES, best_answers, entities

TEXT = datasets.Value("string")


def _info(description: str, predictions: Any, references: Any = None) -> evaluate.MetricInfo:
    features = datasets.Features({"predictions": predictions, "references": references or predictions})
    return evaluate.MetricInfo(description=description, citation="", features=features)


class Classification(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return _info("Accuracy, and F1 averaged over the classes that occur.", datasets.Value("int64"))

    def _compute(self, predictions: list[int], references: list[int]) -> dict[str, float]:
        guess, truth = np.array(predictions), np.array(references)
        scores = [
            2 * np.sum((guess == label) & (truth == label)) / (np.sum(guess == label) + np.sum(truth == label))
            for label in np.union1d(guess, truth)
        ]
        return {"accuracy": float(np.mean(guess == truth)), "macro_f1": float(np.mean(scores))}


class Regression(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return _info("Mean squared error, and Pearson's and Spearman's correlations.", datasets.Value("float64"))

    def _compute(self, predictions: list[float], references: list[float]) -> dict[str, float]:
        guess, truth = np.array(predictions), np.array(references)
        return {
            "mse": float(np.mean((guess - truth) ** 2)),
            "pearson": float(stats.pearsonr(guess, truth).statistic) if len(guess) > 1 else np.nan,
            "spearman": float(stats.spearmanr(guess, truth).statistic),
        }


class Entities(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return _info("Precision, recall and F1 of whole entities, as in CoNLL-2003.", datasets.Sequence(TEXT))

    def _compute(self, predictions: list[list[str]], references: list[list[str]]) -> dict[str, float]:
        guess, truth = (
            {(row, entity) for row, tags in enumerate(table) for entity in entities(tags)}
            for table in (predictions, references)
        )
        sizes = {"precision": len(guess), "recall": len(truth), "f1": (len(guess) + len(truth)) / 2}
        return {name: len(guess & truth) / size if size else 0.0 for name, size in sizes.items()}


class Answers(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        answers = {"text": datasets.Sequence(TEXT), "answer_start": datasets.Sequence(datasets.Value("int64"))}
        description = "Exact match and word F1 with the closest right answer, as in SQuAD but from 0 to 1."
        return _info(description, {"id": TEXT, "prediction_text": TEXT}, {"id": TEXT, "answers": answers})

    def _compute(self, predictions: list[dict[str, Any]], references: list[dict[str, Any]]) -> dict[str, float]:
        def words(text: str) -> list[str]:
            return re.sub(
                r"\b(a|an|the)\b", " ", re.sub(f"[{re.escape(string.punctuation)}]", "", text.lower())
            ).split()

        def overlap(first: list[str], second: list[str]) -> float:
            return 2 * (Counter(first) & Counter(second)).total() / len(first + second) if first or second else 1.0

        guesses = [words(row["prediction_text"]) for row in predictions]
        truths = [list(map(words, row["answers"]["text"] or [""])) for row in references]
        pairs = list(zip(guesses, truths, strict=True))
        return {
            "exact_match": float(np.mean([guess in truth for guess, truth in pairs])),
            "f1": float(np.mean([max(overlap(guess, one) for one in truth) for guess, truth in pairs])),
        }


class Texts(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return _info("Exact match, and ROUGE-L: the F1 of the longest common subsequence of words.", TEXT)

    def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
        def overlap(guess: str, truth: str) -> float:
            first, second = (re.findall(r"\w+", text.casefold()) for text in (guess, truth))
            common, words = np.zeros(len(second) + 1), np.array(second, dtype=object)
            for word in first:  # common[j] is the length shared so far with the first j words of `second`
                common[1:] = np.maximum.accumulate(np.maximum(common[1:], common[:-1] + (words == word)))
            return 2 * common[-1] / len(first + second) if first or second else float(guess.split() == truth.split())

        pairs = list(zip(predictions, references, strict=True))
        return {
            "exact_match": float(np.mean([guess.split() == truth.split() for guess, truth in pairs])),
            "rouge_l": float(np.mean([overlap(*pair) for pair in pairs])),
        }


def text_metrics(written: list[str], targets: list[str], extra: Sequence[Any] = ()) -> dict[str, float]:
    """Score what an encoder-decoder wrote, also with any `extra` `evaluate` modules."""
    return compute([Texts(keep_in_memory=True), *extra], written, targets)


def task_metrics(logits: np.ndarray, labels: np.ndarray, extra: Sequence[Any] = ()) -> dict[str, float]:
    """Score `logits` [rows, classes], where one class means regression, also with any `extra` `evaluate` modules."""
    regression = logits.shape[-1] == 1
    predictions = logits[:, 0] if regression else logits.argmax(-1)
    own = (Regression if regression else Classification)(keep_in_memory=True)
    return compute([own, *extra], predictions.tolist(), labels.reshape(-1).tolist())


def prediction_scorer(
    rows: Rows, tokenizer: Any, length: int, config: Any, extra: Sequence[Any] = ()
) -> Callable[[Any], dict[str, float]]:
    """The function that scores a model's predictions on the examples of `rows`: Trainer's `compute_metrics`."""

    def score_tags(prediction: Any) -> dict[str, float]:
        scored, names = prediction.label_ids != IGNORED, config.id2label
        scores = task_metrics(prediction.predictions[scored], prediction.label_ids[scored])
        guess, truth = (
            [[names[index] for index in row[mask].tolist()] for row, mask in zip(table, scored, strict=True)]
            for table in (prediction.predictions.argmax(-1), prediction.label_ids)
        )
        if any(name.startswith(PREFIXES) for name in names.values()):
            return {"accuracy": scores["accuracy"]} | compute([Entities(keep_in_memory=True), *extra], guess, truth)
        return scores | compute(extra, guess, truth)

    def score_answers(prediction: Any) -> dict[str, float]:
        guess, truth = [], []
        for number, (row, text) in enumerate(best_answers(prediction, rows, tokenizer, length)):
            answers = {"answer_start": [at for at, _ in row["label"]], "text": [text for _, text in row["label"]]}
            guess.append({"id": str(number), "prediction_text": text})
            truth.append({"id": str(number), "answers": answers})
        return compute([Answers(keep_in_memory=True), *extra], guess, truth)

    def score_rows(prediction: Any) -> dict[str, float]:
        return task_metrics(prediction.predictions, prediction.label_ids, extra)

    return {"tags": score_tags, "answers": score_answers}.get(str(rows.labelled), score_rows)


def compute(metrics: Sequence[Any], predictions: list[Any], references: list[Any]) -> dict[str, float]:
    """The scores of all `metrics`. A group of scores, such as those of one type of entity, shares a prefix."""
    scores: dict[str, Any] = {}
    for metric in metrics:
        for name, value in metric.compute(predictions=predictions, references=references).items():
            group = {f"{name}_{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
            scores |= {key: item.item() if isinstance(item, np.generic) else item for key, item in group.items()}
    return scores
