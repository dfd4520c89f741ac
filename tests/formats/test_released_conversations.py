"""Conversations that a release saved (from `record_conversations.py`) go on as they would have."""

import functools
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from splat_hf.modeling.cache_file import CACHE_VERSION

FOLDER = Path(__file__).parent
OLD_DECODER = FOLDER / "2" / "converted-decoder"  # its `max_distance` is 20
EVERY_STEP = {"block_size": 1, "exact_tokens": 0}  # how that format evicted
close = functools.partial(assert_close, atol=1e-4, rtol=1e-4)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def go_on(model, file, ids):
    """The logits and the first layer's output, of one step and then of the other tokens."""
    cache = model.load_cache(file)
    outputs = [model(part, past_key_values=cache, output_hidden_states=True) for part in ids.tensor_split([1], dim=1)]
    return torch.cat([x.logits for x in outputs], dim=1), torch.cat([x.hidden_states[1] for x in outputs], dim=1)


def test_every_version_has_a_recording():
    recorded = {file.name for file in FOLDER.glob("*/*/conversation-?.safetensors")}
    assert recorded == {f"conversation-{version}.safetensors" for version in range(1, CACHE_VERSION + 1)}


@pytest.mark.parametrize(
    ("name", "version"), [("2/native-decoder", 1), ("3/native-decoder", 2), ("3/converted-decoder", 2)]
)
def test_a_released_conversation_goes_on(name, version):
    folder = FOLDER / name
    model, expected = AutoModelForCausalLM.from_pretrained(folder), load_file(folder / "expected.safetensors")
    logits, _ = go_on(model, folder / f"conversation-{version}.safetensors", expected["ids"][:, 24:])
    close(logits, expected["logits"][:, 24:])


def test_version_1_gives_its_old_logits_within_max_distance():
    """This file holds 12 tokens."""
    model = AutoModelForCausalLM.from_pretrained(OLD_DECODER, **EVERY_STEP)
    expected = load_file(OLD_DECODER / "expected.safetensors")
    logits, _ = go_on(model, OLD_DECODER / "conversation-1-short.safetensors", expected["ids"][:, 12:21])
    close(logits, expected["logits"][:, 12:21])


def test_version_1_gets_its_far_keys_back_and_goes_on_across_a_shift():
    """Only the first layer's keys and values are the same whichever release read the 24 tokens."""
    model = AutoModelForCausalLM.from_pretrained(OLD_DECODER, **EVERY_STEP)
    ids = load_file(OLD_DECODER / "expected.safetensors")["ids"].repeat(1, 2)
    _, states = go_on(model, OLD_DECODER / "conversation-1.safetensors", ids[:, 24:])
    close(states, model(ids, output_hidden_states=True).hidden_states[1][:, 24:])


def test_version_1_opens_with_the_default_block_and_its_steps_equal_one_pass():
    model, file = AutoModelForCausalLM.from_pretrained(OLD_DECODER), OLD_DECODER / "conversation-1.safetensors"
    ids, cache = load_file(OLD_DECODER / "expected.safetensors")["ids"], model.load_cache(file)
    steps = [model(token, past_key_values=cache).logits for token in ids.split(1, dim=1)]
    close(torch.cat(steps, dim=1), go_on(model, file, ids)[0])
    assert cache.layers[0].state.count.tolist() == [24 + 30]
