"""How much a process grows while a native model of the default width reads 100,000 tokens without gradients.

    python benchmarks/native_memory.py [--packed] [FIELD=JSON ...]

The figure is the peak resident size, less the size before the call and the output. It needs Linux.
"""

import argparse
import json
import resource
from pathlib import Path

import torch

from splat_hf import SplatConfig, SplatModel

LENGTH = 100_000

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--packed", action="store_true", help="padding, and three documents")
    parser.add_argument("fields", nargs="*", metavar="FIELD=JSON", help="of SplatConfig")
    args = parser.parse_args()
    fields = {name: json.loads(value) for name, value in (field.split("=") for field in args.fields)}
    model, columns = SplatModel(SplatConfig(**{"num_hidden_layers": 2} | fields)).eval(), torch.arange(LENGTH)[None]
    layout = {"attention_mask": columns >= 5, "position_ids": columns % 40_000} if args.packed else {}
    before = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    with torch.no_grad():
        output = model(columns % 1000, **layout).last_hidden_state
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"{(peak - before - output.nbytes) / 1e6:.0f} MB beyond the weights and the output")
