"""The inputs on which a conversion is trained and judged. They are drawn from all over the data."""

import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import Cache, PreTrainedConfig

from ..data.chats import turn_marks
from ..data.rows import Rows, is_running
from ..data.sampling import Passage, Passages, in_turns, text_of
from ..data.tokens import batched, cut, interleave, opening_tokens, token_pieces
from ..modeling.cache import carried_cache
from ..modeling.hosts.families import family_of
from .planting import Planter
from .recipe import Recipe
from .teacher import as_teacher, input_device

Batch = dict[str, Tensor]
Item = TypeVar("Item")

HELD_OUT_SEQUENCES = 4
LEAST_SEQUENCES = HELD_OUT_SEQUENCES + 2
SHORT_LENGTH = 1024  # for data that does not hold enough sequences of the default length
SHUFFLED = 256  # batches or images held in memory for shuffling
# In characters: a passage for each token of a sequence, and one draw of passages for each token of the budget.
PASSAGE, DRAW = 32, 8
MOST_DRAWN = LEAST_STREAMED = 2**24
LEAST_PASSAGES = 32
TURN_TOKENS = (96, 384)  # the most that a sampled user and assistant say at once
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
    length = recipe.sequence_length(host)
    if family_of(host).reads == "images":
        return _image_calibration(sources, preprocessor, length, recipe)
    rows = Rows(sources, column=recipe.column, split=recipe.split, streaming=True)
    wanted = DRAW * recipe.budget(host)
    passages = Passages(rows, PASSAGE * length, max(wanted, LEAST_STREAMED))
    build = _encoder_calibration if family_of(host).kind == "encoder" else _text_calibration
    try:
        return build(passages, max(min(wanted, MOST_DRAWN), LEAST_PASSAGES * passages.characters), preprocessor, length)
    except _TooShort:
        shorter = max(SHORT_LENGTH, 4 * recipe.window)
        if recipe.length is not None or length <= shorter:
            raise
        return open_calibration(sources, preprocessor, host, replace(recipe, length=shorter))


