"""What each training aid does to a small native decoder, and whether the health check tells a collapse from health.

python benchmarks/training_aids.py TEXT.txt

Nine tenths of the text train a tokenizer and the models; the last tenth scores them.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast, PrinterCallback

from splat_hf.training.arguments import parse_arguments
from splat_hf.training.run import build_trainer

STOCK = "Trainer's own groups (addresses decay)"
ARMS = {
    STOCK: "",
    "no decay on addresses (default)": "",
    "address rate x 10": "--address_learning_rate 2e-2",
    "address warm-up from x 10": "--address_warmup_steps 50",
    "address warm-up from 0": "--address_warmup_steps 50 --address_warmup_factor 0",
    "Muon with AdamW": "--muon",
    "learning rate 1": "--learning_rate 1",
}
COMMON = (
    "--max_length 64 --per_device_train_batch_size 8 --weight_decay 0.1 --warmup_steps 20 "
    "--lr_scheduler_type cosine --health_steps 25 --save_strategy no --disable_tqdm true --use_cpu --report_to none"
)


def prepare(text: Path, folder: Path) -> list[str]:
    """Write the two parts of the text and a tokenizer of 1,024 tokens; return the flags that name them."""
    lines = text.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    cut = len(lines) * 9 // 10
    (folder / "train.txt").write_text("".join(lines[:cut]), encoding="utf-8")
    (folder / "held.txt").write_text("".join(lines[cut:]), encoding="utf-8")
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator(lines[:cut], vocab_size=1024, special_tokens=["<eos>"], show_progress=False)
    pieces.save(str(folder / "tokenizer.json"))
    PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), eos_token="<eos>").save_pretrained(folder)
    paths = {"tokenizer": folder, "data": folder / "train.txt", "eval_data": folder / "held.txt", "output_dir": folder}
    return [f"--{name}={path}" for name, path in paths.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--config", default='{"hidden_size": 64, "num_hidden_layers": 2}')
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        common = [*prepare(args.text, Path(folder)), *COMMON.split(), f"--config={args.config}"]
        print("| Setting | Held-out loss | Range over seeds | Effective rank, first to last | Collapse warnings |")
        print("|---|---|---|---|---|")
        for name, flags in ARMS.items():
            losses, ranks, warned = [], [], 0
            for seed in range(args.seeds):
                argv = [*common, f"--max_steps={args.steps}", f"--seed={seed}", *flags.split()]
                argv += [] if "--learning_rate" in argv else ["--learning_rate=2e-3"]
                trainer = build_trainer(*parse_arguments(argv)[:2])
                trainer.remove_callback(PrinterCallback)
                if name == STOCK:
                    trainer.optimizer_cls_and_kwargs = None
                trainer.train()
                checks = [entry for entry in trainer.state.log_history if "health/collapsing" in entry]
                ranks.append([checks[index]["health/effective_rank"] for index in (0, -1)])
                warned += any(check["health/collapsing"] for check in checks)
                losses.append(trainer.evaluate()["eval_loss"])
            first, last = map(statistics.mean, zip(*ranks, strict=True))
            print(
                f"| {name} | {statistics.mean(losses):.3f} | {min(losses):.3f} to {max(losses):.3f} "
                f"| {first:.0f} to {last:.0f} | {warned} of {args.seeds} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
