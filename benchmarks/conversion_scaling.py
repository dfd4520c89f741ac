"""How a conversion's memory and work grow with the token budget, the depth and the width, on small random Llamas.

    python benchmarks/conversion_scaling.py TEXT.txt

Layers are recomputed in backward, as they are in a large model. Memory is the peak of live tensors beyond the host's
weights. Work is matmul FLOPs for each token of the budget, over the parameters in the host's layers.
"""

import copy
import sys
import tempfile
from pathlib import Path

from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM

from splat_hf.conversion import teacher
from splat_hf.conversion.calibration import open_calibration
from splat_hf.conversion.pipeline import train_conversion
from splat_hf.conversion.recipe import Recipe
from splat_hf.conversion.workspace import Workspace
from splat_hf.lab.bench.measure import Meter

CASES = [(128, 2, 12_288), (128, 2, 36_864), (128, 4, 12_288), (256, 2, 12_288)]


def measure(width, layers, tokens):
    shape = {
        "num_attention_heads": width // 64,
        "num_key_value_heads": width // 128,
        "intermediate_size": 7 * width // 2,
    }
    host = LlamaForCausalLM(LlamaConfig(vocab_size=384, hidden_size=width, num_hidden_layers=layers, **shape))
    parameters = sum(parameter.numel() for parameter in host.model.layers.parameters())
    recipe = Recipe(softmax_layers=0, tokens=tokens)
    calibration = open_calibration([sys.argv[1]], ByT5Tokenizer(), copy.deepcopy(host.config), recipe)
    with tempfile.TemporaryDirectory() as folder, Meter() as meter:
        train_conversion(host, lambda model: calibration, recipe, Workspace(Path(folder), {}))
    return f"{meter.peak_bytes / 2**20:.0f} | {meter.flops / tokens / parameters:.1f}"


if __name__ == "__main__":
    teacher.ACTIVATION_BUDGET = 0
    rows = [
        f"| {width} | {layers} | {tokens:,} | {measure(width, layers, tokens)} |" for width, layers, tokens in CASES
    ]
    print(
        "| Width | Layers | Tokens | Peak MiB | FLOPs a token and parameter |", "|---|---|---|---|---|", *rows, sep="\n"
    )
