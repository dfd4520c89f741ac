"""The inputs on which a conversion is trained and judged. They are streamed, so memory does not grow with them."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import Cache, PreTrainedConfig

from ..data.rows import is_running_text, read_texts
from ..data.tokens import batched, opening_tokens
from ..modeling.cache import carried_cache
from ..modeling.hosts.families import family_of
from .planting import Planter
from .recipe import Recipe
from .teacher import as_teacher, input_device

Batch = dict[str, Tensor]
Item = TypeVar("Item")

HELD_OUT_SEQUENCES = 4
LEAST_SEQUENCES = HELD_OUT_SEQUENCES + 2
SHUFFLED = 256  # sequences held in memory for shuffling
MOST_SAMPLES = 1024  # sequences; a greater budget reads them again
SAMPLING_CACHE = 2**30  # elements of keys and values


@dataclass
class Calibration:
    """Training and held-out inputs, which share nothing.

    Args:
        batches: `batches(tokens, seed)` is an endless stream of batches of about that many tokens.
        held_out: batches for the report. A decoder's are the consecutive sequences of one stretch of text.
    """

    batches: Callable[[int, int], Iterator[Batch]]
    held_out: list[Batch]
    preprocessor: Any
    length: int


def open_calibration(sources: Sequence[str], preprocessor: Any, host: PreTrainedConfig, recipe: Recipe) -> Calibration:
    """Open files, folders or Hub data sets, and check that they hold enough."""
    length, name = recipe.sequence_length(host), " + ".join(sources)
    if family_of(host).reads == "images":
        return _image_calibration(sources, preprocessor, length, recipe)
    readers = [read_texts(source, column=recipe.column, split=recipe.split, streaming=True) for source in sources]
    if family_of(host).kind == "encoder":
        return _encoder_calibration(readers, preprocessor, length, name)
    running = [is_running_text(source, recipe.split) for source in sources]

    def sequences() -> Iterator[list[int]]:
        streams = (
            _sequences(texts, joined, preprocessor, length) for texts, joined in zip(readers, running, strict=True)
        )
        return _interleave(streams)

    return _decoder_calibration(sequences, preprocessor, length, name)


def sample_calibration(model: Any, tokenizer: Any, recipe: Recipe) -> Calibration:
    """Let a converted decoder's teacher write its own text."""
    host = model.config.backbone_config
    length = recipe.sequence_length(host)
    count = min(max(recipe.budget(host) // length + HELD_OUT_SEQUENCES, LEAST_SEQUENCES), MOST_SAMPLES)
    at_once = min(max(SAMPLING_CACHE // (2 * host.num_hidden_layers * host.hidden_size * length), 1), 32)
    sizes = [len(group) for group in batched(range(count), at_once)]
    start = next(i for i in (tokenizer.bos_token_id, tokenizer.eos_token_id, 0) if i is not None)
    device, opening, rows = input_device(model), opening_tokens(tokenizer), []
    generator = torch.Generator(device).manual_seed(recipe.seed)
    with as_teacher(model), tqdm(total=count * length, desc="Sampling text", unit="token") as progress:
        for size in sizes:
            samples = [torch.full((size, 1), start, device=device)]
            cache: dict[str, Cache] = {}
            for _ in range(length):
                output = model(input_ids=samples[-1], use_cache=True, **cache)
                cache = carried_cache(output)
                logits = output.logits[:, -1].to(device, torch.float32)
                logits[:, tokenizer.all_special_ids] = -torch.inf  # one long document, not many short ones
                best = logits.topk(min(200, logits.shape[-1]))
                samples.append(best.indices.gather(1, best.values.softmax(-1).multinomial(1, generator=generator)))
                progress.update(size)
            rows += [(opening + row)[:length] for row in torch.cat(samples[1:], dim=1).tolist()]
    return _decoder_calibration(lambda: iter(rows), tokenizer, length, "The sampled text")


def _interleave(streams: Iterable[Iterable[Item]]) -> Iterator[Item]:
    return (item for group in itertools.zip_longest(*streams) for item in group if item is not None)


def _shuffled_forever(items: Callable[[], Iterable[Item]], size: int, generator: random.Random) -> Iterator[Item]:
    while True:
        for group in batched(items(), size):
            generator.shuffle(group)
            yield from group


def _sequences(texts: Iterable[str], running: bool, tokenizer: Any, length: int) -> Iterator[list[int]]:
    """Cut text into sequences of `length` tokens. Separate documents are joined by the end-of-text token."""
    opening = opening_tokens(tokenizer)
    separator = [] if running or tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    room, pending = length - len(opening), []
    for group in batched(texts, 64):
        for ids in tokenizer(["".join(group)] if running else group, add_special_tokens=False, verbose=False).input_ids:
            pending += ids + separator
        whole = len(pending) // room * room
        yield from (opening + pending[start : start + room] for start in range(0, whole, room))
        pending = pending[whole:]


def _too_short(name: str, needed: str) -> ValueError:
    return ValueError(f"{name} is too short: conversion needs at least {needed}. Give more data, or a smaller length.")


def _decoder_calibration(
    sequences: Callable[[], Iterator[list[int]]], tokenizer: Any, length: int, name: str
) -> Calibration:
    first = list(itertools.islice(sequences(), LEAST_SEQUENCES))
    if len(first) < LEAST_SEQUENCES:
        raise _too_short(name, f"{LEAST_SEQUENCES} sequences of {length} tokens, and it holds {len(first)}")

    def batches(tokens: int, seed: int) -> Iterator[Batch]:
        generator = random.Random(seed)
        rows = _shuffled_forever(lambda: itertools.islice(sequences(), HELD_OUT_SEQUENCES, None), SHUFFLED, generator)
        rows = map(Planter(tokenizer, generator), rows, itertools.count(1))
        return ({"input_ids": torch.tensor(group)} for group in batched(rows, max(tokens // length, 1)))

    held_out = [{"input_ids": torch.tensor([row])} for row in first[:HELD_OUT_SEQUENCES]]
    return Calibration(batches, held_out, tokenizer, length)


def _encoder_calibration(readers: list[Iterable[str]], tokenizer: Any, length: int, name: str) -> Calibration:
    """Encoders meet both short and long inputs, so batches of single texts alternate with batches of joined ones."""

    def texts() -> Iterator[str]:
        return _interleave((text.strip() for text in reader if text.strip()) for reader in readers)

    def encode(text: str) -> list[int]:
        return tokenizer(text, truncation=True, max_length=length).input_ids

    def passages(lines: Iterable[str]) -> Iterator[list[int]]:
        joined, size = [], 0
        for line in lines:
            joined.append(line)
            size += len(encode(line)) - tokenizer.num_special_tokens_to_add()
            if size >= length:
                yield encode(" ".join(joined))
                joined, size = [], 0

    def padded(rows: list[list[int]]) -> Batch:
        return dict(tokenizer.pad({"input_ids": rows}, return_tensors="pt"))

    stream, used = texts(), []
    first = list(itertools.islice(passages(used.append(text) or text for text in stream), HELD_OUT_SEQUENCES))  # type: ignore[func-returns-value]
    if len(first) + len(list(itertools.islice(passages(stream), 2))) < LEAST_SEQUENCES:
        raise _too_short(name, f"{LEAST_SEQUENCES} passages of {length} tokens")
    held = set(used)

    def training(reader: Iterable[str]) -> Iterator[str]:
        return (line for text in reader if (line := text.strip()) and line not in held)

    if not any(any(passages(training(reader))) for reader in readers):
        raise _too_short(name, f"one passage of {length} tokens that is not a repeat of the held-out text")

    def batches(tokens: int, seed: int) -> Iterator[Batch]:
        generator = random.Random(seed)

        def singles() -> Iterator[list[list[int]]]:
            """Batches of rows of about one length, which waste little on padding."""
            for group in batched(_interleave(map(training, readers)), 4096):
                rows: list[list[int]] = []
                for row in sorted(map(encode, group), key=len):
                    if rows and (len(rows) + 1) * len(row) > tokens:
                        yield rows
                        rows = []
                    rows.append(row)
                yield rows

        long = _shuffled_forever(lambda: _interleave(passages(training(r)) for r in readers), 4 * SHUFFLED, generator)
        short = _shuffled_forever(singles, SHUFFLED, generator)
        return map(padded, _interleave([batched(long, max(tokens // length, 1)), short]))

    return Calibration(batches, [padded(first), padded([encode(text) for text in used[:32]])], tokenizer, length)


def _image_calibration(sources: Sequence[str], processor: Any, length: int, recipe: Recipe) -> Calibration:
    from datasets import Image, load_dataset

    def open_images(source: str) -> Iterable[Any]:
        where = {"path": "imagefolder", "data_dir": source} if Path(source).is_dir() else {"path": source}
        dataset = load_dataset(**where, split=recipe.split or "train", streaming=True)
        columns = [name for name, kind in (dataset.features or {}).items() if isinstance(kind, Image)]
        if recipe.column not in columns and (recipe.column or len(columns) != 1):
            raise ValueError(f"Choose an image column of {source} with `column`. It has: {columns or 'none'}.")
        return dataset[recipe.column or columns[0]]

    readers = [open_images(source) for source in sources]

    def encode(images: list[Any]) -> Batch:
        return {"pixel_values": processor([image.convert("RGB") for image in images], return_tensors="pt").pixel_values}

    first = list(itertools.islice(_interleave(readers), LEAST_SEQUENCES))
    if len(first) < LEAST_SEQUENCES:
        raise ValueError(f"{' + '.join(sources)} is too short: conversion needs at least {LEAST_SEQUENCES} images.")

    def batches(tokens: int, seed: int) -> Iterator[Batch]:
        def rest() -> Iterator[Any]:
            return itertools.islice(_interleave(readers), HELD_OUT_SEQUENCES, None)

        return map(encode, batched(_shuffled_forever(rest, SHUFFLED, random.Random(seed)), max(tokens // length, 1)))

    return Calibration(batches, [encode(first[:HELD_OUT_SEQUENCES])], processor, length)
