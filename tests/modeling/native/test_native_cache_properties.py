"""Random sequences of what users do to a native model's cache, each step of which must equal one pass."""

import copy
import random

import pytest
import torch
from native_models import DELTAFORMER, SOFTMAX, SPLAT, native
from torch.testing import assert_close
from transformers import DynamicCache, StaticCache

from splat_hf.modeling.native.trunk import CACHE_NAME

MODELS = {
    "add": lambda: native("splat"),
    "delta": lambda: native("splat", write_rule="delta"),
    "mixed": lambda: native("mixed", layer_types=[DELTAFORMER, SOFTMAX, SPLAT]),
}


class Conversation:
    """A model, its cache, and every token, mask column and position that the cache should stand for."""

    def __init__(self, kind, seed):
        self.model, self.random = MODELS[kind]().double(), random.Random(seed)
        self.static = seed % 4 == 0
        self.cache = StaticCache(self.model.config, 256) if self.static else DynamicCache()
        self.tokens, self.mask, self.positions = torch.zeros(3, 2, 0, dtype=torch.long)
        self.exact = True
        torch.manual_seed(seed)

    def feed(self, count, restart=0.0, padding=0.2):
        rows = len(self.tokens)
        tokens, live = torch.randint(1, 40, (rows, count)), torch.rand(rows, count) >= padding
        positions, starts = torch.zeros_like(tokens), torch.rand(rows, count) < restart
        for row in range(rows):
            last = [-1, *self.positions[row][self.mask[row] == 1].tolist()][-1]
            for column in live[row].nonzero().flatten().tolist():
                first = self.random.choice([0, 2]) if last >= 2 else 0
                positions[row, column] = last = first if starts[row, column] else last + 1
        for name, new in (("tokens", tokens), ("mask", live.long()), ("positions", positions)):
            setattr(self, name, torch.cat([getattr(self, name), new], dim=1))
        given = positions if restart or self.random.random() < 0.5 else None
        with self.random.choice([torch.no_grad] if self.static else [torch.no_grad, torch.inference_mode])():
            got = self.model(tokens, self.mask, given, **{CACHE_NAME: self.cache}).logits
            want = self.model(self.tokens, self.mask, self.positions, use_cache=False).logits[:, -count:]
        tolerance = 1e-7 if self.exact else 2e-3
        assert_close(got[live], want[live], atol=tolerance, rtol=tolerance)

    def prompt(self):
        self.feed(self.random.randint(2, 9))

    def step(self):
        self.feed(1)

    def start_documents(self):
        self.feed(self.random.randint(1, 6), restart=0.5)

    def keep(self, index):
        self.tokens, self.mask, self.positions = self.tokens[index], self.mask[index], self.positions[index]

    def reorder(self):
        rows = torch.randint(len(self.tokens), (len(self.tokens),))
        self.cache.reorder_cache(rows)
        self.keep(rows)

    def repeat_and_select(self):
        if not self.static:
            rows = torch.randint(2 * len(self.tokens), (self.random.randint(1, 3),))
            self.cache.batch_repeat_interleave(2)
            self.cache.batch_select_indices(rows)
            self.keep(rows // 2)

    @torch.no_grad()
    def crop(self):
        """Some tokens are taken back while the weights are others than those that wrote them."""
        if not self.static:
            self.cache.activate_past_recording()
            self.feed(5, restart=0.2)
            weights, count = copy.deepcopy(self.model.state_dict()), self.random.randint(1, 5)
            self.shake(self.model)
            self.cache.crop(-count)
            self.model.load_state_dict(weights)
            self.keep((slice(None), slice(-count)))
            for layer in self.cache.layers:
                getattr(layer, "stop_recording", lambda: None)()

    def copy(self):
        """The copy goes on as if the original had not."""
        spare = copy.deepcopy((self.cache, self.tokens, self.mask, self.positions))
        self.step()
        self.cache, self.tokens, self.mask, self.positions = spare

    def cast(self):
        if not self.static:  # whose stock layers keep their first dtype
            self.model.to(torch.float32 if self.model.dtype == torch.float64 else torch.float64)
            self.exact = False

    @torch.no_grad()
    def shake(self, *modules):
        for module in modules:
            for parameter in module.parameters():
                parameter.add_(0.05 * torch.randn_like(parameter))

    def change_the_reading_weights(self):
        """No cached number depends on these, so one pass under the new weights is still the truth."""
        last = self.model.model.layers[-1]
        self.shake(last.self_attn.q_proj, last.self_attn.v_proj, last.self_attn.o_proj, last.mlp)

    def change_all_weights_and_start_anew(self):
        self.shake(self.model)
        self.feed(1, restart=1.0, padding=0.0)


ACTIONS = ["prompt", "step", "step", "start_documents", "reorder", "repeat_and_select", "crop", "copy", "cast"]
ACTIONS += ["change_the_reading_weights", "change_all_weights_and_start_anew"]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("kind", MODELS)
def test_whatever_is_done_to_a_cache_the_logits_equal_one_pass(kind, seed):
    conversation = Conversation(kind, seed)
    conversation.feed(3, padding=0.0)
    for action in conversation.random.choices(ACTIONS, k=16):
        getattr(conversation, action)()
    conversation.step()
