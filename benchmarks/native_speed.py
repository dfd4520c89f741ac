"""Ratios of time for the two splat blocks at width 512, each the median over interleaved pairs of runs.

    python benchmarks/native_speed.py [--reference MODULE]

It gives the time per token at 32,768 tokens over that at 2,048. With the importable name of AbstractPhil's
`causal_hub.py`, it also gives the speedup over that code for prefills of 2,048 and 8,192 tokens and for a decode step.
"""

import argparse
import importlib
import json
import statistics
import time

import torch
from transformers import DynamicCache

from splat_hf import CausalSplatAttention, SplatAttention
from splat_hf.conversion import from_reference

WIDTH, SHORT, LONG = 512, 2048, 32768


def seconds(run, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats


def ratio(first, second, repeats=(1, 1), pairs=5):
    first(), second()
    return statistics.median(seconds(first, repeats[0]) / seconds(second, repeats[1]) for _ in range(pairs))


def growth(layer, backward):
    def runner(length):
        x = torch.randn(1, length, WIDTH, requires_grad=backward)
        return lambda: torch.autograd.grad(layer(x).sum(), [x, *layer.parameters()]) if backward else layer(x)

    with torch.set_grad_enabled(backward):
        return round(ratio(runner(LONG), runner(SHORT), repeats=(1, 4), pairs=3) * SHORT / LONG, 2)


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
    step = ratio(lambda: theirs.step(token, state), lambda: ours(token, cache=cache), repeats=(100, 100))
    return {"prompt": length, "prefill_speedup": round(prefill, 2), "step_speedup": round(step, 2)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--reference")
    args = parser.parse_args()
    torch.manual_seed(0)
    if args.reference:
        for length in (SHORT, 8192):
            print(json.dumps(against_reference(args.reference, length)))
    for name, layer in (("bidirectional", SplatAttention(WIDTH)), ("causal", CausalSplatAttention(WIDTH))):
        row = {"forward_growth": growth(layer, backward=False), "training_growth": growth(layer, backward=True)}
        print(json.dumps({"block": name} | row))
