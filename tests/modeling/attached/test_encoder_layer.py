"""What the encoder's layer does beside its formula: short inputs, a position bias, tracing and devices."""

import pytest
import torch
from tiny import tiny_converted, tiny_host, tokens
from torch._subclasses import FakeTensorMode
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from transformers import AutoModel

from splat_hf.configuration.attached import AttachedOptions
from splat_hf.modeling.attached import encoder
from splat_hf.modeling.attached.encoder import EncoderAttachedAttention
from splat_hf.modeling.attached.layer import HostCall
from splat_hf.ops.attend import Softmax
from splat_hf.ops.layout import Layout


class Host(torch.nn.Module):
    """Calls the layer as a host does, with a position bias if `reach` is given."""

    def __init__(self, window=8, reach=None):
        super().__init__()
        torch.manual_seed(0)
        self.layer = EncoderAttachedAttention(2, 2, 4, AttachedOptions(window, min(window, 2), [], 3, calibrated=True))
        self.bias, self.taught = reach and torch.nn.Parameter(torch.randn(2, 2 * reach + 1)), 0

    def forward(self, states, live, has_teacher=True, angles=None):
        def teacher():
            self.taught += 1
            return self.softmax(states, live)

        call = HostCall(Layout(states.shape[3], live), Softmax(0.5), teacher=teacher if has_teacher else None)
        return self.layer(*states.unbind(), call._replace(bias=self.bias, angles=angles))

    def softmax(self, states, live):
        mask = torch.where(live[:, None, None], 0.0, -1e30)
        if self.bias is not None:
            token, reach = torch.arange(live.shape[1]), self.bias.shape[1] // 2
            mask = mask + self.bias[:, (token - token[:, None]).clamp(-reach, reach) + reach]
        return scaled_dot_product_attention(*states, mask)


def inputs(batch, length):
    return torch.randn(3, batch, 2, length, 4), torch.rand(batch, length) < 0.8


@pytest.mark.parametrize("reach", [None, 5])
def test_an_input_that_fits_the_window_takes_the_hosts_attention_with_the_same_output_and_gradients(reach):
    host, (states, live) = Host(40, reach), inputs(3, 40)
    leaves, direction = [states.requires_grad_(), *host.parameters()], torch.randn(3, 2, 40, 4)
    got, want = (host(states, live, has_teacher) for has_teacher in (True, False))
    assert host.taught == 1
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(x, leaves, direction) for x in (got, want)))  # raises on an unused parameter
    host(*inputs(3, 41))
    assert host.taught == 1


@pytest.mark.parametrize("family", ["bert", "modernbert"])
@torch.no_grad()
def test_short_rows_that_are_padded_past_the_window_equal_the_teachers(family):
    ids, live = tokens(2, 50), torch.arange(50) < torch.tensor([[37], [11]])
    models = tiny_converted(family, AutoModel, window=37, softmax_layers=[]), tiny_host(family, AutoModel)
    assert_close(*(model(ids, attention_mask=live)[0][live] for model in models), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_inference_by_groups_of_rows_equals_training_on_the_whole_batch(seed, monkeypatch):
    monkeypatch.setattr(encoder, "GROUP_TOKENS", [1, 150, 2048][seed % 3])
    host = Host([0, 8, 8, 70][seed % 4], [None, 5][seed % 2])
    torch.manual_seed(seed)
    states, live = inputs(5, 75)
    live = (live | (seed > 5)) & (torch.arange(75) < torch.tensor([[75], [40], [0], [0], [1]]) + 75 * (seed > 9))
    angles = torch.randn(2, 5 if seed % 5 else 1, 75, 4).unbind()
    want = host(states, live, angles=angles)
    with torch.no_grad():
        assert_close(host(states, live, angles=angles), want)


@pytest.mark.parametrize(("window", "reach"), [(0, None), (40, 5)])
@torch.no_grad()
def test_one_exported_graph_serves_every_batch_length_and_mask(window, reach):
    host, batch, length = Host(window, reach), Dim("batch"), Dim("length")
    shapes = {1: batch, 3: length}, {0: batch, 1: length}
    graph = torch.export.export(host, inputs(2, 20), dynamic_shapes=shapes).module()
    for size in ((1, 1), (3, 7), (2, 32), (1, 33), (4, 150)):
        arguments = inputs(*size)
        assert_close(graph(*arguments), host(*arguments))


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a build of torch for CUDA")
@pytest.mark.parametrize("reach", [None, 5])
def test_a_long_padded_input_reads_no_value_back_from_a_device(reach):
    with FakeTensorMode(), torch.device("cuda"), torch.no_grad():  # such tensors hold no value to read
        assert Host(8, reach)(*inputs(2, 100)).is_cuda
