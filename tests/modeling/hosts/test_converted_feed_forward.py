"""A long prompt goes through the host's feed-forward in pieces."""

import copy
import pickle

import pytest
import torch
from accelerate import cpu_offload
from tiny import tiny_converted, tokens

from splat_hf.conversion.attach import DECODERS
from splat_hf.modeling.hosts import feed_forward as host_feed_forward

WITHOUT_A_DENSE_MODULE = ("opt", "mixtral", "qwen3_moe")


@pytest.fixture
def pieces(monkeypatch):
    """Pieces of 16 tokens. Returns a function that gives a model's logits, and the widths of the joined pieces."""
    monkeypatch.setattr(host_feed_forward, "PIECE_TOKENS", 16)
    split, widths = torch.Tensor.tensor_split, []

    def spy(x, *args, **kwargs):
        parts = split(x, *args, **kwargs)
        widths.append([part.shape[1] for part in parts])
        return parts

    def run(model, ids, grad=False):
        widths.clear()
        with torch.set_grad_enabled(grad):
            return model(ids).logits, list(widths)

    monkeypatch.setattr(torch.Tensor, "tensor_split", spy)
    return run


@pytest.mark.parametrize("family", DECODERS)
def test_pieces_give_the_logits_of_one_pass(pieces, family):
    model, ids = tiny_converted(family), tokens(2, 25)
    (got, widths), (want, with_gradients) = pieces(model, ids), pieces(model, ids, grad=True)
    assert widths == ([] if family in WITHOUT_A_DENSE_MODULE else [[9, 8, 8]] * 3) and with_gradients == []
    torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("batch", "length", "count"), [(1, 31, 0), (1, 32, 2), (64, 1, 0), (64, 2, 2), (3, 33, 6)])
def test_no_piece_is_empty_and_short_inputs_stay_whole(pieces, batch, length, count):
    model, ids = tiny_converted(), tokens(batch, length)
    got, widths = pieces(model, ids)
    assert [len(layer) for layer in widths] == [count] * (3 if count else 0)
    torch.testing.assert_close(got, pieces(model, ids, grad=True)[0], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["mlp", "mlp.act_fn", "mlp.down_proj"])
@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_users_hook_sees_the_whole_input_once(pieces, name, register):
    model, seen = tiny_converted(), []
    getattr(model.model.layers[0].get_submodule(name), register)(lambda _, args, *out: seen.append(args[0].shape[1]))
    assert len(pieces(model, tokens(1, 50))[1]) == 2 and seen == [50]


def test_a_global_hook_sees_whole_inputs(pieces):
    model = tiny_converted()
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert pieces(model, tokens(1, 50))[1] == []


def test_copies_keep_their_pieces_and_offloaded_weights_load_once(pieces):
    model, ids = tiny_converted(), tokens(1, 50)
    want, widths = pieces(model, ids)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        got, twin_widths = pieces(twin, ids)
        assert torch.equal(got, want) and twin_widths == widths != []
    got, widths = pieces(cpu_offload(model, torch.device("cpu")), ids)
    assert widths == [] and torch.allclose(got, want, atol=1e-5)
