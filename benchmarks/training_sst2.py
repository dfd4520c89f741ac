"""Fine-tune a softmax decoder and its conversion alike for classification, and compare their dev accuracy.

python benchmarks/training_sst2.py train.tsv dev.tsv WORK_FOLDER

A step whose result is already in WORK_FOLDER is skipped. The two controls shut the gate of every splat layer, which
leaves the window and the sinks alone: once after fine-tuning, and once (with --train-control) before it.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from splat_hf.cli import main as splat_hf
from splat_hf.evaluation.health import splat_modules

RECIPE = Path(__file__).parents[1] / "examples" / "recipes" / "classification.yaml"
CONVERSION = "--window 8 --sinks 1 --slots 0 --softmax-layers 0 --train lora --length 64 --tokens 12288"


def command(*argv: object) -> None:
    start = time.process_time()
    splat_hf([str(part) for part in argv])
    print(f"{argv[0]} took {time.process_time() - start:.0f} s of CPU time", flush=True)


def shut_gates(auto, source: Path, target: Path) -> Path:
    model = auto.from_pretrained(source)
    for _, layer in splat_modules(model):
        torch.nn.init.constant_(layer.gate_bias, -1e4)
    model.save_pretrained(target)
    AutoTokenizer.from_pretrained(source).save_pretrained(target)
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("dev")
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--conversion", default=CONVERSION, help="the flags of `splat-hf convert`, in quotes")
    parser.add_argument("--train-control", action="store_true")
    args = parser.parse_args()

    converted = args.work / "converted"
    if not (converted / "config.json").exists():
        command("convert", args.model, converted, "--data", args.train, *args.conversion.split())
    starts = {"teacher": args.model, "splat": converted}
    if args.train_control:
        starts["window"] = shut_gates(AutoModelForCausalLM, converted, args.work / "converted-shut")
    for name, start in starts.items():
        results = args.work / name / "results.json"
        if not results.exists():
            data = ("--data", args.train, "--eval_data", args.dev, "--output_dir", results.parent)
            command("train", RECIPE, "--model", start, *data, "--save_strategy", "no", "--disable_tqdm", "true")
        print(f"{name}: dev accuracy {json.loads(results.read_text())['eval_accuracy']:.4f}")
    print("splat, with its gates shut after fine-tuning:")
    shut = shut_gates(AutoModelForSequenceClassification, args.work / "splat", args.work / "splat-shut")
    command("eval", shut, "--data", args.dev)


if __name__ == "__main__":
    main()
