"""Untrained top-1 recall of 256 random pairs after a quarter of them are rewritten, under each write rule.

    python benchmarks/native_recall.py

The memory has 4 codebooks of 64 anchors at address width 32, and reads through the frames it writes through.
"""

import json

import torch
from torch.nn.functional import normalize

from splat_hf.ops.codes import concatenated_code, unit_vectors
from splat_hf.ops.delta import delta_scan
from splat_hf.ops.scan import causal_scan

PAIRS, REWRITTEN, WIDTH = 256, 64, 128


def recall(beta, seed):
    """The share of rewritten and of untouched keys whose read is nearest their latest value. No beta: plain writes."""
    torch.manual_seed(seed)
    frames = torch.nn.init.orthogonal_(torch.empty(4 * 32, WIDTH))
    codes = concatenated_code(torch.randn(1, PAIRS, WIDTH) @ frames.T, torch.randn(4, 64, 32), 0.1)[:, None]
    values = normalize(torch.randn(1, 1, PAIRS + REWRITTEN, WIDTH), dim=-1)
    keys = torch.cat([codes, codes[:, :, :REWRITTEN]], dim=2)
    if beta is None:
        memory = causal_scan(keys, keys, values)[-1][..., :-1]
    else:
        keys = unit_vectors(keys)
        memory = delta_scan(keys, keys, values, torch.full(keys.shape[:3], beta))[-1]
    latest = torch.cat([PAIRS + torch.arange(REWRITTEN), torch.arange(REWRITTEN, PAIRS)])
    correct = ((codes @ memory @ values.mT).argmax(dim=-1)[0, 0] == latest).float()
    return correct[:REWRITTEN].mean().item(), correct[REWRITTEN:].mean().item()


if __name__ == "__main__":
    for beta in (None, 0.5, 0.75, 1.0):
        rewritten, untouched = torch.tensor([recall(beta, seed) for seed in range(10)]).mean(dim=0).tolist()
        row = {"write_rule": "add" if beta is None else "delta", "beta": beta}
        print(json.dumps(row | {"rewritten": round(rewritten, 3), "untouched": round(untouched, 3)}))