def sample_calibration(model: Any, tokenizer: Any, recipe: Recipe) -> Calibration:
    """Let a converted decoder's teacher write its own text or, if it has a chat template, both sides of chats."""
    host = model.config.backbone_config
    length = recipe.sequence_length(host)
    count = min(max(recipe.budget(host) // length + HELD_OUT_SEQUENCES, LEAST_SEQUENCES), MOST_SAMPLES)
    at_once = min(max(SAMPLING_CACHE // (2 * host.num_hidden_layers * host.hidden_size * length), 1), 32)
    start = next(i for i in (tokenizer.bos_token_id, tokenizer.eos_token_id, 0) if i is not None)
    special = {*tokenizer.all_special_ids, *(i for i, token in tokenizer.added_tokens_decoder.items() if token.special)}
    marks = turn_marks(tokenizer)
    if marks and len(marks[0]) > length // 2:  # a long system turn would leave no room for a chat
        marks = None

    def speaker() -> Generator[int, int, None]:
        """Is sent each sampled token, and gives the token to use: the template's own wherever a turn ends."""
        head, *joints = marks or [[start]]
        for token in head:
            sampled = yield token
        for joint, most in itertools.cycle(zip(joints, TURN_TOKENS, strict=False)):
            said = 0
            while said < most and not (said and sampled in special):
                sampled, said = (yield sampled), said + 1
            for token in joint:
                sampled = yield token
        while True:
            sampled = yield sampled

    device, rows = input_device(model), []
    generator = torch.Generator(device).manual_seed(recipe.seed)
    with as_teacher(model), tqdm(total=count * length, desc="Sampling text", unit="token") as progress:
        for speakers in batched((speaker() for _ in range(count)), at_once):
            samples = [list(map(next, speakers))]
            cache: dict[str, Cache] = {}
            for _ in range(length):
                output = model(input_ids=torch.tensor(samples[-1], device=device)[:, None], use_cache=True, **cache)
                cache = carried_cache(output)
                logits = output.logits[:, -1].to(device, torch.float32)
                logits[:, [] if marks else list(special)] = -torch.inf  # one long document, not many short ones
                best = logits.topk(min(200, logits.shape[-1]))
                chosen = best.indices.gather(1, best.values.softmax(-1).multinomial(1, generator=generator))
                samples.append([one.send(token) for one, token in zip(speakers, chosen[:, 0].tolist(), strict=True)])
                progress.update(len(speakers))
            rows += [
                list(row if marks else (*opening_tokens(tokenizer), *row[1:]))[:length]
                for row in zip(*samples, strict=True)
            ]
    held_out, rest = rows[:HELD_OUT_SEQUENCES], rows[HELD_OUT_SEQUENCES:]
    return _decoder_calibration(held_out, lambda generator: in_turns([rest], generator), tokenizer)


def _shuffled_forever(items: Callable[[], Iterable[Item]], size: int, generator: random.Random) -> Iterator[Item]:
    while True:
        for group in batched(items(), size):
            generator.shuffle(group)
            yield from group


class _TooShort(ValueError):
    pass


def _too_short(name: str, needed: str) -> ValueError:
    return _TooShort(f"{name} is too short: conversion needs at least {needed}. Give more data, or a smaller length.")


def _text_calibration(passages: Passages, characters: int, tokenizer: Any, length: int) -> Calibration:
    """The first sequences are held out. Documents are joined by the end-of-text token, and chats by their own marks."""
    opening, closing = opening_tokens(tokenizer), [tokenizer.eos_token_id] * (tokenizer.eos_token_id is not None)
    room = length - len(opening)

    def tokens(passage: Passage) -> Iterator[int]:
        for chats, items in itertools.groupby(passage.items, lambda item: isinstance(item[0], dict)):
            texts, ends = zip(*items, strict=True)
            pieces = token_pieces(texts if chats else ([text] for text in texts), tokenizer)
            if chats:
                # A template may open each chat as each sequence is opened already.
                yield from (
                    t for p in pieces for t in p.tokens[len(opening) * (p.tokens[:1] == opening and p.starts) :]
                )
            else:
                yield from (
                    token for piece, end in zip(pieces, ends, strict=True) for token in piece.tokens + closing * end
                )

    first = list(itertools.islice(((p[:2], token) for p in passages for token in tokens(p)), LEAST_SEQUENCES * room))
    if len(first) < LEAST_SEQUENCES * room:
        raise _too_short(
            passages.rows.source, f"{LEAST_SEQUENCES} sequences of {length} tokens, and it holds {len(first) // room}"
        )
    places, held = zip(*first[: HELD_OUT_SEQUENCES * room], strict=True)
    used: Counter[tuple[int, int]] = Counter(places)

    def draw(generator: random.Random) -> list[list[int]]:
        drawn = sorted(passages.draw(characters, generator))
        stream = ((p.part, token) for p in drawn for token in itertools.islice(tokens(p), used[p[:2]], None))
        by_file = defaultdict(list)
        for group in batched(stream, room):
            if len(group) == room:
                by_file[group[room // 2][0]].append(opening + [token for _, token in group])
        return in_turns(list(by_file.values()), generator)

    return _decoder_calibration([opening + row for row in batched(held, room)], draw, tokenizer)


def _decoder_calibration(
    held_out: list[list[int]], draw: Callable[[random.Random], list[list[int]]], tokenizer: Any
) -> Calibration:
    length = len(held_out[0])

    def batches(tokens: int, seed: int) -> Iterator[Batch]:
        generator = random.Random(seed)
        rows: Iterator[list[int]] = itertools.chain.from_iterable(map(draw, itertools.repeat(generator)))
        rows = map(Planter(tokenizer, generator), rows, itertools.count(1))
        return ({"input_ids": torch.tensor(group)} for group in batched(rows, max(tokens // length, 1)))

    return Calibration(batches, [{"input_ids": torch.tensor([row])} for row in held_out], tokenizer, length)


def _encoder_calibration(passages: Passages, characters: int, tokenizer: Any, length: int) -> Calibration:
    """Encoders meet both short and long inputs, so batches of single texts alternate with batches of joined ones."""
    held: dict[str, None] = {}

    def texts(source: Iterable[Passage]) -> Iterator[str]:
        """The rows of a table, or the lines of running text, less those that are held out."""
        for passage in source:
            running = is_running(passages.rows.parts[passage.part])
            pieces = [text_of(item) for item, _ in passage.items]
            for line in "".join(pieces).split("\n") if running else pieces:
                yield from (text for piece, _, _ in cut([line]) if (text := piece.strip()) and text not in held)

    def encode(text: str) -> list[int]:
        return tokenizer(text, truncation=True, max_length=length).input_ids

    def joined(lines: Iterable[str]) -> Iterator[list[str]]:
        group, size = [], 0
        for line in lines:
            group.append(line)
            size += len(encode(line)) - tokenizer.num_special_tokens_to_add()
            if size >= length:
                yield group
                group, size = [], 0

    def padded(rows: list[list[int]]) -> Batch:
        return dict(tokenizer.pad({"input_ids": rows}, return_tensors="pt"))

    first = list(itertools.islice(joined(texts(passages)), LEAST_SEQUENCES))
    if len(first) < LEAST_SEQUENCES:
        raise _too_short(passages.rows.source, f"{LEAST_SEQUENCES} passages of {length} tokens")
    first = first[:HELD_OUT_SEQUENCES]
    held |= dict.fromkeys(itertools.chain(*first))
    if not any(joined(texts(passages))):
        raise _too_short(
            passages.rows.source, f"one passage of {length} tokens that is not a repeat of the held-out text"
        )

    def batches(tokens: int, seed: int) -> Iterator[Batch]:
        generator = random.Random(seed)

        def singles() -> Iterator[list[list[int]]]:
            """Batches of rows of about one length, which waste little on padding."""
            for group in batched(texts(passages.draw(characters, generator)), 4096):
                rows: list[list[int]] = []
                for row in sorted(map(encode, group), key=len):
                    if rows and (len(rows) + 1) * len(row) > tokens:
                        yield rows
                        rows = []
                    rows.append(row)
                yield rows

        groups = _shuffled_forever(lambda: joined(texts(passages.draw(characters, generator))), 4 * SHUFFLED, generator)
        long = batched((encode(" ".join(group)) for group in groups), max(tokens // length, 1))
        return map(padded, interleave([long, _shuffled_forever(singles, SHUFFLED, generator)]))

    held_out = [[" ".join(group) for group in first], list(itertools.chain(*first))[:32]]
    return Calibration(batches, [padded(list(map(encode, part))) for part in held_out], tokenizer, length)


def _image_calibration(sources: Sequence[str], processor: Any, length: int, recipe: Recipe) -> Calibration:
    from datasets import Image, load_dataset

    def open_images(source: str) -> Iterable[Any]:
        where = {"path": "imagefolder", "data_dir": source} if Path(source).is_dir() else {"path": source}
        dataset = load_dataset(**where, split=recipe.split or "train", streaming="data_dir" not in where)
        columns = [name for name, kind in (dataset.features or {}).items() if isinstance(kind, Image)]
        if recipe.column not in columns and (recipe.column or len(columns) != 1):
            raise ValueError(f"Choose an image column of {source} with `column`. It has: {columns or 'none'}.")
        return dataset.shuffle(seed=recipe.seed)[recipe.column or columns[0]]  # images are often sorted by class

    readers = [open_images(source) for source in sources]

    def encode(images: list[Any]) -> Batch:
        return {"pixel_values": processor([image.convert("RGB") for image in images], return_tensors="pt").pixel_values}

    first = list(itertools.islice(interleave(readers), LEAST_SEQUENCES))
    if len(first) < LEAST_SEQUENCES:
        raise ValueError(f"{' + '.join(sources)} is too short: conversion needs at least {LEAST_SEQUENCES} images.")

    def batches(tokens: int, seed: int) -> Iterator[Batch]:
        def rest() -> Iterator[Any]:
            return itertools.islice(interleave(readers), HELD_OUT_SEQUENCES, None)

        return map(encode, batched(_shuffled_forever(rest, SHUFFLED, random.Random(seed)), max(tokens // length, 1)))

    return Calibration(batches, [encode(first[:HELD_OUT_SEQUENCES])], processor, length)
