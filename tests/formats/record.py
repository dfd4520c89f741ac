"""Save tiny random models in the installed release's format: `PYTHONPATH=tests python tests/formats/record.py`.

Run it once for each released `FORMAT_VERSION`, and never again for that version.
"""

import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from tiny import tiny_converted, tiny_host
from transformers import AutoModelForMaskedLM

from splat_hf import SplatConfig, SplatForCausalLM, SplatForMaskedLM, convert
from splat_hf.configuration.config import FORMAT_VERSION

SIZE = {"vocab_size": 12, "hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
HOST = SIZE | {"num_hidden_layers": 2, "max_position_embeddings": 32} | dict.fromkeys(("eos_token_id", "bos_token_id"))
ATTACHED = {"window": 2, "sinks": 1, "softmax_layers": [1], "num_anchors": 4}
MIXED = ["linear_attention", "deltaformer_attention", "full_attention"]

if __name__ == "__main__":
    torch.manual_seed(0)
    # Native options stay at their defaults, since a later change of default must not reach a saved model.
    models = {
        "converted-decoder": tiny_converted(host=tiny_host(**HOST, num_key_value_heads=2, pad_token_id=0), **ATTACHED),
        "converted-encoder": convert(tiny_host("bert", AutoModelForMaskedLM, **HOST, pad_token_id=0), **ATTACHED),
        "native-decoder": SplatForCausalLM(SplatConfig(**SIZE, layer_types=MIXED)),
        "native-encoder": SplatForMaskedLM(SplatConfig(**SIZE, num_hidden_layers=1, is_causal=False, num_codebooks=4)),
    }
    for name, model in models.items():
        folder = Path(__file__).parent / str(FORMAT_VERSION) / name
        folder.mkdir(parents=True)
        with torch.no_grad(), tempfile.TemporaryDirectory() as saved:
            for parameter in model.parameters():
                parameter.add_(0.3 * torch.randn_like(parameter))
            ids = torch.randint(1, SIZE["vocab_size"], (1, 30))
            save_file({"ids": ids, "logits": model.eval()(ids).logits}, folder / "expected.safetensors")
            model.save_pretrained(saved)
            for file in ("config.json", "model.safetensors"):
                shutil.copy(Path(saved, file), folder)
