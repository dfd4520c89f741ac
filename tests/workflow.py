"""Helpers shared by the training tests."""

import os
import random
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

ROOT = Path(__file__).parents[1]
QUIET = {"use_cpu": True, "disable_tqdm": True, "report_to": "none"}
SMALL = QUIET | {"max_length": 32, "max_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 1e-3}


def flags(**options):
    return [part for name, value in options.items() if value is not None for part in (f"--{name}", str(value))]


def run(output_dir, *recipe, **options):
    """A tiny run of `splat-hf train` in this process."""
    from splat_hf.training.run import train  # needs `datasets`, which a GPU machine may lack

    return train([*map(str, recipe), *flags(**SMALL | options, output_dir=output_dir)])


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def largest_difference(first, second):
    first, second = weights(first), weights(second)
    assert first.keys() == second.keys()
    return max((first[name] - second[name]).abs().max().item() for name in first)


def changed(first, second):
    first, second = weights(first), weights(second)
    return {name for name in first if not torch.equal(first[name], second[name])}


def sentences(count, seed=0):
    """Sentences of uneven length that end in "good" or "bad", with that word's index."""
    generator = random.Random(seed)
    for index in range(count):
        words = generator.choices(["the", "film", "was", "very", "a", "plot", "so"], k=generator.randint(2, 6))
        yield " ".join([*words, ("bad", "good")[index % 2]]), index % 2


def python(*arguments, check=True, **environment):
    paths = [str(ROOT / "tests"), str(ROOT / "tests" / "training"), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"} | environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert not check or done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done
