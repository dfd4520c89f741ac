"""The causal block's speedup over AbstractPhil's code at width 512, as the median over interleaved pairs of runs.

    python benchmarks/native_speed.py --reference MODULE

MODULE is the importable name of that `causal_hub.py`. It times prefills of 2,048 and 8,192 tokens, and a decode step
after each.
"""

import argparse
import importlib
import json
import statistics
import time

import torch
from transformers import DynamicCache

from splat_hf.conversion import from_reference

WIDTH = 512


def seconds(run, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats


def ratio(first, second, repeats=1, pairs=15):
    first(), second()
    return statistics.median(seconds(first, repeats) / seconds(second, repeats) for _ in range(pairs))


@torch.no_grad()
def against_reference(module, length):
    arguments = {"d": WIDTH, "K": 64, "D": 128, "n_const": 4}
    theirs = importlib.import_module(module).CausalSplatHUB(**arguments)
    ours, cache = from_reference(theirs.state_dict(), **arguments), DynamicCache()
    prompt, token = torch.randn(1, length + 1, WIDTH).split([length, 1], dim=1)
    expected, state = theirs.prefill(prompt)
    torch.testing.assert_close(ours(prompt, cache=cache), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours(token, cache=cache), theirs.step(token, state), atol=1e-4, rtol=1e-4)
    prefill = ratio(lambda: theirs.prefill(prompt), lambda: ours(prompt, cache=DynamicCache()))
    step = ratio(lambda: theirs.step(token, state), lambda: ours(token, cache=cache), repeats=100)
    return {"prompt": length, "prefill_speedup": round(prefill, 2), "step_speedup": round(step, 2)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--reference", required=True, metavar="MODULE")
    args = parser.parse_args()
    torch.manual_seed(0)
    for length in (2048, 8192):
        print(json.dumps(against_reference(args.reference, length)))
