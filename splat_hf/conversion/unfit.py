"""How the survey turns whatever goes wrong in a trial into the reason for a refusal."""

from collections.abc import Iterator
from contextlib import contextmanager

import transformers

from ..modeling.hosts.mask import LazyMask

NOT_ON_INTERFACE = "its layers do not each have one attention on Transformers' attention interface"
OWN_MASK = "it edits the attention mask itself, or does not hand it to an attention function"
OWN_GENERATION = "a converted copy of it does not generate as its teacher does"


class Unfit(Exception):
    """Why a host cannot be converted."""


@contextmanager
def blaming(reason: str) -> Iterator[None]:
    try:
        yield
    except Unfit:
        raise
    except Exception as error:  # a host may fail in any way
        if LazyMask.__name__ in str(error):
            raise Unfit(OWN_MASK) from error
        raise Unfit(f"{reason} ({type(error).__name__}: {str(error).strip().partition(chr(10))[0][:120]})") from error


@contextmanager
def quietly() -> Iterator[None]:
    """What Transformers has to say of the copy does not concern the user's model."""
    before = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        yield
    finally:
        transformers.logging.set_verbosity(before)
