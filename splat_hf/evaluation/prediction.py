"""Run a task's head over batches, and read entities and answers from its logits."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import EvalPrediction

from ..data.labelled import IGNORED, question_windows
from ..data.rows import Row, Rows
from .perplexity import evaluating

LONGEST_ANSWER = 64  # tokens
PREFIXES = ("B-", "I-", "E-", "S-", "L-", "U-")


def head_logits(outputs: Any, count: int) -> Tensor:
    """The first of a model's outputs or, of one that has `count` = 2 labels, starts and ends as [B, T, 2]."""
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return torch.stack(outputs[:count], dim=-1) if count > 1 else outputs[0]


def predict(model: Any, batches: Iterable[Any], label_names: Sequence[str]) -> EvalPrediction:
    """The logits and labels of every row of `batches`, and the tokens of questions, padded as Trainer pads them."""

    def joined(rows: list[Tensor]) -> np.ndarray:
        return (pad_sequence(rows, True, IGNORED) if rows[0].ndim else torch.stack(rows)).numpy()

    logits, labels, tokens = list[Tensor](), list[Tensor](), list[Tensor]()
    with evaluating(model):
        for batch in batches:
            labels.extend([batch.pop(name) for name in label_names].pop())
            tokens.extend(batch["input_ids"] if len(label_names) > 1 else ())
            logits.extend(head_logits(model(**batch.to(model.device)).to_tuple(), len(label_names)).float().cpu())
    return EvalPrediction(joined(logits), joined(labels), joined(tokens) if tokens else None)


def predict_targets(model: Any, batches: Sequence[Any], length: int) -> tuple[Tensor, list[list[int]]]:
    """An encoder-decoder's loss on each token of the targets, and what it writes for each row, with no sampling."""
    # A model that never stops is given up on at twice the longest target.
    most = min(2 * max(batch["labels"].shape[1] for batch in batches), length - 1)
    losses, written = [], []
    with evaluating(model):
        for batch in batches:
            inputs = {name: value.to(model.device) for name, value in batch.items()}
            logits, scored = model(**inputs, use_cache=False).logits, inputs["labels"] != IGNORED
            losses.append(cross_entropy(logits[scored].float(), inputs["labels"][scored], reduction="none").cpu())
            source = {name: inputs[name] for name in ("input_ids", "attention_mask")}
            options = {"max_length": most + 1, "max_new_tokens": None, "num_return_sequences": 1, "do_sample": False}
            written += model.generate(**source, **options).tolist()
    return torch.cat(losses), written


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Each entity's type, first word and last word, under IOB1, IOB2, BIOES or BILOU."""
    found: list[tuple[str, int, int]] = []
    for index, tag in enumerate(tags):
        goes_on = index and tags[index - 1] in (f"B-{tag[2:]}", f"I-{tag[2:]}") and tag.startswith(("I-", "E-", "L-"))
        if tag.startswith(PREFIXES):
            found.append((tag[2:], found.pop()[1] if goes_on else index, index))
    return set(found)


def best_answers(prediction: EvalPrediction, rows: Rows, tokenizer: Any, length: int) -> Iterator[tuple[Row, str]]:
    """Each row with the likeliest span of its context over all windows. If some rows have no answer, that competes."""

    def key(tokens: Any) -> bytes:
        tokens = np.asarray(tokens, dtype=np.int64)
        return tokens[(tokens != IGNORED) & (tokens != tokenizer.pad_token_id)].tobytes()

    # Trainer may sort, shard and drop examples, so a window is known by its tokens.
    logits = dict(zip(map(key, prediction.inputs), prediction.predictions, strict=True))
    may_abstain = not all(row["label"] for row in rows)
    for row in rows:
        spans, abstentions = [], []
        for example, places in question_windows(row, tokenizer, length):
            if places and (window := logits.get(key(example["input_ids"]))) is not None:
                (starts, ends), characters = window[list(places)].T, list(places.values())
                later = np.pad(ends, (0, LONGEST_ANSWER - 1), constant_values=-np.inf)
                scores = starts[:, None] + np.lib.stride_tricks.sliding_window_view(later, LONGEST_ANSWER)
                first, more = divmod(int(np.nan_to_num(scores, nan=-np.inf, neginf=-np.inf).argmax()), LONGEST_ANSWER)
                spans.append(
                    (scores[first, more], row["text_pair"][characters[first][0] : characters[first + more][1]])
                )
                abstentions.append(window[0].sum())
        if spans:
            score, text = max(spans)
            yield row, "" if may_abstain and min(abstentions) > score else text.strip()
