"""Turn rows of text into the examples and batches of each task."""

import logging
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import datasets
import torch
from transformers import DataCollatorForLanguageModeling, default_data_collator

from ..data.labelled import IGNORED, Example, labelled_collator
from ..data.labelled import labelled_examples as labelled_examples
from ..data.rows import Rows
from ..data.tally import Tally, losses
from ..data.tokens import Piece, batched, causal_pieces, interleave, token_pieces

SHUFFLE_BUFFER = 1000


def packed_examples(rows: Rows, tokenizer: Any, length: int, assistant_only: bool = True) -> Iterator[Example]:
    """Rows of exactly `length` tokens. Position 0 marks where a document starts, so none reads the one before it.

    A chat that does not fit in the rest of a row starts the next, and never runs on into a second, so that its
    answers keep their questions.
    """

    def stream() -> Iterator[tuple[int, bool, bool]]:
        """Each token, whether a document starts at it, and whether it is scored."""
        count = 0
        for tokens, starts, _, answers, _ in _whole_chats(causal_pieces(rows, tokenizer, training=True), length):
            room = -count % length
            gap = room if answers is not None and len(tokens) > room else 0
            yield from ((tokenizer.pad_token_id, not index, False) for index in range(gap))
            scored = answers if answers is not None and assistant_only else repeat(True)
            yield from zip(tokens, chain([starts], repeat(False)), scored, strict=False)
            count += gap + len(tokens)

    for batch in batched(stream(), length):
        batch += [(tokenizer.pad_token_id, not index, False) for index in range(length - len(batch))]
        positions = [0]
        for _, starts, _ in batch[1:]:
            positions.append(0 if starts else positions[-1] + 1)
        labels = [token if at and scored else IGNORED for (token, _, scored), at in zip(batch, positions, strict=True)]
        if set(labels) != {IGNORED}:
            yield {"input_ids": [token for token, _, _ in batch], "position_ids": positions, "labels": labels}


def _whole_chats(pieces: Iterable[Piece], length: int) -> Iterator[Piece]:
    """The pieces, with each chat as one of at most `length` tokens. A chat with no answer in those is left out."""
    skipped = Tally(f"Skipped {{count}} chat(s) whose first answer starts beyond max_length {length}")
    shortened = Tally(f"Cut off answers of {{count}} chat(s) at max_length {length}")
    tokens: list[int] = []
    answers: list[bool] = []
    for piece in pieces:
        if piece.answers is None:
            yield piece
            continue
        tokens += piece.tokens
        answers += piece.answers
        if not piece.ends:
            continue
        if not any(answers[:length]):
            skipped.add(piece.where)
        else:
            if any(answers[length:]):
                shortened.add(piece.where)
            yield piece._replace(tokens=tokens[:length], starts=True, answers=answers[:length])
        tokens = []
        answers = []
    skipped.report()
    shortened.report()


def masked_examples(rows: Rows, tokenizer: Any, length: int) -> Iterator[Example]:
    """Each document in rows of at most `length` tokens, with the tokenizer's marks around every row."""
    sample = tokenizer("a", return_special_tokens_mask=True)
    special = sample.special_tokens_mask
    opening, closing = sample.input_ids[: special.index(0)], sample.input_ids[len(special) - special[::-1].index(0) :]
    room = length - len(opening) - len(closing)
    if room < 1:
        raise ValueError(f"max_length {length} leaves no room for text.")
    waiting: list[int] = []
    for piece in token_pieces(rows, tokenizer, chats=False):
        waiting += piece.tokens
        ready = len(waiting) if piece.ends else len(waiting) // room * room
        for start in range(0, ready, room):
            yield {"input_ids": opening + waiting[start : start + room] + closing}
        waiting = waiting[ready:]


def build_dataset(examples: Callable[..., Iterator[Example]], *arguments: Any, stream_seed: int | None = None) -> Any:
    """`examples(*arguments)` as a dataset on disk or, given `stream_seed`, as an endless shuffled stream.

    Trainer resumes a stream by skipping the batches it has seen, which is right only if the stream never restarts.
    """
    settings = {"examples": examples, "arguments": arguments}
    if stream_seed is not None:
        stream = datasets.IterableDataset.from_generator(_generate, gen_kwargs=settings | {"mixed": True})
        return stream.shuffle(seed=stream_seed, buffer_size=SHUFFLE_BUFFER).repeat(None)
    try:
        return _cached_dataset(settings)
    except (datasets.exceptions.DatasetGenerationError, OSError) as error:
        cause = error.__cause__ or error
        if isinstance(cause, OSError) and cause.errno and not cause.filename:
            cause.filename = str(datasets.config.HF_DATASETS_CACHE)
        raise cause from None


def build_collator(
    task: str, tokenizer: Any, mlm_probability: float = 0.15, model: Any = None
) -> Callable[[list[Example]], Any]:
    """The function that makes a batch of this task's examples."""
    if task == "causal_lm":
        return default_data_collator
    if task == "masked_lm":
        return _MaskingCollator(tokenizer, mlm_probability=mlm_probability)
    return labelled_collator(task, tokenizer, model)


class _MaskingCollator(DataCollatorForLanguageModeling):
    def torch_call(self, examples: list[Example]) -> Any:
        # Trainer restores the random state only after it has fetched a resumed run's first batches, so masks drawn
        # from that state would differ from an unbroken run's. The batch's own tokens seed them instead.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(hash(tuple(tuple(example["input_ids"]) for example in examples)))
            for _ in range(100):  # a short batch may draw no masked token, and the mean loss over none is NaN
                batch = super().torch_call(examples)
                if (batch["labels"] != IGNORED).any():
                    break
        return batch


def _cached_dataset(settings: dict[str, Any]) -> datasets.Dataset:
    """The examples on disk. The warnings about what they leave out are stored with them, for a run that reuses them."""
    warnings: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        warnings.append(record.getMessage())
        return True

    losses.addFilter(note)
    try:
        dataset = datasets.Dataset.from_generator(_generate, gen_kwargs=settings)
    finally:
        losses.removeFilter(note)
    for file in dataset.cache_files[:1]:  # a dataset that is held in memory has none
        stored = Path(file["filename"]).with_name("warnings.txt")
        if warnings:
            stored.write_text("\n".join(warnings), encoding="utf-8", errors="replace")
        elif stored.exists():
            for warning in stored.read_text(encoding="utf-8").splitlines():
                losses.warning("%s", warning)
    return dataset


def _generate(
    examples: Callable[..., Iterator[Example]], arguments: tuple[Any, ...], mixed: bool = False
) -> Iterator[Example]:
    # A run may end before its stream does, so a stream takes from every file from the start.
    shares = arguments[0].shares() if mixed and isinstance(arguments[0], Rows) else arguments[:1]
    found = False
    for example in interleave(examples(share, *arguments[1:]) for share in shares):
        found = True
        yield example
    if not found:
        raise ValueError(
            "The data holds too little text for one example, or no chat whose answer starts in max_length."
        )
