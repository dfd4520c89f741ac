"""Our layers against outputs and gradients recorded from the reference code."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from splat_hf.conversion.reference import from_reference
from splat_hf.modeling.native import bidirectional
from splat_hf.ops.deltaformer import deltaformer_attention

FIXTURES = Path(__file__).parent / "fixtures" / "reference.safetensors"
with safe_open(FIXTURES, "pt") as file:
    CASES = json.loads(file.metadata()["cases"])


def group(prefix):
    return {name.removeprefix(prefix): x for name, x in load_file(FIXTURES).items() if name.startswith(prefix)}


def error(got, want):
    return ((got - want).norm() / want.norm()).item()


@pytest.mark.parametrize("group_cells", [1024, 9])
@pytest.mark.parametrize("case", CASES)
def test_output_and_every_gradient_match_the_reference(case, group_cells, monkeypatch):
    monkeypatch.setattr(bidirectional, "GROUP_CELLS", group_cells)
    recorded, weights, gradients = group(f"{case}/"), group(f"{case}/weight/"), group(f"{case}/gradient/")
    layer = from_reference(weights, **CASES[case]).eval()
    x = recorded["x"].requires_grad_()
    output = layer(x)
    output.backward(recorded["output_gradient"])
    assert error(output, recorded["output"]) < 1e-5
    assert error(x.grad, gradients.pop("x")) < 1e-5
    # Importing the recorded gradients as if they were weights puts them under our names.
    expected = from_reference(weights | gradients, **CASES[case]).state_dict()
    for name, parameter in layer.named_parameters():
        assert error(parameter.grad, expected[name]) < 1e-5, name
    assert sum(p.numel() for p in layer.parameters()) == sum(g.numel() for g in gradients.values())


@pytest.mark.parametrize("chunk_size", [4, 64])
def test_deltaformer_matches_the_reference(chunk_size):
    recorded = group("deltaformer/")
    inputs = {name: recorded[name].requires_grad_() for name in ("q", "k", "v", "beta")}
    output = deltaformer_attention(**inputs, chunk_size=chunk_size)
    output.backward(recorded["output_gradient"])
    assert error(output, recorded["output"]) < 1e-5
    for name, x in inputs.items():
        assert error(x.grad, recorded[f"gradient/{name}"]) < 1e-5, name


def test_home_buffers_are_optional_and_ignored():
    weights = {name: x for name, x in group("causal_many/weight/").items() if not name.endswith("home")}
    recorded = group("causal_many/")
    assert error(from_reference(weights, **CASES["causal_many"])(recorded["x"]), recorded["output"]) < 1e-5


def test_window_settings_that_rotary_makes_inert_are_accepted_from_the_reference():
    weights = group("frozen_rotary/weight/") | {"center_off": torch.ones(4), "log_sig": torch.ones(4)}
    layer = from_reference(weights, **CASES["frozen_rotary"], train_centers=True, global_frac=0.5)
    assert error(layer(group("frozen_rotary/")["x"]), group("frozen_rotary/")["output"]) < 1e-5


def test_the_layer_takes_the_weights_dtype_and_dropout():
    weights = {name: x.double() for name, x in group("sharp_rotary/weight/").items()}
    output = from_reference(weights, **CASES["sharp_rotary"])(torch.randn(4, 50, 6, dtype=torch.float64))
    assert output.dtype == torch.float64
    assert 0.4 < (output == 0).double().mean() < 0.6


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("frozen_rotary", {"addr_proj": True}, "missing keys: w_a.weight"),
        ("trained_rotary", {"head_gates": False}, "unexpected keys: head_gate"),
        ("causal_many", {"n_const": 2}, "unexpected keys: consts.2.addr.codebook, consts.2.addr.home"),
        ("causal_one", {"K": 3}, r"addr.codebook is \(4, 3\), not \(3, 3\)"),
        ("causal_one", {"heads": 3}, "no argument heads"),
        ("causal_one", {"d_model": 6}, "Pass d_model"),
    ],
)
def test_a_state_dict_that_does_not_fit_is_named(case, changes, message):
    with pytest.raises(ValueError, match=message):
        from_reference(group(f"{case}/weight/"), **CASES[case] | changes)
