"""Turn labelled rows into the examples of classification and regression."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from .rows import Rows
from .tokens import batched, clip

logger = logging.getLogger(__name__)

Example = dict[str, Any]


def labelled_examples(rows: Rows, tokenizer: Any, length: int, label2id: Mapping[str, int] | None) -> Iterator[Example]:
    """One example a row. `label2id` is None for regression."""
    classes = {name.casefold(): index for name, index in (label2id or {}).items()}
    if not any(name.lstrip("+-").isdigit() for name in classes):  # named classes may also be given by index
        classes |= {str(index): index for index in classes.values()}
    full = 0
    # A tokenizer that puts no mark between two texts would run them together.
    between = "" if tokenizer.num_special_tokens_to_add(pair=True) else "\n"
    for batch in batched(rows):
        texts = [[clip(row[role], tokenizer, length) for role in ("text", "text_pair") if role in row] for row in batch]
        inputs = [(text + between, *pair) if pair else text for text, *pair in texts]
        encoded = tokenizer(inputs, truncation=True, max_length=length)
        for index, row in enumerate(batch):
            if label2id and row["label"].casefold() not in classes:
                raise ValueError(f"{rows.source} has the label {row['label']!r}; the model knows {list(label2id)}.")
            full += len(encoded.input_ids[index]) == length
            label = classes[row["label"].casefold()] if label2id else row["label"]
            yield {name: values[index] for name, values in encoded.items()} | {"labels": label}
    if full:
        logger.warning("%s: %d row(s) reach max_length %d; text beyond it is cut off.", rows.source, full, length)
