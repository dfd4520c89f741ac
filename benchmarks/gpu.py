"""Run the GPU tests and then the benchmark, from a clone, with only torch, Triton, transformers and pytest.

    python benchmarks/gpu.py [--model NAME] [--results FILE]    the default plan, and the targets for an H100
    python benchmarks/gpu.py OTHER OPTIONS OF `splat-hf bench`  that plan alone

With `--device cpu` the same tests run on a CPU, the kernels in Triton's interpreter.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The task, length and batch size, and the speed over the eager teacher that a converted decoder should have in bf16.
TARGETS = [("prefill", 2048, 1, 1), ("prefill", 32768, 1, 4), ("decode", 32768, 32, 8)]


def bench(*options: object) -> int:
    from splat_hf.cli import main

    try:
        main(["bench", *map(str, options)])
    except SystemExit as ending:
        if ending.code != 1:
            raise
        return 1
    return 0


def measure_targets(options: list[str], results: Path) -> int:
    """Print each target beside what was measured. A miss is a result: only a failed case is an error."""
    from splat_hf.lab.bench.report import read_results, speedup

    status, verdicts = 0, []
    for task, length, batch, target in TARGETS:
        sizes = ["--decode-batch", batch, "--compile"] if task == "decode" else ["--batch", batch]
        plan = ["--cases", "model", "--dtype", "bfloat16", "--tasks", task, "--lengths", length, *sizes]
        before = read_results(results)["rows"] if results.exists() else []
        status |= bench(*options, *plan, "--results", results)
        rows = [row for row in read_results(results)["rows"] if row not in before] if results.exists() else []
        for row in (row for row in rows if row["rival"].startswith("splat")):
            ratio = speedup(row, rows)
            found = "not measured" if ratio is None else f"{ratio:.2f}×, {'met' if ratio >= target else 'missed'}"
            verdicts.append(f"- {task} at {length:,}, batch {batch}, {row['rival']}: target {target}×; {found}")
    print("\n### Targets\n", *verdicts, sep="\n")
    return status


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--model")
    parser.add_argument("--results", type=Path)
    args, plan = parser.parse_known_args(argv)
    os.environ["SPLAT_HF_TEST_DEVICE"] = args.device
    if args.device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported
    sys.path.insert(0, str(ROOT))

    import pytest
    import torch

    if args.device != "cpu" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. Use --device cpu to try the tests in Triton's interpreter.")
    threads = torch.get_num_threads()
    status = int(pytest.main(["-q", "-p", "no:cacheprovider", str(ROOT / "tests" / "gpu")]))
    torch.set_num_threads(threads)  # the tests run on one
    # The benchmark checks each case itself, so it is worth running even after a failed test.
    options = ["--device", args.device, *(["--model", args.model] if args.model else [])]
    status |= bench(*options, *plan, *(["--results", args.results] if args.results else []))
    if not plan and args.device != "cpu":
        with tempfile.TemporaryDirectory() as folder:
            status |= measure_targets(options, args.results or Path(folder, "targets.json"))
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
