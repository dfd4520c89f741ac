"""Peak memory of `splat-hf train --streaming` over one pass of a text, and over one pass of ten times that text.

python benchmarks/training_streaming.py TEXT.txt --tokenizer TOKENIZER

Each size runs in its own process: two training steps, then the rest of the pass through the Trainer's own loader.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

FLAGS = "--streaming --max_steps 2 --max_length 256 --per_device_train_batch_size 1 --save_strategy no --use_cpu"


def peak_mebibytes(data: Path, tokenizer: str) -> float:
    from splat_hf.data.rows import Rows
    from splat_hf.training.arguments import parse_arguments
    from splat_hf.training.examples import packed_examples
    from splat_hf.training.run import build_trainer

    named = [f"--data={data}", f"--tokenizer={tokenizer}", f"--output_dir={data.parent}", "--config={hidden_size: 32}"]
    trainer = build_trainer(*parse_arguments([*FLAGS.split(), *named])[:2])
    trainer.train()
    for _ in zip(packed_examples(Rows(str(data)), trainer.processing_class, 256), trainer.get_train_dataloader()):  # noqa: B905
        pass
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--copies", type=int, default=3, help="of the text in the smaller file")
    args = parser.parse_args()
    peaks = []
    for copies in (args.copies, 10 * args.copies):
        context = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, mp_context=context) as pool:
            data = Path(folder, "text.txt")
            with data.open("wb") as file:
                file.writelines([args.text.read_bytes()] * copies)
            peaks.append(pool.submit(peak_mebibytes, data, args.tokenizer).result())
            print(f"{data.stat().st_size / 1e6:.1f} MB of text: peak {peaks[-1]:.0f} MiB")
    print(f"growth: {peaks[1] / peaks[0] - 1:.1%}")


if __name__ == "__main__":
    main()
