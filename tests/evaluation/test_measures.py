import math
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tiny import tiny_converted, tiny_host, tiny_tokenizer

from splat_hf import SplatConfig, SplatForCausalLM, SplatModel
from splat_hf.evaluation import perplexity as perplexity_module
from splat_hf.evaluation.health import anchor_usage, effective_rank, measure_health, merged_anchors
from splat_hf.evaluation.metrics import task_metrics
from splat_hf.evaluation.recall import passkey_recall

SIZE = {"vocab_size": 259, "hidden_size": 32, "num_hidden_layers": 2}
DECODERS = {
    "softmax": lambda: tiny_host("gpt2"),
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
    model.register_forward_hook(lambda module, args, output: widths.append(output.logits.shape[1]))
    assert perplexity_module.perplexity(model, windows) == pytest.approx(expected, rel=1e-5)
    assert max(widths) == 7
    assert model.training


def test_recall_finds_only_the_keys_within_a_readers_reach():
    tokenizer = tiny_tokenizer()

    class ReadsTheLastHalf(torch.nn.Module):
        device = "cpu"

        def generate(self, prompt, **kwargs):
            assert prompt.shape == (1, 400)
            answer = "".join(re.findall(r"\d{5}", tokenizer.decode(prompt[0, 200:]))) or "unknown"
            return torch.cat([prompt, torch.tensor([tokenizer(answer).input_ids])], 1)

    filler = tokenizer("some words ").input_ids
    assert passkey_recall(ReadsTheLastHalf(), tokenizer, filler, 400, [0, 0.3, 0.7, 1]) == [False, False, True, True]
    with pytest.raises(ValueError, match="needs at least"):
        passkey_recall(SimpleNamespace(), tokenizer, filler, 20, [0.5])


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
