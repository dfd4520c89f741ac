"""Run the GPU tests and then the benchmark, from a clone, with only torch, Triton, transformers and pytest.

    python benchmarks/gpu.py [any option of `splat-hf bench`]

With `--device cpu` the same tests run on a CPU, the kernels in Triton's interpreter.
"""

import argparse
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    args, bench_options = parser.parse_known_args(argv)
    os.environ["SPLAT_HF_TEST_DEVICE"] = args.device
    if args.device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported
    sys.path.insert(0, str(ROOT))

    import pytest
    import torch

    from splat_hf.cli import main as splat_hf

    if args.device != "cpu" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. Use --device cpu to try the tests in Triton's interpreter.")
    threads = torch.get_num_threads()
    status = pytest.main(["-q", "-p", "no:cacheprovider", str(ROOT / "tests" / "gpu")])
    torch.set_num_threads(threads)  # the tests run on one
    # The benchmark checks each case itself, so it is worth running even after a failed test.
    splat_hf(["bench", "--device", args.device, *bench_options])
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
