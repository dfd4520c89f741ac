"""What a decode step keeps between calls, when something else happens between them."""

import copy
import pickle
from itertools import pairwise

import pytest
import torch
from tiny import tiny_converted, tiny_host, tokens
from torch.testing import assert_close
from transformers import DynamicCache, StaticCache

from splat_hf.modeling.cache import carried_cache

IDS = tokens(1, 34)


@pytest.fixture
def model():
    return tiny_converted(host=tiny_host("gpt2", num_hidden_layers=1), softmax_layers=[])


@torch.no_grad()
def read(model, cache, *edges):
    """The last logits, after one call for the tokens between each two edges."""
    name = next(iter(carried_cache(model(IDS[:, :1]))))
    return [model(IDS[:, first:end], **{name: cache}).logits[:, -1] for first, end in pairwise(edges)][-1]


def test_a_model_that_has_decoded_and_then_trained_can_be_copied(model):
    read(model, DynamicCache(), 0, 30, 31)
    model(IDS, labels=IDS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert_close(copy.deepcopy(model)(IDS).logits, model(IDS).logits)


def test_a_conversation_goes_on_after_another_that_ran_in_another_dtype(model):
    read(model, cache := DynamicCache(), 0, 30, 31)
    with torch.autocast("cpu"):
        read(model, DynamicCache(), 0, 30, 31)
    assert_close(read(model, cache, 31, 32), read(model, DynamicCache(), 0, 32), atol=1e-4, rtol=1e-4)


def test_a_cache_that_is_pickled_between_two_steps_goes_on(model):
    read(model, cache := DynamicCache(), 0, 20, 21)
    twin = pickle.loads(pickle.dumps(cache))
    assert_close(read(model, twin, *range(21, 31)), read(model, DynamicCache(), 0, 30), atol=1e-4, rtol=1e-4)


def test_a_full_static_cache_is_an_error(model):
    read(model, cache := StaticCache(model.config, max_cache_len=11), 0, 10, 11)
    with pytest.raises(RuntimeError, match=r"Static cache is full.*max_cache_len"):
        read(model, cache, 11, 12)


def test_drafted_tokens_may_run_past_the_end_of_a_static_cache(model):
    read(model, cache := StaticCache(model.config, max_cache_len=11), 0, 8)
    cache.layers[0].activate_past_recording()
    read(model, cache, 8, 14)
    with torch.no_grad():
        cache.crop(-4)
    assert_close(read(model, cache, 10, 11), read(model, DynamicCache(), 0, 11), atol=1e-4, rtol=1e-4)
