"""Turn labelled rows into the examples and batches of their task."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from transformers import DataCollatorForSeq2Seq, DataCollatorForTokenClassification, DataCollatorWithPadding

from .rows import Row, Rows
from .tally import Tally, losses
from .tokens import batched, clip

Example = dict[str, Any]
Classes = Mapping[str, int] | None

IGNORED = -100
OVERLAP = 128  # tokens that two windows on a context share


def labelled_examples(rows: Rows, tokenizer: Any, length: int, label2id: Classes) -> Iterator[Example]:
    """One example a row. `label2id` is None for regression."""
    index_of, between, full = _class_finder(rows, label2id), _between(tokenizer), 0
    for batch in batched(rows):
        texts = [[clip(row[role], tokenizer, length) for role in ("text", "text_pair") if role in row] for row in batch]
        inputs = [(text + between, *pair) if pair else text for text, *pair in texts]
        encoded = tokenizer(inputs, truncation=True, max_length=length)
        for index, row in enumerate(batch):
            full += len(encoded.input_ids[index]) == length
            label = index_of(row["label"]) if label2id else row["label"]
            yield {name: values[index] for name, values in encoded.items()} | {"labels": label}
    if full:
        losses.warning("%s: %d row(s) reach max_length %d; text beyond it is cut off.", rows.source, full, length)


def target_examples(rows: Rows, tokenizer: Any, length: int, label2id: Classes = None) -> Iterator[Example]:
    """One example a row, for an encoder-decoder. Source and target each have up to `length` tokens."""
    full = 0
    for example in labelled_examples(rows, tokenizer, length, None):
        text = clip(example["labels"], tokenizer, length)
        labels = tokenizer(text_target=text, truncation=True, max_length=length).input_ids
        if tokenizer.eos_token_id not in (None, *labels[-2:]):  # mBART's comes before its mark of the language
            labels = [*labels[: length - 1], tokenizer.eos_token_id]
        full += len(labels) == length
        yield {"input_ids": example["input_ids"], "attention_mask": example["attention_mask"], "labels": labels}
    if full:
        losses.warning("%s: %d target(s) reach max_length %d; text beyond it is cut off.", rows.source, full, length)


def tagged_examples(rows: Rows, tokenizer: Any, length: int, label2id: Classes) -> Iterator[Example]:
    """The first token of each word carries its tag. A long row gives several examples, cut between entities."""
    index_of = _class_finder(rows, label2id)
    inner = {index for name, index in (label2id or {}).items() if name.startswith(("I-", "E-", "L-"))}
    tokenless = Tally("Lost the tag of a word that has no token of its own in {count} row(s)")
    for row in rows:
        encoded, spans, (text,) = _encode(tokenizer, row["text"])
        labels = _first_token_labels(row["words"], list(map(index_of, row["label"])), spans, text)
        if len(labels) - labels.count(IGNORED) < len(row["words"]):
            tokenless.add(_quoted(row))
        for part in _cut_between_entities(text, labels, inner, _room(length, len(spans) - len(text))):
            if any(labels[token] != IGNORED for token in part):
                yield _pick(encoded | {"labels": labels}, [*range(text.start), *part, *range(text.stop, len(spans))])
    tokenless.report()


def _first_token_labels(words: list[str], tags: list[int], spans: list[tuple[int, int]], text: range) -> list[int]:
    """For each token, the tag of the word that starts there."""
    starts = list(accumulate((len(word) + 1 for word in words), initial=0))
    waiting = dict(enumerate(tags))
    labels = [IGNORED] * len(spans)
    for token in text:
        word = bisect_right(starts, spans[token][1] - 1) - 1
        if spans[token][1] != starts[word + 1]:  # else the token is only the space after the word
            labels[token] = waiting.pop(word, IGNORED)
    return labels


def _cut_between_entities(tokens: range, labels: list[int], inner: set[int], room: int) -> Iterator[range]:
    """Stretches of at most `room` tokens. Where it can be helped, none starts at an entity's `inner` tags."""
    while len(tokens) > room:
        cuts = [at for at, token in enumerate(tokens[: room + 1]) if at and labels[token] != IGNORED]
        between = [at for at in cuts if labels[tokens[at]] not in inner]
        size = (between or cuts or [room])[-1]
        yield tokens[:size]
        tokens = tokens[size:]
    yield tokens


