"""`torch.export` with a dynamic batch and length."""

import pytest
import torch
from tiny import PAD, tiny_converted, tiny_host, tokens
from torch.export import Dim

from splat_hf import SplatConfig, SplatModel

pytestmark = pytest.mark.usefixtures("quick_tracing")


def native(**options):
    torch.manual_seed(0)
    sizes = {"vocab_size": PAD, "hidden_size": 16, "num_attention_heads": 2, "initializer_range": 0.3}
    return SplatModel(SplatConfig(**sizes, **options)).eval()


HYBRID = ["linear_attention", "full_attention"]
MODELS = {
    "converted decoder": lambda: tiny_converted(host=tiny_host(num_hidden_layers=1), softmax_layers=[]),
    "native decoder": lambda: native(layer_types=HYBRID, chunk_size=8),
    "native encoder": lambda: native(layer_types=HYBRID, is_causal=False),
}


def export(model):
    inputs = {"input_ids": tokens(3, 11), "attention_mask": torch.ones(3, 11, dtype=torch.long)}
    sizes = dict.fromkeys(inputs, (Dim("batch"), Dim("length")))
    return torch.export.export(model, (), inputs | {"use_cache": False}, dynamic_shapes=sizes | {"use_cache": None})


@pytest.mark.parametrize("kind", MODELS)
def test_one_program_serves_other_batches_lengths_and_masks(kind):
    program = export(model := MODELS[kind]()).module()
    for shape in (1, 2), (4, 5), (2, 64), (2, 203):
        live = tokens(*shape, seed=1) % 4 > 0
        inputs = {"input_ids": tokens(*shape), "attention_mask": live.long(), "use_cache": False}
        torch.testing.assert_close(program(**inputs)[0][live], model(**inputs)[0][live], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options", [{"write_rule": "delta", "num_hidden_layers": 1}, {"layer_types": ["deltaformer_attention"]}]
)
def test_a_block_that_solves_by_chunks_is_refused_by_name(options):
    with pytest.raises(ValueError, match=r"delta.* cannot be exported with a dynamic length"):
        export(native(**options))
