"""Pass-key recall: can the model repeat a number that it read far back?"""

import random
from collections.abc import Sequence
from typing import Any

import torch

from ..data.tokens import opening_tokens
from .perplexity import evaluating

ANSWER_TOKENS = 8  # a space and five digits take at most seven
STATEMENT = "\nNote this down: the vault code is {key}.\n"
QUESTION = "\nAs noted above, the vault code is"


def passkey_recall(
    model: Any, tokenizer: Any, filler: list[int], length: int, depths: Sequence[float], seed: int = 0
) -> list[bool]:
    """For each depth (0 is the start, 1 the end), whether greedy decoding returns a five-digit key planted there.

    Each prompt has exactly `length` tokens. `filler` is repeated if it is too short. The same seed gives every model
    the same prompts.
    """
    if not filler:
        raise ValueError("Pass-key recall needs some filler text.")
    if not all(0 <= depth <= 1 for depth in depths):
        raise ValueError(f"Depths must lie between 0 and 1; got {list(depths)}.")

    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False).input_ids

    opening, question, generator = opening_tokens(tokenizer), encode(QUESTION), random.Random(seed)
    found = []
    for depth in depths:
        key = str(generator.randrange(10_000, 100_000))
        statement = encode(STATEMENT.format(key=key))
        room = length - len(opening) - len(statement) - len(question)
        if room < 0:
            raise ValueError(f"A pass-key prompt needs at least {length - room} tokens; the length is {length}.")
        start = generator.randrange(max(1, len(filler) - room))
        text = [filler[(start + index) % len(filler)] for index in range(room)]
        cut = round(depth * room)
        prompt = torch.tensor([opening + text[:cut] + statement + text[cut:] + question], device=model.device)
        with evaluating(model):
            output = model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=ANSWER_TOKENS,
                do_sample=False,
                num_beams=1,
                repetition_penalty=1.0,  # a checkpoint's own penalty would punish copying the key
                use_cache=True,
                pad_token_id=tokenizer.pad_token_id or 0,
            )
        found.append(key in tokenizer.decode(output[0, length:]))
    return found
