"""What a teacher would gain from the matmuls that Splat models use on AMD processors: the control for their speed.

python benchmarks/matmul.py HuggingFaceTB/SmolLM2-135M [DTYPE LENGTH ROUNDS]
"""

import statistics
import sys
import time
from contextlib import nullcontext

import torch
from transformers import AutoModelForCausalLM

from splat_hf.modeling.cache import carried_cache
from splat_hf.modeling.matmul import wide_matmuls

STEPS = 16


@torch.no_grad()
def main(name: str, dtype: str = "float32", length: str = "512", rounds: str = "3") -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    ids = torch.randint(model.config.vocab_size, (1, int(length)))
    times: dict[tuple[str, bool], list[float]] = {}
    for wide in [False, True] * int(rounds):
        with wide_matmuls(model) if wide else nullcontext():
            start = time.perf_counter()
            cache = carried_cache(model(ids, logits_to_keep=1))
            middle = time.perf_counter()
            for _ in range(STEPS):
                model(ids[:, :1], **cache)
        times.setdefault(("prefill", wide), []).append(middle - start)
        times.setdefault(("decode", wide), []).append((time.perf_counter() - middle) / STEPS)
    for task in ("prefill", "decode"):
        stock, ours = (1e3 * statistics.median(times[task, wide]) for wide in (False, True))
        print(f"{task} at {length}: {stock:.1f} ms as it is, {ours:.1f} ms with them, {stock / ours:.2f}×")


if __name__ == "__main__":
    main(*sys.argv[1:])
