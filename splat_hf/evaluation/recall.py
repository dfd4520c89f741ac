"""Needle recall: can the model repeat a key that it read far back?"""

import random
import string
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..data.tokens import opening_tokens
from .perplexity import evaluating

MAX_KEYS = 64
COLOURS = ["red", "blue", "green", "yellow", "black", "white", "silver", "purple"]
PLACES = ["vault", "gate", "locker", "cabin", "tower", "cellar", "garage", "office"]
WORDS = (  # noqa: SIM905
    "anchor apple badge basket bridge candle carpet castle cherry cloud copper desert dragon eagle engine feather "
    "forest garden ginger hammer harbor helmet island jacket jungle kettle ladder lemon magnet marble meadow mirror "
    "monkey needle orange palace pencil pepper pillow planet pocket rabbit river rocket saddle shadow spider tiger"
).split()


def _code(generator: random.Random) -> str:
    return "-".join("".join(generator.choices(string.ascii_uppercase + string.digits, k=4)) for _ in range(2))


KINDS: dict[str, tuple[str, Callable[[random.Random], str]]] = {
    "digits": ("number", lambda generator: str(generator.randrange(10_000, 100_000))),
    "words": ("password", lambda generator: " ".join(generator.sample(WORDS, 3))),
    "code": ("code", _code),
}


def needle_recall(
    model: Any,
    tokenizer: Any,
    filler: Sequence[int],
    length: int,
    depths: Sequence[float],
    kind: str = "digits",
    seed: int = 0,
) -> list[bool]:
    """For each depth (0 is the start, 1 the end), whether greedy decoding would return the key planted there.

    One prompt of exactly `length` tokens holds every key, each under its own name, and ends with all the questions and
    their right answers in a random order. A key is found if each of its tokens is the model's first choice. `filler`
    is repeated if it is too short. The same seed gives every model the same prompt.
    """
    if not filler:
        raise ValueError("Recall needs some filler text.")
    if not 0 < len(depths) <= MAX_KEYS or not all(0 <= depth <= 1 for depth in depths):
        raise ValueError(f"Give 1 to {MAX_KEYS} depths, each between 0 and 1; got {list(depths)}.")
    if kind not in KINDS:
        raise ValueError(f"A needle is one of {', '.join(KINDS)}; got {kind!r}.")

    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False).input_ids

    generator, (noun, draw), count = random.Random(seed), KINDS[kind], len(depths)
    names = generator.sample([f"the {colour} {place} {noun} is" for colour in COLOURS for place in PLACES], count)
    facts = [f"{name} {draw(generator)}" for name in names]
    statements = [encode(f"\nNote: {fact}.\n") for fact in facts]
    ending, answers = list[int](), {}
    for index in generator.sample(range(count), count):
        # A key is cut from its sentence, because a tokenizer may split it otherwise when it stands alone.
        asked, answered = (encode(f"\nAs noted, {text}") for text in (names[index], facts[index]))
        answers[index] = slice(len(ending) + len(asked), len(ending) + len(answered))
        ending += answered

    opening = opening_tokens(tokenizer)
    room = length - len(opening) - sum(map(len, statements)) - len(ending)
    if room < 0:
        raise ValueError(f"A prompt with {count} key(s) needs at least {length - room} tokens; the length is {length}.")
    start = generator.randrange(max(1, len(filler) - room))
    text = [filler[(start + index) % len(filler)] for index in range(room)]
    for depth, statement in sorted(zip(depths, statements, strict=True), reverse=True):
        text[round(depth * room) : round(depth * room)] = statement
    prompt = torch.tensor([opening + text + ending], device=model.device)
    with evaluating(model):
        logits = model(input_ids=prompt, use_cache=False, logits_to_keep=len(ending) + 1).logits
    guesses = logits[0, -len(ending) - 1 : -1].argmax(-1).tolist()
    return [guesses[answers[index]] == ending[answers[index]] for index in range(count)]
