import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tiny import tiny_converted, tiny_host, tiny_tokenizer

from splat_hf import SplatConfig, SplatForCausalLM, SplatModel
from splat_hf.evaluation import perplexity as perplexity_module
from splat_hf.evaluation.health import anchor_usage, effective_rank, measure_health, merged_anchors
from splat_hf.evaluation.metrics import task_metrics
from splat_hf.evaluation.recall import needle_recall

SIZE = {"vocab_size": 259, "hidden_size": 32, "num_hidden_layers": 2}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
LONGROPE |= {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
DECODERS = {
    "softmax": lambda: tiny_host("gpt2"),
    "capped": lambda: tiny_host("gemma2", final_logit_softcapping=1.0),
    "longrope": lambda: tiny_host("llama", max_position_embeddings=64, rope_parameters=LONGROPE),
    "converted": lambda: tiny_converted("llama", window=4, sinks=1, softmax_layers=[1]),
    "native": lambda: SplatForCausalLM(SplatConfig(**SIZE, initializer_range=0.2)),
}


@pytest.mark.parametrize("kind", DECODERS)
def test_perplexity_in_pieces_equals_the_loss_of_one_pass(kind, monkeypatch):
    torch.manual_seed(0)
    model, windows, widths = DECODERS[kind]().eval(), torch.randint(3, 200, (2, 30)), []
    expected = model(windows, labels=windows).loss.exp().item()
    assert perplexity_module.perplexity(model.train(), windows) == pytest.approx(expected, rel=1e-5)
    monkeypatch.setattr(perplexity_module, "LOGITS_BUDGET", 7 * model.config.vocab_size)
    model.lm_head.register_forward_hook(lambda module, args, logits: widths.append(logits.shape[1]))
    assert perplexity_module.perplexity(model, windows) == pytest.approx(expected, rel=1e-5)
    assert max(widths) == 7
    assert model.training


class Copier(torch.nn.Module):
    """Predicts what followed the longest earlier match of the text so far, among the tokens from `reach` on."""

    device = "cpu"

    def __init__(self, reach, slip=None):
        super().__init__()
        self.reach, self.slip, self.prompts = reach, slip, []

    def forward(self, input_ids, use_cache, logits_to_keep):
        self.prompts.append(input_ids)
        text, guesses = bytes(input_ids[0].tolist()), []
        for end in range(len(text) - logits_to_keep + 1, len(text) + 1):
            matches = ((text.find(text[end - size : end], self.reach, end - 1), size) for size in range(40, 0, -1))
            guesses.append(next((text[at + size] for at, size in matches if at >= 0), 0))
        if self.slip:
            guesses[self.slip] = 258
        return SimpleNamespace(logits=torch.eye(259)[guesses][None])


@pytest.mark.parametrize("kind", ["digits", "words", "code"])
def test_recall_finds_only_the_keys_within_a_readers_reach(kind):
    tokenizer, depths = tiny_tokenizer(), [0.7, 0, 1, 0.3]
    filler, reader = tokenizer("some words ").input_ids, Copier(reach=900)
    assert needle_recall(reader, tokenizer, filler, 2000, depths, kind) == [True, False, True, False]
    assert [prompt.shape for prompt in reader.prompts] == [(1, 2000)]
    assert all(needle_recall(Copier(0), tokenizer, filler, 2000, depths, kind))
    assert sum(needle_recall(Copier(0, slip=-2), tokenizer, filler, 2000, depths, kind)) == 3  # one key's last token
    with pytest.raises(ValueError, match="needs at least"):
        needle_recall(reader, tokenizer, filler, 20, [0.5], kind)


def test_task_metrics_match_values_worked_by_hand():
    scores = task_metrics(np.eye(3)[[0, 0, 1, 2]], np.array([0, 1, 1, 1]))
    assert scores == pytest.approx({"accuracy": 0.5, "macro_f1": (2 / 3 + 1 / 2 + 0) / 3})
    scores = task_metrics(np.array([[1.0], [2.0], [4.0]]), np.array([1.0, 1.0, 3.0]))
    assert scores == pytest.approx({"mse": 2 / 3, "pearson": 2.5 / math.sqrt(7), "spearman": math.sqrt(3) / 2})


def test_health_measures_have_known_values_at_their_extremes():
    assert effective_rank(torch.eye(8) * torch.tensor([1e4] + [1] * 7)) == pytest.approx(8)
    assert effective_rank(torch.ones(20, 8)) == pytest.approx(1)
    assert anchor_usage(torch.eye(8)[:, None]) == pytest.approx(1)
    assert anchor_usage(torch.eye(8)[[0, 0, 0], None]) == pytest.approx(1 / 8)
    assert merged_anchors(torch.eye(4)[None]) == 0
    assert merged_anchors(torch.cat([torch.eye(4)[:3], -2 * torch.eye(4)[:1]])[None]) == 0.5


@pytest.mark.parametrize("kind", ["converted", "native", "encoder"])
def test_padding_does_not_change_a_models_health(kind):
    torch.manual_seed(0)
    model = SplatModel(SplatConfig(**SIZE, is_causal=False)) if kind == "encoder" else DECODERS[kind]()
    tokens = torch.randint(3, 200, (1, 40))
    alone = measure_health(model, {"input_ids": tokens[:, :25]})
    padded = measure_health(model, {"input_ids": tokens, "attention_mask": (torch.arange(40) < 25)[None].long()})
    assert list(alone.layers) == model.config.splat_layers
    assert ("splat_share" in alone.summary()) == (kind == "converted")
    assert padded.summary() == pytest.approx(alone.summary(), rel=1e-3)
