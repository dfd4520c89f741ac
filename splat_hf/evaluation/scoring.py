"""Measure a model, and perhaps its teacher on the same inputs."""

from itertools import cycle, islice
from statistics import fmean
from typing import Any

import torch
import transformers
from torch import Tensor

from ..data.labelled import LABELLED_TASKS, labelled_collator
from ..data.tokens import batched, opening_tokens
from .loading import check_vocabulary, checked_length, is_encoder, language_head, load_model, load_tokenizer
from .perplexity import token_losses
from .prediction import predict, predict_targets
from .recall import needle_recall
from .request import Request
from .text import draw_tokens

DEFAULT_LENGTHS = (256, 1024)
FILLER_TOKENS = 65_536

Scores = dict[str, Any]


def score(request: Request) -> dict[str, Scores]:
    """The scores of "model" and, if there is one, of "teacher". One model is in memory at a time."""
    return (_score_labels if request.task[0] in LABELLED_TASKS else _score_language)(request)


def _load(auto: Any, request: Request, role: str) -> Any:
    slots = request.slots if role == "model" else None
    return load_model(auto, request.names[role], request.device, request.dtype, slots)


def _score_language(request: Request) -> dict[str, Scores]:
    configs = request.configs.values()
    if any(is_encoder(config) for config in configs):
        raise ValueError("Perplexity and recall need a causal model, and this one reads in both directions.")
    asked = request.lengths or [min(checked_length(config, None, n) for config in configs) for n in DEFAULT_LENGTHS]
    lengths = sorted({checked_length(config, length) for config in configs for length in asked})
    rows, tokenizer = request.rows(), load_tokenizer(request.tokenizer or request.model, padding=False)
    teachers_own = request.teacher and not request.tokenizer and load_tokenizer(request.teacher, padding=False)
    if teachers_own and teachers_own.get_vocab() != tokenizer.get_vocab():
        raise ValueError("The teacher has another vocabulary, so its scores on these tokens would mean nothing.")
    text = filler = torch.zeros(0, dtype=torch.long)
    if {"perplexity", "position"} & set(request.task):
        # Every length reads the same tokens, so a change with length comes from the context alone.
        text = draw_tokens(rows, tokenizer, request.windows * lengths[-1], multiple=lengths[-1])
        if not len(text):
            raise ValueError(f"The tokens of {rows.source} are too few for {lengths[-1]}. Lower --lengths.")
    if "recall" in request.task:
        filler = draw_tokens(rows, tokenizer, max(FILLER_TOKENS, lengths[-1]))
    for config in configs:
        check_vocabulary(config, torch.cat([text, filler]))

    def measure(model: Any) -> Scores:
        scores: Scores = {"tokens": len(text)} if len(text) else {}
        # Shortest first, because a dynamic rotary scaling keeps the longest length that it has seen.
        for length in lengths:
            by_position = "position" in request.task and length == lengths[-1]
            if by_position or "perplexity" in request.task:
                losses = _window_losses(model, text, length, opening_tokens(tokenizer))
            if "perplexity" in request.task:
                scores.setdefault("perplexity", {})[length] = _perplexity(torch.cat(losses))
            if by_position:
                bands = torch.arange(length - 1).tensor_split(min(request.bands, length - 1))
                table = torch.stack(losses)
                scores["position"] = {int(band[-1]) + 2: _perplexity(table[:, band]) for band in bands}
            for kind in request.needles if "recall" in request.task else ():
                name = "recall" if kind == "digits" else f"recall_{kind}"
                scores.setdefault(name, {})[length] = _recall(model, tokenizer, filler.tolist(), length, kind, request)
        return scores

    return {role: measure(_load(language_head(request.configs[role]), request, role)) for role in request.names}


def _window_losses(model: Any, text: Tensor, length: int, opening: list[int]) -> list[Tensor]:
    """A model that was trained with a beginning-of-text token reads badly without one, so it opens every window.

    It takes the place of the first token, which is never scored.
    """
    windows = (torch.cat([text.new_tensor(opening), window[len(opening) :]]) for window in text.split(length))
    return [token_losses(model, window) for window in windows if len(window) > 1]


def _perplexity(losses: Tensor) -> float:
    return losses.double().mean().exp().item()


def _recall(
    model: Any, tokenizer: Any, filler: list[int], length: int, kind: str, request: Request
) -> dict[float, float]:
    """The share of keys found at each depth. Prompts take the depths in turn, until each has had its trials."""
    found: dict[float, list[bool]] = {depth: [] for depth in request.depths}
    prompts = islice(batched(cycle(found), request.keys), -(-request.trials * len(found) // request.keys))
    for index, depths in enumerate(prompts):
        hits = needle_recall(model, tokenizer, filler, length, depths, kind, seed=(request.seed << 32) + index)
        for depth, hit in zip(depths, hits, strict=True):
            found[depth].append(hit)
    return {depth: fmean(hits) for depth, hits in found.items()}


def _score_labels(request: Request) -> dict[str, Scores]:
    import evaluate  # it is slow to import, and only labelled tasks need it

    from .metrics import prediction_scorer, text_metrics

    task, rows = request.task[0], request.rows()
    kind = LABELLED_TASKS[task]
    if len(set(request.lengths)) > 1:
        raise ValueError(f"{task} takes one length, at which rows are cut.")
    try:
        extra = [evaluate.load(metric) for metric in request.metric]
    except ImportError as error:  # a metric may need a package of its own
        raise ValueError(str(error)) from None

    def measure(role: str, name: str) -> Scores:
        config, tokenizer = request.configs[role], load_tokenizer(request.tokenizer or name)
        if task != "seq2seq" and (config.num_labels == 1) != (task == "regression"):
            raise ValueError(f"{name} has {config.num_labels} output(s), which does not fit {task}.")
        length = checked_length(config, max(request.lengths, default=None))
        model = _load(getattr(transformers, f"AutoModelFor{kind.head}"), request, role)
        model.config.pad_token_id = tokenizer.pad_token_id
        scores = {"rows": sum(1 for _ in rows)}
        classes = {label: index for index, label in config.id2label.items()} if kind.has_classes else None
        batches = batched(kind.examples(rows, tokenizer, length, classes), request.batch_size)
        collated = map(labelled_collator(task, tokenizer, model), batches)
        if task == "seq2seq":
            losses, written = predict_targets(model, list(collated), length)
            guess, truth = tokenizer.batch_decode(written, skip_special_tokens=True), [row["label"] for row in rows]
            return scores | {"target_perplexity": _perplexity(losses)} | text_metrics(guess, truth, extra)
        prediction = predict(model, collated, kind.label_names)
        return scores | prediction_scorer(rows, tokenizer, length, config, extra)(prediction)

    return {role: measure(role, name) for role, name in request.names.items()}
