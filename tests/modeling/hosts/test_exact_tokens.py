"""Within its exact tokens an encoder is its teacher, row by row, and beyond them it is a splat model."""

import copy
import functools

import pytest
import torch
from tiny import PAD, tiny_converted, tiny_host, tokens
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModel, AutoModelForCTC, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

from splat_hf import convert
from splat_hf.modeling.attached import encoder

close = functools.partial(assert_close, atol=1e-4, rtol=1e-4)
EXACT = 20


def pair(family, **options):
    """The encoders of a conversion with no softmax layer, and of its teacher."""
    auto = AutoModelForSeq2SeqLM if family == "t5" else AutoModel
    models = tiny_converted(family, auto, softmax_layers=[], exact_tokens=EXACT, **options), tiny_host(family, auto)
    return [model.get_encoder() if family == "t5" else model for model in models]


def padded(*counts):
    live = torch.arange(max(counts)) < torch.tensor(counts).unsqueeze(1)
    return tokens(*live.shape).where(live, PAD), live


@torch.no_grad()
def test_a_default_reranker_gives_its_teachers_scores_for_pairs_of_65_to_512_tokens():
    host, (ids, live) = tiny_host("bert", AutoModelForSequenceClassification, num_labels=1), padded(65, 200, 512, 513)
    inputs = {"input_ids": ids, "attention_mask": live, "token_type_ids": (torch.arange(513) > 9).long().expand(4, -1)}
    got, want = (model(**inputs).logits for model in (convert(host), host))
    close(got[:3], want[:3])
    assert (got[3] - want[3]).abs() > 1e-2


@pytest.mark.parametrize(
    ("family", "options", "exact_tokens"),
    [
        ("bert", {}, 512),
        ("bert", {"window": 16}, 128),
        ("bert", {"exact_tokens": 0}, 0),
        ("bert", {"window": 0}, None),
        ("t5", {}, 1024),
        ("vit", {}, None),
    ],
)
def test_by_default_an_encoder_of_text_is_exact_for_eight_windows(family, options, exact_tokens):
    assert convert(tiny_host(family, AutoModel), **options).config.exact_tokens == exact_tokens


@pytest.mark.parametrize("route", ["training", "one group", "a group a row"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", ["bert", "modernbert", "t5"])
def test_each_row_of_a_batch_is_exact_or_not_by_its_own_length(family, side, route, monkeypatch):
    monkeypatch.setattr(encoder, "GROUP_TOKENS", 1 if route == "a group a row" else 2048)
    (model, teacher), (ids, live) = pair(family), padded(9, EXACT, EXACT + 1, 45, 0)
    ids, live = (x.flip(1) if side == "left" else x for x in (ids, live))
    positions = {} if family == "t5" else {"position_ids": (live.cumsum(dim=1) - 1).clamp_min(0)}
    with torch.set_grad_enabled(route == "training"):
        states = model(ids, attention_mask=live, **positions)[0]
    assert states.isfinite().all()
    for row in range(4):
        alone, taught = (each(ids[row, live[row]][None])[0][0] for each in (model, teacher))
        close(states[row, live[row]], alone)
        assert torch.allclose(alone, taught, atol=1e-4) == (row < 2)


def test_a_short_row_beside_a_long_one_has_its_teachers_gradients():
    models, (ids, live) = pair("bert"), padded(EXACT, 45)
    for model in models:
        model(ids, attention_mask=live)[0][0, :EXACT, 0].sum().backward()
    close(*(model.get_input_embeddings().weight.grad for model in models))


@pytest.mark.usefixtures("quick_tracing")
@torch.no_grad()
def test_one_exported_graph_is_exact_for_the_same_rows():
    host = tiny_host("bert", AutoModel, num_hidden_layers=1)
    model = tiny_converted(host=host, softmax_layers=[], exact_tokens=EXACT)
    sizes = {0: Dim("batch"), 1: Dim("length", max=1024)}
    graph = torch.export.export(model, padded(30, 7, 3), dynamic_shapes=(sizes, sizes)).module()
    for counts in ((1,), (EXACT, 6), (EXACT, EXACT + 1, 70)):
        close(graph(*padded(*counts))[0], model(*padded(*counts))[0])
    close(graph(*padded(EXACT, 6))[0], host(*padded(EXACT, 6))[0])


class LargestTensor(TorchDispatchMode):
    numbers = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.numbers = max(self.numbers, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_a_long_row_beside_a_short_one_makes_no_tensor_of_length_by_length():
    model, (ids, live) = pair("t5")[0], padded(EXACT, 2000)
    with LargestTensor() as largest:
        model(ids, attention_mask=live)
    assert 0 < largest.numbers < 2000**2 / 2


@pytest.mark.parametrize("window", [100, 60])
@pytest.mark.parametrize("training", [False, True])
def test_a_padded_clip_is_decoded_as_its_teacher_decodes_it_padding_included(window, training):
    """The clips have 99, 49 and 19 frames. So with the smaller window, the first goes through the splat memory."""
    host = tiny_host("wav2vec2", AutoModelForCTC)
    model = tiny_converted(host=copy.deepcopy(host), window=window)
    live = torch.arange(4040) < torch.tensor([[4040], [2040], [840]])
    with torch.set_grad_enabled(training):
        audio = torch.randn(live.shape) * live
        got, want = (each(audio, attention_mask=live.long()).logits for each in (model, host))
    close(got[1:], want[1:])
    assert torch.allclose(got[0], want[0], atol=1e-4) == (window == 100)


@torch.no_grad()
def test_the_padding_of_a_clip_that_outgrows_the_window_attends_to_all_of_the_clip():
    host = tiny_host("wav2vec2", AutoModelForCTC, num_hidden_layers=1)
    model, live = tiny_converted(host=host, softmax_layers=[]), torch.arange(4040) < torch.tensor([[4040], [2040]])
    audio = torch.randn(live.shape) * live
    close(*(each(audio, attention_mask=live.long()).logits[1, 50:] for each in (model, host)))
