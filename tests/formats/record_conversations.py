"""Save a conversation of each recorded decoder: `python tests/formats/record_conversations.py`.

Run it once for each released `CACHE_VERSION`, and never again for that version.
"""

from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from splat_hf.configuration.config import FORMAT_VERSION
from splat_hf.modeling.cache import carried_cache
from splat_hf.modeling.cache_file import CACHE_VERSION

if __name__ == "__main__":
    for name in ("converted-decoder", "native-decoder"):
        folder = Path(__file__).parent / str(FORMAT_VERSION) / name
        file = folder / f"conversation-{CACHE_VERSION}.safetensors"
        assert not file.exists(), file
        model, ids = AutoModelForCausalLM.from_pretrained(folder), load_file(folder / "expected.safetensors")["ids"]
        with torch.no_grad():
            output = model(ids[:, :24], position_ids=torch.arange(24)[None], use_cache=True)
        model.save_cache(*carried_cache(output).values(), file)
