"""Let a converted decoder's teacher write its own text or, if it has a chat template, both sides of chats."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Generator, Sequence

import psutil
import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor
from tqdm.auto import tqdm
from transformers import Cache, PreTrainedModel, PreTrainedTokenizerBase

from ..configuration.stacks import stacks_of
from ..data.chats import turn_marks
from ..data.tokens import opening_tokens
from ..modeling.cache import carried_cache
from .teacher import as_teacher, input_device
from .workspace import Workspace

TURN_TOKENS = (96, 384)  # the most that a sampled user and assistant say at once
CANDIDATES = 200  # the likeliest tokens, from which the next is drawn
MOST_ROWS = 128  # in a batch, which is also the most that a kill can lose
MEMORY_SHARE = 0.5  # of a device's free memory
MOST_CPU_BYTES = 2**32  # a container may have far less memory than the machine reports


def sample_rows(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    count: int,
    length: int,
    seed: int,
    workspace: Workspace | None = None,
) -> list[list[int]]:
    """`count` rows of `length` tokens. The processes of a launch share the work, and each gets all the rows."""
    state = PartialState()
    rows = workspace.restore_samples() if workspace else []
    progress = tqdm(total=count * length, initial=len(rows) * length, desc="Sampling text", unit="token")
    with as_teacher(model), progress:
        at_once = min(gather_object([rows_that_fit(model, length)]))
        while len(rows) < count:
            share = min(at_once, math.ceil((count - len(rows)) / state.num_processes))
            first = len(rows) + share * state.process_index
            # Each row has its own random numbers, so the size of a batch does not decide what is written.
            generators = [random.Random(f"{seed} {number}") for number in range(first, min(first + share, count))]
            batch = _sample_batch(model, tokenizer, generators, length, progress) if generators else []
            rows += gather_object(batch)
            progress.update(len(rows) * length - progress.n)  # the other processes' rows
            if workspace and state.is_main_process:
                workspace.save_samples(rows)
    return rows


def rows_that_fit(model: PreTrainedModel, length: int) -> int:
    """How many rows of `length` tokens the teacher can write at once, on the device that has the least room."""
    fitting = [int(_room_on(device) // (size * length)) for device, size in _token_bytes(model).items()]
    return max(min(MOST_ROWS, *fitting), 1)


def _token_bytes(model: PreTrainedModel) -> Counter[torch.device]:
    """The memory that one more token of a row takes on each device, measured on the teacher's own cache."""
    token = torch.zeros(1, 1, dtype=torch.long, device=input_device(model))
    (cache,) = carried_cache(model(input_ids=token, use_cache=True)).values()
    cache = getattr(cache, "self_attention_cache", cache)
    stack = stacks_of(model.config.backbone_config)[0]
    sizes: Counter[torch.device] = Counter()
    for layer in cache.layers:
        if getattr(layer, "keys", None) is None:
            continue
        size = layer.keys.nbytes + layer.values.nbytes
        if layer.keys.device not in sizes:
            # The layer that is running may hold a copy of its keys and values for each query head.
            sizes[layer.keys.device] = size * stack.heads // stack.key_heads
        sizes[layer.keys.device] += size
    return sizes


def _room_on(device: torch.device) -> float:
    if device.type in ("cpu", "mps"):  # these share the machine's memory
        return min(MEMORY_SHARE * psutil.virtual_memory().available, MOST_CPU_BYTES)
    free, _ = torch.accelerator.get_memory_info(device)
    return MEMORY_SHARE * free


def _sample_batch(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    generators: Sequence[random.Random],
    length: int,
    progress: tqdm,
) -> list[list[int]]:
    """One row for each of the `generators`."""
    marks = turn_marks(tokenizer)
    if marks and len(marks[0]) > length // 2:  # a long system turn would leave no room for a chat
        marks = None
    special = _special_tokens(tokenizer)
    banned = [] if marks else list(special)  # one long document, not many short ones
    speakers = [_speaker(marks or [[_first_token(tokenizer)]], special) for _ in generators]
    steps = [list(map(next, speakers))]
    cache: dict[str, Cache] = {}
    for _ in range(length):
        latest = torch.tensor(steps[-1], device=input_device(model))
        output = model(input_ids=latest[:, None], use_cache=True, **cache)
        cache = carried_cache(output)
        drawn = _draw(output.logits[:, -1], banned, generators)
        steps.append([speaker.send(token) for speaker, token in zip(speakers, drawn, strict=True)])
        progress.update(len(speakers))
    if marks:
        return [list(row[:length]) for row in zip(*steps, strict=True)]
    return [[*opening_tokens(tokenizer), *row[1:]][:length] for row in zip(*steps, strict=True)]


def _special_tokens(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    added = (index for index, token in tokenizer.added_tokens_decoder.items() if token.special)
    return {*tokenizer.all_special_ids, *added}


def _first_token(tokenizer: PreTrainedTokenizerBase) -> int:
    return next(token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id, 0) if token is not None)


def _speaker(marks: Sequence[Sequence[int]], special: set[int]) -> Generator[int, int, None]:
    """Is sent each sampled token, and gives the token to use: the template's own wherever a turn ends."""
    head, *joints = marks
    for token in head:
        sampled = yield token
    for joint, most in itertools.cycle(zip(joints, TURN_TOKENS, strict=False)):
        said = 0
        while said < most and not (said and sampled in special):
            sampled = yield sampled
            said += 1
        for token in joint:
            sampled = yield token
    while True:
        sampled = yield sampled


def _draw(logits: Tensor, banned: list[int], generators: Sequence[random.Random]) -> list[int]:
    """One token for each row of `logits` [rows, vocabulary]."""
    logits = logits.float()
    logits[:, banned] = -torch.inf
    best = logits.topk(min(CANDIDATES, logits.shape[-1]))
    rows = zip(generators, best.indices.tolist(), best.values.softmax(dim=-1).tolist(), strict=True)
    return [generator.choices(tokens, chances)[0] for generator, tokens, chances in rows]
