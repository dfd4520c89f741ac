"""Calibration on text, which is drawn from all over the data or sampled from the teacher."""

import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..configuration.stacks import is_decoder
from ..data.rows import Rows, is_running
from ..data.sampling import Passage, Passages, in_turns, text_of
from ..data.tokens import batched, cut, interleave, opening_tokens, token_pieces
from ..modeling.hosts.families import position_limit
from .inputs import HELD_OUT_SEQUENCES, LEAST_SEQUENCES, SHUFFLED, Batch, Calibration
from .media_calibration import media_calibration
from .planting import Planter
from .recipe import Recipe
from .sampling import sample_rows
from .workspace import Workspace

Item = TypeVar("Item")

SHORT_LENGTH = 1024  # for data that does not hold enough sequences of the default length
# In characters: a passage for each token of a sequence, and one draw of passages for each token of the budget.
PASSAGE, DRAW = 32, 8
MOST_DRAWN = LEAST_STREAMED = 2**24
LEAST_PASSAGES = 32
QUERY_WORDS = 12
MOST_SAMPLES = 1024  # sequences; a greater budget reads them again


def open_calibration(sources: Sequence[str], preprocessor: Any, host: PreTrainedConfig, recipe: Recipe) -> Calibration:
    """Open files, folders or Hub data sets, and check that they hold enough."""
    length = recipe.sequence_length(host)
    if length is None:
        return media_calibration(sources, host, preprocessor, recipe)
    rows = Rows(sources, column=recipe.column, split=recipe.split, streaming=True)
    wanted = DRAW * recipe.budget(host)
    longest = recipe.max_length or length
    passages = Passages(rows, PASSAGE * longest, max(wanted, LEAST_STREAMED))
    characters = max(min(wanted, MOST_DRAWN), LEAST_PASSAGES * passages.characters)
    try:
        if is_decoder(host):
            calibration = _text_calibration(passages, characters, preprocessor, longest)
            calibration = _cut_short(calibration, length) if recipe.max_length else calibration
        else:
            calibration = _encoder_calibration(passages, characters, preprocessor, length, longest, _ranks(host))
        return replace(calibration, limit=position_limit(host) if recipe.max_length else None)
    except _TooShort:
        shorter = max(SHORT_LENGTH, 4 * recipe.window_of(host))
        if recipe.length or recipe.max_length or length <= shorter:
            raise
        return open_calibration(sources, preprocessor, host, replace(recipe, length=shorter))


def sample_calibration(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, recipe: Recipe, workspace: Workspace | None = None
) -> Calibration:
    """Calibrate a converted decoder on its teacher's own text, which `workspace` keeps for a resume."""
    host = model.config.backbone_config
    length = recipe.sequence_length(host)
    assert length is not None
    count = min(max(recipe.budget(host) // length + HELD_OUT_SEQUENCES, LEAST_SEQUENCES), MOST_SAMPLES)
    rows = sample_rows(model, tokenizer, count, length, recipe.seed, workspace)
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


def _cut_short(whole: Calibration, length: int) -> Calibration:
    """A decoder's rows of `max_length`, and their beginnings as the rows that its teacher can take."""

    def batches(tokens: int, seed: int) -> Iterator[Batch]:
        long = whole.batches(max(tokens // length, 1) * whole.length, seed)
        return ({"input_ids": batch["input_ids"][:, :length]} for batch in long)

    return replace(whole, batches=batches, length=length, long_batches=lambda seed: whole.batches(1, seed + 1))


def _ranks(host: PreTrainedConfig) -> bool:
    """Whether sentence-transformers marked it as a cross-encoder. A head alone does not say that it reads pairs."""
    return hasattr(host, "sbert_ce_default_activation_function") or hasattr(host, "sentence_transformers")


def _with_query(lines: list[str], generator: random.Random) -> tuple[str, str]:
    """A few words of a passage, of which some are left out, and the passage, or its start, which may lack them."""
    words = generator.choice(lines).split()
    start = generator.randrange(max(len(words) - QUERY_WORDS, 0) + 1)
    query = [word for word in words[start : start + QUERY_WORDS] if generator.random() < 0.8]
    return " ".join(query or words[:1]), " ".join(lines[: generator.randint(len(lines) // 2 + 1, len(lines))])


def _encoder_calibration(
    passages: Passages, characters: int, tokenizer: Any, length: int, longest: int, ranks: bool = False
) -> Calibration:
    """Encoders meet both short and long inputs, so batches of single texts alternate with batches of joined ones.

    A model that `ranks` passages reads each after a query, since its far attention is idle without one.
    """
    held: dict[str, None] = {}

    def texts(source: Iterable[Passage]) -> Iterator[str]:
        """The rows of a table, or the lines of running text, less those that are held out."""
        for passage in source:
            running = is_running(passages.rows.parts[passage.part])
            pieces = [text_of(item) for item, _ in passage.items]
            for line in "".join(pieces).split("\n") if running else pieces:
                yield from (text for piece, _, _ in cut([line]) if (text := piece.strip()) and text not in held)

    def encode(text: str, length: int = length) -> list[int]:
        return tokenizer(text, truncation=True, max_length=length).input_ids

    def joined(lines: Iterable[str], length: int = length) -> Iterator[list[str]]:
        group, size = [], 0
        for line in lines:
            group.append(line)
            size += len(encode(line, length)) - tokenizer.num_special_tokens_to_add()
            if size >= length:
                yield group
                group, size = [], 0

    def padded(rows: list[list[int]]) -> Batch:
        return dict(tokenizer.pad({"input_ids": rows}, return_tensors="pt"))

    def paired(groups: list[list[str]], length: int, generator: random.Random) -> Batch:
        pairs = [_with_query(group, generator) for group in groups]
        return dict(tokenizer(pairs, truncation=True, max_length=length, padding=True, return_tensors="pt"))

    first = list(itertools.islice(joined(texts(passages), longest), LEAST_SEQUENCES))
    if len(first) < LEAST_SEQUENCES:
        raise _too_short(passages.rows.source, f"{LEAST_SEQUENCES} passages of {longest} tokens")
    first = first[:HELD_OUT_SEQUENCES]
    held |= dict.fromkeys(itertools.chain(*first))
    if not any(joined(texts(passages), longest)):
        raise _too_short(
            passages.rows.source, f"one passage of {longest} tokens that is not a repeat of the held-out text"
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
        if ranks:
            return (paired(some, length, generator) for some in batched(groups, max(tokens // length, 1)))
        long = batched((encode(" ".join(group)) for group in groups), max(tokens // length, 1))
        return map(padded, interleave([long, _shuffled_forever(singles, SHUFFLED, generator)]))

    def long_batches(seed: int) -> Iterator[Batch]:
        """Rows take turns at all, a half and a quarter of the way from `length` to `longest`."""
        generator = random.Random(seed + 1)
        drawn = (texts(passages.draw(characters, generator)) for _ in itertools.count())
        lines = itertools.chain.from_iterable(drawn)
        for size in itertools.cycle([length + (longest - length) // part for part in (1, 2, 4)]):
            yield padded([encode(" ".join(next(joined(lines, size))), size)])

    whole = [" ".join(group) for group in first]
    held_out = [padded(list(map(encode, part))) for part in (whole, list(itertools.chain(*first))[:32])]
    if ranks:
        held_out[0] = paired(first, length, random.Random(0))
    if longest == length:
        return Calibration(batches, held_out, tokenizer, length)
    rows = [encode(text, longest) for text in whole]
    held_out.append(padded([row for row in rows if len(row) == max(map(len, rows))]))
    return Calibration(batches, held_out, tokenizer, length, long_batches)
