"""Peak memory of the causal block without gradients, at 13,107 and 131,072 tokens.

    python benchmarks/native_memory.py

The peak is that of live tensors, input and output included, from the allocations that torch's profiler records.
"""

import itertools
import json

import torch
from torch.profiler import ProfilerActivity, profile

from splat_hf import CausalSplatAttention

WIDTH = 512


@torch.no_grad()
def peak_mebibytes(layer, length):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        layer(torch.randn(1, length, WIDTH))
    events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(itertools.accumulate(changes)) / 2**20


if __name__ == "__main__":
    for write_rule in ("add", "delta"):
        layer = CausalSplatAttention(WIDTH, write_rule=write_rule)
        short, long = peak_mebibytes(layer, 13_107), peak_mebibytes(layer, 131_072)
        row = {"short_mib": round(short), "long_mib": round(long), "ratio": round(long / short, 2)}
        print(json.dumps({"write_rule": write_rule} | row))
