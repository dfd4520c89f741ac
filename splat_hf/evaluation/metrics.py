"""Task metrics as `evaluate` modules. `evaluate.load("accuracy")` needs the Hub; these need no network."""

from collections.abc import Sequence
from typing import Any

import datasets
import evaluate
import numpy as np
import torch
from scipy import stats

from .perplexity import evaluating


def _info(description: str, dtype: str) -> evaluate.MetricInfo:
    features = datasets.Features({"predictions": datasets.Value(dtype), "references": datasets.Value(dtype)})
    return evaluate.MetricInfo(description=description, citation="", features=features)


class Classification(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return _info("Accuracy, and F1 averaged over the classes that occur.", "int64")

    def _compute(self, predictions: list[int], references: list[int]) -> dict[str, float]:
        guess, truth = np.array(predictions), np.array(references)
        scores = [
            2 * np.sum((guess == label) & (truth == label)) / (np.sum(guess == label) + np.sum(truth == label))
            for label in np.union1d(guess, truth)
        ]
        return {"accuracy": float(np.mean(guess == truth)), "macro_f1": float(np.mean(scores))}


class Regression(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return _info("Mean squared error, and Pearson's and Spearman's correlations.", "float64")

    def _compute(self, predictions: list[float], references: list[float]) -> dict[str, float]:
        guess, truth = np.array(predictions), np.array(references)
        return {
            "mse": float(np.mean((guess - truth) ** 2)),
            "pearson": float(stats.pearsonr(guess, truth).statistic) if len(guess) > 1 else np.nan,
            "spearman": float(stats.spearmanr(guess, truth).statistic),
        }


def task_metrics(logits: np.ndarray, labels: np.ndarray, extra: Sequence[Any] = ()) -> dict[str, float]:
    """Score `logits` [rows, classes], where one class means regression, also with any `extra` `evaluate` modules."""
    regression = logits.shape[-1] == 1
    predictions = logits[:, 0] if regression else logits.argmax(-1)
    scores: dict[str, float] = {}
    for metric in ((Regression if regression else Classification)(keep_in_memory=True), *extra):
        scores |= metric.compute(predictions=predictions.tolist(), references=labels.reshape(-1).tolist())
    return scores


def predict(model: Any, batches: Any) -> tuple[np.ndarray, np.ndarray]:
    """The logits and the labels of every row of `batches`."""
    logits, labels = [], []
    with evaluating(model):
        for batch in batches:
            labels.append(batch.pop("labels"))
            logits.append(model(**batch.to(model.device)).logits.float().cpu())
    return torch.cat(logits).numpy(), torch.cat(labels).numpy()
