"""Prefill time and cache size of a converted decoder beside its SDPA teacher, at 512 and 8,192 tokens.

python benchmarks/prefill.py [--model HuggingFaceTB/SmolLM2-135M] [any option of `splat-hf bench`]
"""

import sys

from splat_hf.cli import main

if __name__ == "__main__":
    main(["bench", "--cases", "model", "--tasks", "prefill", "--lengths", "512", "8192", *sys.argv[1:]])
