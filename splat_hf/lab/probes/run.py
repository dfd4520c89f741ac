"""The nine probes of AbstractPhil's splat attention report, made again from its descriptions on this package's ops."""

from typing import Any

import torch

from . import address, memory
from .result import Finding

PROBES: dict[str, Any] = {
    "B1": address.capacity,
    "B2": address.product_code,
    "B3": address.differentiation,
    "B4": address.composition,
    "B5": memory.storage,
    "B6": memory.overlap,
    "B7": address.rank_and_count,
    "B8": memory.sharding,
    "B9": memory.rotary,
}
SAMPLED = [name for name, probe in PROBES.items() if probe.__module__ == address.__name__]
SAMPLES, LEAST_SAMPLES, MOST_SAMPLES = 200_000, 500, 2_000_000


def run_probe(name: str, seed: int = 0, samples: int = SAMPLES) -> Finding:
    """One probe, on the CPU. Its result does not depend on which others ran before it."""
    if not LEAST_SAMPLES <= samples <= MOST_SAMPLES:
        raise ValueError(f"--samples is {samples}. Use at least {LEAST_SAMPLES}, and at most {MOST_SAMPLES:,}.")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        return PROBES[name](samples) if name in SAMPLED else PROBES[name]()
