"""Memory stays linear in the length, and sizes beyond their limits are refused before anything is allocated."""

import json
import re
import resource
import sys
from pathlib import Path

import pytest
import torch
from native_models import DELTAFORMER, SOFTMAX, SPLAT, ids, native, native_config
from transformers import AutoModel

from splat_hf import CausalSplatAttention, DeltaFormerAttention, SplatAttention, SplatConfig, deltaformer_attention
from splat_hf.configuration.blocks import LIMITS
from splat_hf.lab.bench.measure import Meter
from splat_hf.modeling.native import bidirectional, causal, trunk
from splat_hf.ops.precision import span_length


def layout(name, length):
    columns = torch.arange(length)[None]
    padded, packed = {"attention_mask": (columns >= 5).long()}, {"position_ids": columns % (length // 3) + 2}
    return {"plain": {}, "padded": padded, "packed": packed, "both": padded | packed}[name]


@pytest.mark.parametrize("name", ["plain", "both"])
def test_a_hybrid_generates_from_a_16k_prompt_without_a_square_mask(name):
    model = native("splat", layer_types=[SPLAT, SOFTMAX], num_attention_heads=1, chunk_size=128)
    with Meter() as meter:
        model.generate(ids(1, 2**14), **layout(name, 2**14), max_new_tokens=2)
    assert meter.peak_bytes < 2**28 / 4  # a quarter of one boolean mask


@pytest.mark.parametrize(("kind", "layer"), [("splat", SOFTMAX), ("splat", DELTAFORMER), ("encoder", SOFTMAX)])
def test_training_on_padded_packed_rows_keeps_nothing_square(kind, layer):
    model, peaks = native(kind, layer_types=[SPLAT, layer], num_attention_heads=1).train(), []
    for length in (2048, 4096):
        with Meter() as meter:
            model(ids(1, length), **layout("both", length))
        peaks.append(meter.peak_bytes)
    assert peaks[1] < 2.1 * peaks[0]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({}, "plain"),
        ({"write_rule": "delta", "feed_forward": "anchored"}, "both"),
        ({"is_causal": False}, "both"),
        ({"is_causal": False, "rotary": False}, "padded"),
    ],
    ids=["add", "delta", "rotary", "windows"],
)
@torch.no_grad()
def test_100k_tokens_take_under_1_gb_for_each_512_of_width(fields, name, monkeypatch):
    """Hidden states, codes and budgets are all an eighth of their default size."""
    for module in (bidirectional, causal, trunk):
        monkeypatch.setattr(module, "span_length", lambda x, size, multiple: span_length(x, 8 * size, multiple))
    monkeypatch.setattr(bidirectional, "MOST_KEPT", bidirectional.MOST_KEPT // 8)
    sizes = {
        "vocab_size": 40,
        "hidden_size": 64,
        "num_hidden_layers": 1,
        "num_codebooks": 8 if "is_causal" in fields else 2,
    }
    model, inputs = AutoModel.from_config(SplatConfig(**sizes, **fields)).eval(), layout(name, 100_000)
    with Meter() as meter:
        output = model(ids(1, 100_000), **inputs).last_hidden_state
    assert output.nbytes < meter.peak_bytes < 10**9 / 8


@pytest.fixture
def memory_cap():
    """256 MiB more address space than the process has now."""
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    before = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**28, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize("field", LIMITS)
def test_a_size_beyond_its_limit_is_refused_in_a_config_and_in_its_file(field, tmp_path, memory_cap):
    message = re.escape(f"{field}=1000000000 is not allowed. Use a whole number from 1 to {LIMITS[field]:,}")
    with pytest.raises(ValueError, match=message):
        SplatConfig(**{field: 10**9})
    (tmp_path / "config.json").write_text(json.dumps(native_config("mixed").to_dict() | {field: 10**9}))
    with pytest.raises(ValueError, match=message):
        AutoModel.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "build",
    [
        lambda: SplatAttention(10**6),
        lambda: SplatAttention(512, num_anchors=10**7),
        lambda: SplatAttention(512, num_codebooks=10**4, num_anchors=10**4),
        lambda: CausalSplatAttention(512, num_codebooks=10**4, num_anchors=128),
        lambda: CausalSplatAttention(512, address_dim=10**7),
        lambda: CausalSplatAttention(8, chunk_size=10**9),
        lambda: CausalSplatAttention(8, layer_index=10**9),
        lambda: DeltaFormerAttention(10**6, 2),
        lambda: deltaformer_attention(*torch.ones(3, 1, 10**5, 1, 2), chunk_size=10**5),
        lambda: SplatConfig(layer_types=[SPLAT] * 2000),
    ],
)
def test_a_block_beyond_a_limit_is_refused(build, memory_cap):
    with pytest.raises(ValueError, match=r"is not allowed. Use .*\d,\d\d\d"):
        build()
