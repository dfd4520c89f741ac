"""What every layer must do, for every layer type, write rule and position scheme."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache

from splat_hf.modeling.native import bidirectional, causal, softmax
from splat_hf.modeling.native.bidirectional import SplatAttention
from splat_hf.modeling.native.causal import CausalSplatAttention
from splat_hf.modeling.native.deltaformer import DeltaFormerAttention
from splat_hf.modeling.native.softmax import SoftmaxAttention

WIDTH = 8
SMALL = {"num_codebooks": 2, "num_anchors": 4, "chunk_size": 4}
ORDERED = SMALL | {"learned_decay": True, "half_life": 200, "token_shift": True}
WINDOWS = {"rotary": False, "train_windows": True, "global_fraction": 0.25, "head_gates": True, "address_offset": True}
CAUSAL = {
    "causal": (CausalSplatAttention, SMALL),
    "causal_decay": (CausalSplatAttention, ORDERED),
    "delta": (CausalSplatAttention, SMALL | {"write_rule": "delta"}),
    "delta_decay": (CausalSplatAttention, ORDERED | {"write_rule": "delta"}),
    "deltaformer": (DeltaFormerAttention, {"num_attention_heads": 2}),
    "softmax": (SoftmaxAttention, {"num_attention_heads": 2}),
}
LAYERS = CAUSAL | {
    "rotary": (SplatAttention, {"num_codebooks": 3, "num_anchors": 3}),
    "learned_rotary": (SplatAttention, {"num_codebooks": 10, "num_anchors": 2, "learn_rotary": True}),
    "windows": (SplatAttention, {"num_codebooks": 4, "num_anchors": 2, **WINDOWS}),
    "reader": (SplatAttention, {"num_codebooks": 3, "num_anchors": 3, "normalization": "reader"}),
    "softmax_encoder": (SoftmaxAttention, {"num_attention_heads": 2, "is_causal": False}),
}
SPLAT = [name for name, (kind, _) in LAYERS.items() if kind in (SplatAttention, CausalSplatAttention)]
every_layer = pytest.mark.parametrize("name", LAYERS)
every_causal_layer = pytest.mark.parametrize("name", CAUSAL)


def build(name, dtype=torch.float64, **changes):
    """A layer whose parameters have all moved off their initial values."""
    torch.manual_seed(0)
    kind, options = LAYERS[name]
    layer = kind(WIDTH, **options | changes)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return layer.to(dtype)


def tokens(batch, length, dtype=torch.float64):
    return torch.randn(batch, length, WIDTH).to(dtype)


def assert_finite_with_gradients(layer, x, *args):
    output = layer(x.requires_grad_(), *args)
    assert output.dtype == x.dtype
    assert output.isfinite().all()
    for gradient in torch.autograd.grad(output.float().mean(), [x, *layer.parameters()]):
        assert gradient.isfinite().all()


@every_layer
@pytest.mark.parametrize("live", [[0, 1, 2], [8, 9, 10], [1, 5, 6]], ids=["right", "left", "between"])
def test_a_padded_row_equals_its_run_alone_whatever_the_padding_holds(name, live):
    layer, x = build(name), tokens(2, 11)
    mask = torch.ones(2, 11)
    mask[0] = torch.isin(torch.arange(11), torch.tensor(live))
    x[mask == 0] = torch.nan
    for dtype in (torch.bool, torch.long, torch.float32):
        output = layer(x, mask.to(dtype))
        assert_close(output[:1, live], layer(x[:1, live]))
        assert_close(output[1:], layer(x[1:]))
    assert_finite_with_gradients(layer, x, mask)


@every_layer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_empty_rows_zero_vectors_and_single_tokens_stay_finite(name, dtype):
    layer, x = build(name, dtype), tokens(3, 9, dtype)
    x[1, 0] = x[1, 4] = x[2] = 0
    assert_finite_with_gradients(layer, x, torch.tensor([[0], [1], [1]]).expand(3, 9))
    assert_finite_with_gradients(layer, tokens(1, 1, dtype))


@pytest.mark.parametrize("name", SPLAT)
@pytest.mark.parametrize("length", [1, 5])
def test_a_batch_of_no_rows_gives_no_rows(name, length):
    assert build(name)(tokens(0, length)).shape == (0, length, WIDTH)


@every_layer
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("firsts", [(0, 0, 0), (2, 2, 2), (0, 9, 11)])
def test_packed_documents_equal_their_runs_alone(name, masked, firsts):
    layer, x = build(name), tokens(2, 17)
    positions = [first + torch.arange(size)[None] for first, size in zip(firsts, (6, 1, 10), strict=True)]
    output = layer(x, torch.ones(2, 17) if masked else None, torch.cat(positions, dim=1))
    documents = zip(x.split([6, 1, 10], dim=1), positions, strict=True)
    assert_close(output, torch.cat([layer(x, None, own if own[0, 0] else None) for x, own in documents], dim=1))


@every_layer
@pytest.mark.parametrize("positions", [[0, 1, 0, 0, 2, 3], [0, 1, 2, 3, 4, 5]], ids=["skipped", "counted"])
def test_positions_follow_on_across_padding_whether_or_not_they_count_it(name, positions):
    layer, x = build(name), tokens(1, 6)
    mask, positions = torch.tensor([[1, 1, 0, 0, 1, 1]]), torch.tensor([positions])
    change = layer(x, mask, positions) - layer(x.index_fill(1, torch.tensor([1]), 1.0), mask, positions)
    assert change[0, 4].abs().max() > 1e-9


@every_causal_layer
def test_editing_a_token_changes_nothing_before_it_and_something_after(name):
    layer, x = build(name), tokens(1, 70)
    edited = x.clone()
    edited[:, 50] += 1
    change = (layer(x) - layer(edited)).abs().amax(dim=-1)[0]
    assert change[:50].max() < 1e-12
    assert change[51:].min() > 1e-12


@every_causal_layer
@pytest.mark.parametrize("sizes", [[7, 5, 1], [1] * 13, [2, 11]], ids=["turns", "steps", "short_prompt"])
@pytest.mark.parametrize("layout", ["plain", "padded", "packed", "both"])
def test_pieces_through_a_cache_equal_one_pass(name, sizes, layout):
    layer, x = build(name), tokens(2, 13)
    mask = torch.tensor([[1] * 13, [0, 0, 1, 1, 1, 1, 1, 0, 0, 1, 1, 0, 1]]) if layout in ("padded", "both") else None
    positions = None
    if layout in ("packed", "both"):
        positions = ((torch.ones(2, 13) if mask is None else mask).long().cumsum(dim=1) - 1).clamp_min(0) % 5 + 2
    cache, outputs, start = DynamicCache(), [], 0
    with torch.no_grad():
        for size in sizes:
            new = slice(start, start := start + size)
            seen = None if mask is None else mask[:, :start]
            outputs.append(layer(x[:, new], seen, None if positions is None else positions[:, new], cache))
    live = torch.ones(2, 13, dtype=torch.bool) if mask is None else mask.bool()
    assert_close(torch.cat(outputs, dim=1)[live], layer(x, mask, positions)[live])
    assert cache.get_seq_length() == 13


@every_causal_layer
def test_gradients_flow_through_a_cache(name):
    layer, x, cache = build(name), tokens(1, 9).requires_grad_(), DynamicCache()
    pieces = torch.cat([layer(piece, cache=cache) for piece in x.split([5, 1, 3], dim=1)], dim=1)
    leaves = [x, *layer.parameters()]
    assert_close(*(torch.autograd.grad(output.square().sum(), leaves) for output in (pieces, layer(x))))


@every_layer
def test_gradcheck(name):
    layer, x = build(name), tokens(2, 10).requires_grad_()
    names, parameters = zip(*layer.named_parameters(), strict=True)
    mask = torch.arange(10) >= torch.tensor([[0], [3]])

    def run(x, *values):
        return torch.func.functional_call(layer, dict(zip(names, values, strict=True)), (x, mask))

    assert torch.autograd.gradcheck(run, (x, *parameters), fast_mode=True)


@every_layer
@pytest.mark.parametrize("packed", [False, True])
def test_spans_and_codebook_groups_change_nothing(name, packed, monkeypatch):
    layer, x = build(name), tokens(2, 29).requires_grad_()
    mask, leaves = torch.rand(2, 29) > 0.2, [x, *layer.parameters()]
    positions = torch.stack([torch.arange(29) % 17, torch.arange(29) % 7]) if packed else None
    whole = layer(x, mask, positions)
    for module in (bidirectional, causal, softmax):
        monkeypatch.setattr(module, "span_length", lambda *_: 7)
    monkeypatch.setattr(bidirectional, "GROUP_CELLS", 4)
    monkeypatch.setattr(bidirectional, "MOST_KEPT", 0)
    pieces = layer(x, mask, positions)
    assert_close(pieces, whole)
    assert_close(*(torch.autograd.grad(output.square().sum(), leaves) for output in (pieces, whole)))
    with torch.no_grad():
        assert_close(layer(x, mask, positions), whole)


@every_causal_layer
@torch.no_grad()
def test_steps_after_the_weights_change_equal_the_same_tokens_fed_at_once(name):
    layer, x, cache = build(name), tokens(2, 9), DynamicCache()
    for piece in x[:, :6].split([4, 1, 1], dim=1):
        layer(piece, cache=cache)
    for parameter in layer.parameters():
        parameter.add_(0.3 * torch.randn_like(parameter))
    at_once = layer(x[:, 6:], cache=copy.deepcopy(cache))
    assert_close(torch.cat([layer(token, cache=cache) for token in x[:, 6:].split(1, dim=1)], dim=1), at_once)


@pytest.mark.parametrize("name", ["deltaformer", "softmax"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_scores_beyond_the_range_of_fp16_give_the_result_of_fp64(name, masked, autocast):
    layer, x = build(name, torch.float16), tokens(2, 12, torch.float16)
    with torch.no_grad():
        for projection in (layer.q_proj, layer.k_proj):
            projection.weight.mul_(1024)
    query, key, _ = layer.split_heads(x, torch.arange(12)[None])
    assert (query.float() @ key.float().mT).max() > 10**6
    mask, cache = torch.ones(2, 12) if masked else None, DynamicCache()
    expected = copy.deepcopy(layer).double()(x.double())
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        prompt = layer(x[:, :11], None if mask is None else mask[:, :11], cache=cache)
        output = torch.cat([prompt, layer(x[:, 11:], mask, cache=cache)], dim=1)
    assert (output - expected).norm() < 0.01 * expected.norm()
    assert torch.autograd.grad(output.float().mean(), layer.v_proj.weight)[0].isfinite().all()


@every_layer
def test_training_works_after_inference_mode_and_reaches_every_parameter(name):
    layer, x = build(name), tokens(2, 20)
    with torch.inference_mode():
        layer(x)
    layer(x).square().sum().backward()
    assert all(parameter.grad.abs().max() > 0 for parameter in layer.parameters())


class RecordOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function.overloadpacket.__name__, args))
        return function(*args, **kwargs or {})


@every_layer
def test_autocast_keeps_matmuls_in_half_precision_and_states_in_fp32(name):
    layer, x = build(name, torch.float32), tokens(2, 20, torch.float32)
    cache = {"cache": DynamicCache()} if name in CAUSAL else {}
    with torch.autocast("cpu", torch.bfloat16), RecordOps() as recorder:
        output = layer(x, **cache)
    dtypes = [args[-1].dtype for op, args in recorder.calls if op in ("mm", "bmm", "addmm", "baddbmm_")]
    assert dtypes.count(torch.float32) == (name == "deltaformer")  # one product inside its triangular solve
    assert output.dtype == torch.bfloat16
    assert (output - layer(x)).norm() < 0.05 * layer(x).norm()
    if isinstance(layer, CausalSplatAttention):
        assert cache["cache"].layers[0].state["memory"].dtype == torch.float32
    output.float().square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


@every_layer
def test_nothing_waits_for_the_device(name):
    """Meta tensors hold no values, so reading one, or a shape that depends on one, raises."""
    layer, x = build(name, torch.float32).to("meta"), torch.empty(2, 21, WIDTH, device="meta")
    mask, positions = torch.ones(2, 21, device="meta"), torch.arange(21, device="meta")[None]
    layer(x, mask, positions).sum().backward()
    assert layer(x, mask).shape == x.shape
    if name in CAUSAL:
        cache = DynamicCache()
        with torch.no_grad():
            layer(x[:, :20], mask[:, :20], positions[:, :20], cache)
            assert layer(x[:, 20:], mask, positions[:, 20:], cache).shape == (2, 1, WIDTH)


@pytest.mark.parametrize("name", ["causal_decay", "delta_decay", "deltaformer", "softmax", "windows", "learned_rotary"])
def test_compiles_as_one_graph_forward_and_backward(name):
    torch.compiler.reset()
    layer, x = build(name, torch.float32), tokens(2, 8, torch.float32).requires_grad_()
    mask = torch.arange(8) >= torch.tensor([[0], [3]])
    positions = None if name == "learned_rotary" else torch.arange(8)[None] % 5
    outputs = [run(x, mask, positions) for run in (torch.compile(layer, fullgraph=True, backend="aot_eager"), layer)]
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(output.sum(), [x, *layer.parameters()]) for output in outputs))


@pytest.mark.parametrize("name", ["causal", "delta", "rotary"])
def test_fp16_survives_a_large_token_repeated_8192_times_at_a_low_temperature(name):
    changes = {"chunk_size": 128} if name in CAUSAL else {}
    layer = build(name, torch.float16, temperature=0.02, **changes)
    assert_finite_with_gradients(layer, (1000 * tokens(1, 1, torch.float16)).repeat(1, 8192, 1))


@pytest.mark.parametrize("name", ["causal_decay", "delta_decay"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_log_decay_of_minus_100_stays_finite(name, dtype):
    layer = build(name, dtype, temperature=0.02)
    torch.nn.init.constant_(layer.decay_bias, 100.0)
    assert_finite_with_gradients(layer, tokens(2, 30, dtype))


@pytest.mark.parametrize("name", ["causal", "delta"])
@torch.inference_mode()
def test_8192_bf16_decode_steps_stay_within_2_percent_of_fp64(name):
    layer, cache = build(name, torch.bfloat16, chunk_size=128), DynamicCache()
    x = tokens(1, 8192, torch.bfloat16) + 1
    steps = torch.cat([layer(token, cache=cache) for token in x.split(1, dim=1)], dim=1)[:, -512:]
    exact = copy.deepcopy(layer).double()(x.double())[:, -512:]
    assert (steps - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("name", SPLAT)
def test_diagnose_describes_the_live_tokens(name):
    layer, x = build(name), tokens(1, 12)
    report, alone = layer.diagnose(x, torch.arange(12)[None] >= 4), layer.diagnose(x[:, 4:])
    assert_close(report, alone)
    codebooks, anchors, _ = report["anchors"].shape
    assert report["codes"].shape == (8, codebooks, 2 * anchors)
    assert_close(report["codes"].sum(dim=-1), torch.ones(8, codebooks, dtype=torch.float64))
    assert report["mass"].shape == (8,)
    assert report["mass"].min() > 0
    address = set(layer.address_parameters())
    assert layer.anchors in address
    assert not address & {layer.v_proj.weight, layer.o_proj.weight}


@every_layer
def test_inputs_of_the_wrong_shape_are_named(name):
    layer, x = build(name), tokens(2, 5)
    for message, args in [
        ("hidden_size=8", (x[0],)),
        ("attention_mask has", (x, torch.ones(2, 1, 5, 5))),
        ("attention_mask has", (x, torch.ones(2, 4))),
        ("position_ids has", (x, None, torch.arange(5))),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(*args)