def question_windows(
    row: Row, tokenizer: Any, length: int, shortened: Tally | None = None
) -> Iterator[tuple[Example, dict[int, tuple[int, int]]]]:
    """The question with each overlapping stretch of its context, and which characters of that each token holds."""
    encoded, spans, (question, context) = _encode(
        tokenizer, row["text"].strip() + _between(tokenizer), row["text_pair"]
    )
    room = _room(length, len(spans) - len(question) - len(context))
    asked = question[: max(room // 2, room - len(context))]  # a long question leaves half of the room
    if shortened and len(asked) < len(question):
        shortened.add(_quoted(row))
    head, room = [*range(asked.stop), *range(question.stop, context.start)], room - len(asked)
    overlap = min(OVERLAP, room // 2)
    for start in range(0, max(len(context) - overlap, 1), room - overlap):
        part = context[start : start + room]
        places = {len(head) + at: spans[token] for at, token in enumerate(part)}
        yield _pick(encoded, [*head, *part, *range(context.stop, len(spans))]), places


def question_examples(rows: Rows, tokenizer: Any, length: int, label2id: Classes = None) -> Iterator[Example]:
    """One example a window. One that does not hold the whole of the first answer points at its first token instead."""
    shortened = Tally(f"Cut {{count}} long question(s) to fit max_length {length}")
    unmarked = Tally(f"No stretch of max_length {length} holds the whole answer of {{count}} question(s)")
    for row in rows:
        start, text = row["label"][0] if row["label"] else (0, "")
        marked = False
        for example, places in question_windows(row, tokenizer, length, shortened):
            inside = [at for at, (first, last) in places.items() if last > start and first < start + len(text)]
            whole = text and inside and places[inside[0]][0] <= start <= places[inside[-1]][1] - len(text)
            marked |= bool(whole)
            yield example | {"start_positions": inside[0] if whole else 0, "end_positions": inside[-1] if whole else 0}
        if text and not marked:
            unmarked.add(_quoted(row))
    shortened.report()
    unmarked.report()


class Task(NamedTuple):
    head: str  # as in AutoModelFor...
    labelled: str  # as `Rows` takes it
    examples: Callable[[Rows, Any, int, Classes], Iterator[Example]]
    collator: Callable[..., Any] = DataCollatorWithPadding
    label_names: tuple[str, ...] = ("labels",)

    @property
    def has_classes(self) -> bool:
        return self.labelled in ("class", "tags")


LABELLED_TASKS = {
    "classification": Task("SequenceClassification", "class", labelled_examples),
    "regression": Task("SequenceClassification", "number", labelled_examples),
    "token_classification": Task("TokenClassification", "tags", tagged_examples, DataCollatorForTokenClassification),
    "question_answering": Task(
        "QuestionAnswering", "answers", question_examples, label_names=("start_positions", "end_positions")
    ),
    "seq2seq": Task("Seq2SeqLM", "target", target_examples, DataCollatorForSeq2Seq),
}


def labelled_collator(task: str, tokenizer: Any, model: Any = None) -> Callable[[list[Example]], Any]:
    """The function that makes a batch of this task's examples. An encoder-decoder `model` shifts its own targets."""
    if task in ("token_classification", "question_answering", "seq2seq"):
        tokenizer.padding_side = "right"  # places count from the left. The tokenizer is saved so, for pipelines
    return LABELLED_TASKS[task].collator(tokenizer, *[model] * (task == "seq2seq"))


def _class_finder(rows: Rows, label2id: Classes) -> Callable[[str], int]:
    classes = {name.casefold(): index for name, index in (label2id or {}).items()}
    if not any(name.lstrip("+-").isdigit() for name in classes):  # named classes may also be given by index
        classes |= {str(index): index for index in classes.values()}

    def index_of(label: str) -> int:
        if label.casefold() not in classes:
            raise ValueError(f"{rows.source} has the label {label!r}; the model knows {list(label2id or ())}.")
        return classes[label.casefold()]

    return index_of


def _quoted(row: Row) -> str:
    """The start of a row's text, by which a warning names it."""
    return repr(row["text"][:60])


def _between(tokenizer: Any) -> str:
    """A tokenizer that puts no mark between two texts would run them together."""
    return "" if tokenizer.num_special_tokens_to_add(pair=True) else "\n"


def _encode(tokenizer: Any, *texts: str) -> tuple[Example, list[tuple[int, int]], list[range]]:
    """The model's inputs, each token's characters in its text, and the tokens of each text."""
    if not tokenizer.is_fast:
        raise ValueError(f"{type(tokenizer).__name__} cannot tell where its tokens lie in a text, as this task needs.")
    encoded = tokenizer(*texts, return_offsets_mapping=True, verbose=False)
    owners, places = encoded.sequence_ids(), [range(0)]
    for text in range(len(texts)):
        start = owners.index(text) if text in owners else places[-1].stop
        places.append(range(start, start + owners.count(text)))
    spans = encoded.pop("offset_mapping")
    return dict(encoded), spans, places[1:]


def _room(length: int, marks: int) -> int:
    if length - marks < 2:
        raise ValueError(f"max_length {length} leaves no room for text.")
    return length - marks


def _pick(encoded: Example, tokens: list[int]) -> Example:
    return {name: [values[token] for token in tokens] for name, values in encoded.items()}
