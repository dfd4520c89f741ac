"""What is particular to each splat block."""

import runpy
from pathlib import Path

import pytest
import torch
from torch.nn.functional import normalize, softplus
from torch.testing import assert_close

from splat_hf.modeling.native.bidirectional import SplatAttention
from splat_hf.modeling.native.causal import CausalSplatAttention
from splat_hf.modeling.native.deltaformer import DeltaFormerAttention
from splat_hf.ops.address_oracle import naive_oriented_code
from splat_hf.ops.delta_oracle import naive_delta_scan
from splat_hf.ops.position import rotary_frequencies, rotate
from splat_hf.ops.scan_oracle import naive_causal_scan


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def shaken(layer):
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return layer.double()


@pytest.mark.parametrize("length", [5, 40])
def test_the_bidirectional_block_equals_its_token_by_token_formula(length):
    layer = shaken(SplatAttention(8, num_codebooks=3, num_anchors=4, learn_rotary=True, address_offset=True))
    x = torch.randn(2, length, 8).double()
    frequencies = rotary_frequencies(8, 10000.0, x.device, x.dtype) * layer.log_frequency_scale.exp()
    angles = torch.arange(length)[:, None] * frequencies[:, None] + layer.phase[:, None]
    address = normalize(layer.address_proj(x), dim=-1) + layer.offset / 8**0.5
    oriented = naive_oriented_code(rotate(address[:, None], angles), layer.anchors, 0.1)
    code = (oriented[..., :4] - oriented[..., 4:]).transpose(1, 2).flatten(2)
    weights = (code @ code.mT) / (code.abs() @ code.abs().mT).sum(dim=-1, keepdim=True)
    assert_close(layer(x), layer.o_proj(weights @ (layer.v_proj(x) + layer.value_bias)) + layer.output_bias)


@pytest.mark.parametrize("write_rule", ["add", "delta"])
def test_the_causal_block_equals_its_recurrence(write_rule):
    options = {"num_codebooks": 2, "learned_decay": True, "token_shift": True, "chunk_size": 8}
    layer, x = shaken(CausalSplatAttention(8, write_rule=write_rule, **options)), torch.randn(2, 21, 8).double()
    previous = torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], dim=1)
    for_query, for_key, for_value = (x + share * (previous - x) for share in layer.shift.view(3, 8))

    def code(projected):
        codes = naive_oriented_code(projected.view(2, 21, 2, 8).transpose(1, 2), layer.anchors, 0.1)
        return codes.transpose(1, 2).reshape(2, 1, 21, -1)

    query, key, value = code(layer.q_proj(for_query)), code(layer.k_proj(for_key)), layer.v_proj(for_value)[:, None]
    log_decay = -softplus(x @ layer.decay_weight + layer.decay_bias)[:, None]
    if write_rule == "add":
        numerator, mass, _ = naive_causal_scan(query, key, value, log_decay=log_decay)
        read = numerator / mass[..., None]
    else:
        beta = (x @ layer.beta_weight + layer.beta_bias).sigmoid()[:, None]
        query, key = normalize(query, dim=-1), normalize(key, dim=-1)
        read, _ = naive_delta_scan(query, key, value, beta, log_decay=log_decay)
    assert_close(layer(x), layer.o_proj(read[:, 0]))


@pytest.mark.parametrize("kind", [SplatAttention, CausalSplatAttention])
def test_an_adapter_with_a_bias_gives_the_same_result_on_long_inputs_as_on_short(kind):
    layer, x = kind(8, num_codebooks=2, num_anchors=4).double(), torch.randn(1, 40, 8).double()
    layer.o_proj = torch.nn.Sequential(layer.o_proj, torch.nn.Linear(8, 8).double())
    assert_close(layer(x, torch.arange(40)[None] < 5)[:, :5], layer(x[:, :5]))


