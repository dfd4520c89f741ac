"""The matmuls for AMD processors, run on any processor, against `nn.Linear`."""

import copy

import pytest
import torch
from tiny import tiny_converted, tokens
from torch import nn
from torch.profiler import profile
from torch.testing import assert_close
from transformers import AutoModel

from splat_hf.modeling import matmul
from splat_hf.ops import precision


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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("rows", [1, 40])
def test_half_precision_is_rounded_once_and_widened_only_for_many_rows(rows, bias, dtype, monkeypatch):
    monkeypatch.setattr(precision, "EMULATED", torch.bfloat16)
    torch.manual_seed(0)
    layer, x = nn.Linear(50, 6, bias, dtype=dtype), torch.randn(rows, 50, dtype=dtype)
    layer.device = x.device
    with torch.no_grad(), matmul.wide_matmuls(layer), profile(record_shapes=True) as seen:
        found = layer(x)
    assert [e.input_dtypes[0] == "float" for e in seen.events() if e.name == "aten::linear"] == [rows > 1]
    assert_close(found, layer.double()(x.double()).to(dtype))


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_bf16_model_is_as_near_its_fp32_self_where_bf16_is_emulated(family, monkeypatch):
    model, ids, errors = tiny_converted(family, AutoModel).bfloat16(), tokens(2, 40), []
    want = copy.deepcopy(model).float()(ids)[0]
    for emulated in (None, torch.bfloat16):
        monkeypatch.setattr(precision, "EMULATED", emulated)
        with torch.no_grad():
            found = model(ids)[0]
        assert found.dtype == torch.bfloat16
        errors.append((found - want).abs().median())
    assert errors[1] < 1.2 * errors[0] < 0.05
