"""The nine probes of AbstractPhil's splat attention report, made again from its descriptions on this package's ops."""

from collections.abc import Callable

import torch

from . import address, memory
from .result import Finding

SAMPLED: dict[str, Callable[[int], Finding]] = {
    "B1": address.capacity,
    "B2": address.product_code,
    "B3": address.differentiation,
    "B4": address.composition,
    "B7": address.rank_and_count,
}
FIXED: dict[str, Callable[[], Finding]] = {
    "B5": memory.storage,
    "B6": memory.overlap,
    "B8": memory.sharding,
    "B9": memory.rotary,
}
NAMES = sorted(SAMPLED | FIXED)
SAMPLES, LEAST_SAMPLES = 200_000, 500


def run_probe(name: str, seed: int = 0, samples: int = SAMPLES) -> Finding:
    """One probe, on the CPU. Its result does not depend on which others ran before it."""
    if samples < LEAST_SAMPLES:
        raise ValueError(f"--samples is {samples}. Use at least {LEAST_SAMPLES}.")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        return SAMPLED[name](samples) if name in SAMPLED else FIXED[name]()