def test_only_the_delta_write_recalls_rewritten_pairs():
    recall = runpy.run_path(Path(__file__).parents[3] / "benchmarks" / "native_recall.py")["recall"]
    assert min(recall(beta=0.5, seed=0)) >= 0.9
    assert recall(beta=None, seed=0)[0] < 0.6


def test_the_decay_starts_at_its_half_life():
    layer = CausalSplatAttention(8, learned_decay=True, half_life=10)
    assert_close(torch.exp(-10 * softplus(layer.decay_bias)), torch.tensor([0.5]))


def test_a_learned_rotation_starts_equal_to_the_fixed_one():
    fixed, learned = SplatAttention(8, num_codebooks=10), SplatAttention(8, num_codebooks=10, learn_rotary=True)
    assert set(learned.load_state_dict(fixed.state_dict(), strict=False).missing_keys) == {
        "log_frequency_scale",
        "phase",
    }
    x = torch.randn(2, 30, 8)
    assert_close(learned(x), fixed(x))


@torch.no_grad()
def test_the_default_output_does_not_grow_with_length_but_the_readers_does():
    x = torch.randn(1, 16, 32) + 1

    def growth(layer):
        short, long = (layer(x.repeat(1, count // 16, 1)).square().mean().sqrt() for count in (128, 8192))
        return long / short

    assert growth(SplatAttention(32)) < 1.05
    assert growth(SplatAttention(32, normalization="reader")) > 5


def test_2048_codebooks_keep_no_code_for_backward():
    layer, x, storages = SplatAttention(8, num_codebooks=2048), torch.randn(1, 128, 8), {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = layer(x)
    assert sum(storages.values()) < 128 * 2048 * 8 * 4 / 50
    output.sum().backward()
    assert layer.anchors.grad.abs().amax(dim=(1, 2)).min() > 0


@pytest.mark.parametrize("kind", [SplatAttention, CausalSplatAttention])
def test_frozen_codebooks_are_saved_but_not_trained(kind):
    layer = kind(8, train_codebooks=False)
    assert "anchors" in layer.state_dict()
    assert "anchors" not in dict(layer.named_parameters())


@pytest.mark.filterwarnings("error")
def test_default_anchors_are_never_crowded_and_more_warn():
    for width in (2, 24, 512):
        options = CausalSplatAttention(width).options
        assert options.num_anchors <= 2 * options.address_dim
    with pytest.warns(UserWarning, match="num_anchors=17 exceeds 2 × address_dim=8"):
        CausalSplatAttention(8, num_anchors=17, address_dim=8)


@pytest.mark.parametrize(
    ("kind", "width", "options", "message"),
    [
        (SplatAttention, 7, {}, "hidden_size=7 is odd.*rotary=False"),
        (SplatAttention, 8, {"temperature": 0}, "temperature=0.*above 0"),
        (SplatAttention, 8, {"M": 4}, "Unknown option 'M'.*num_codebooks"),
        (SplatAttention, 8, {"train_windows": True}, "train_windows=True has no effect without rotary=False"),
        (SplatAttention, 8, {"rotary": False, "learn_rotary": True}, "learn_rotary=True has no effect"),
        (SplatAttention, 8, {"rotary": False, "global_fraction": 1, "train_windows": True}, "Lower global_fraction"),
        (SplatAttention, 8, {"rotary": "false"}, "rotary='false'.*True or False"),
        (CausalSplatAttention, 8, {"write_rule": "erase"}, "write_rule='erase'.*add, delta"),
        (CausalSplatAttention, 8, {"half_life": 5}, "half_life=5 has no effect without learned_decay=True"),
        (CausalSplatAttention, 8, {"num_anchors": 0}, "num_anchors=0.*from 1 to"),
        (CausalSplatAttention, 8, {"rotary": True}, "Unknown option 'rotary'. Use one of"),
        (DeltaFormerAttention, 6, {"num_attention_heads": 2}, "multiple of twice num_attention_heads"),
    ],
)
def test_bad_options_name_the_field_and_the_cure(kind, width, options, message):
    with pytest.raises(ValueError, match=message):
        kind(width, **options)
