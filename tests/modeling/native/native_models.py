"""Tiny native models whose weights have all moved off their initial values."""

import torch

from splat_hf import SplatConfig, SplatForCausalLM, SplatForMaskedLM

SIZE = {"vocab_size": 40, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24, "pad_token_id": 0}
SPLAT, SOFTMAX, DELTAFORMER = "linear_attention", "full_attention", "deltaformer_attention"
CAUSAL = {"num_codebooks": 2, "num_anchors": 4, "chunk_size": 4}
ENCODER = {"is_causal": False, "num_codebooks": 4, "num_anchors": 2, "head_gates": True, "address_offset": True}
DECODERS = {
    "splat": CAUSAL | {"layer_types": [SPLAT, SPLAT]},
    "mixed": CAUSAL | {"layer_types": [SPLAT, DELTAFORMER, SOFTMAX], "write_rule": "delta", "feed_forward": "anchored"},
}
KINDS = DECODERS | {
    "encoder": ENCODER | {"layer_types": [SPLAT, SOFTMAX], "learn_rotary": True},
    "windows": ENCODER | {"layer_types": [SPLAT], "rotary": False, "train_windows": True, "train_codebooks": False},
}


def native_config(kind, **changes):
    return SplatConfig(**SIZE | KINDS[kind] | changes)


def native(kind, head=None, seed=0, **changes):
    torch.manual_seed(seed)
    head = head or (SplatForCausalLM if kind in DECODERS else SplatForMaskedLM)
    model = head(native_config(kind, **changes))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.add_((0.1 if "embed" in name else 0.3) * torch.randn_like(parameter))
    return model.eval()


def ids(*shape, seed=0):
    return torch.randint(1, SIZE["vocab_size"], shape, generator=torch.Generator().manual_seed(seed))
