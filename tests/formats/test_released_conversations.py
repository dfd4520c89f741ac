"""Conversations that a release saved (from `record_conversations.py`) go on as they would have."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from splat_hf.modeling.cache_file import CACHE_VERSION


@pytest.mark.parametrize("version", range(1, CACHE_VERSION + 1))
@pytest.mark.parametrize("name", ["converted-decoder", "native-decoder"])
@torch.no_grad()
def test_a_released_conversation_goes_on(version, name):
    folder = Path(__file__).parent / "2" / name
    model, expected = AutoModelForCausalLM.from_pretrained(folder), load_file(folder / "expected.safetensors")
    cache = model.load_cache(folder / f"conversation-{version}.safetensors")
    logits = [model(part, past_key_values=cache).logits for part in expected["ids"][:, 24:].split([1, 5], dim=1)]
    assert_close(torch.cat(logits, dim=1), expected["logits"][:, 24:], atol=1e-4, rtol=1e-4)
