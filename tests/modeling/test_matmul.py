"""The matmuls for AMD processors, run on any processor, against `nn.Linear`."""

import pytest
import torch
from tiny import tiny_converted, tokens
from torch import nn
from torch.profiler import profile
from torch.testing import assert_close

from splat_hf.modeling import matmul


@pytest.fixture(autouse=True)
def any_processor(monkeypatch):
    for name, value in {"NARROW": True, "AVX512": torch.backends.mkldnn.is_available(), "LEAST_WEIGHTS": 1}.items():
        monkeypatch.setattr(matmul, name, value)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("size", [6, 7])
@pytest.mark.parametrize("rows", [(), (1, 1), (2, 3), (0, 3), (2, 70)])
def test_every_path_gives_the_linear_map(rows, size, bias):
    torch.manual_seed(0)
    layer, x = nn.Linear(5, size, bias), torch.randn(*rows, 10)[..., ::2]
    layer.device = x.device
    with torch.no_grad(), matmul.wide_matmuls(layer):
        assert type(layer) is not nn.Linear
        found = layer(x)
    assert_close(found, layer(x))


def test_a_model_takes_them_only_without_gradients_and_keeps_its_classes():
    model, results = tiny_converted(), []
    for grad in (True, False):
        with torch.set_grad_enabled(grad), profile() as seen:
            results.append(model(tokens(2, 20)).logits)
        assert any(event.name == "aten::linear" for event in seen.events()) == grad
    assert_close(*results, atol=1e-5, rtol=1e-4)
    with torch.no_grad(), pytest.raises(ValueError):
        model()
    assert {type(module) for module in model.modules() if isinstance(module, nn.Linear)} == {nn.Linear}
