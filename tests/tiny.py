"""Tiny random models and a tokenizer, for tests that need no network."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from splat_hf import convert
from splat_hf.configuration.stacks import stacks_of
from splat_hf.conversion.survey import survey
from splat_hf.modeling.hosts.families import FAMILIES as TESTED

DECODERS, ENCODERS = ([name for name, row in TESTED.items() if row.kind == kind] for kind in ("decoder", "encoder"))
VOCAB, PAD, EOS, MASK = 259, 256, 257, 258
_WIDTH = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 48}
_TOKENS = {"vocab_size": VOCAB, "pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": EOS}
_TEXT = _WIDTH | _TOKENS | {"max_position_embeddings": 1024, "initializer_range": 0.15}
_GROUPED = _TEXT | {"num_key_value_heads": 2}
_GEMMA = _GROUPED | {"head_dim": 8, "sliding_window": 6, "query_pre_attn_scalar": 5}
_MIXED = ["full_attention", "sliding_attention", "full_attention"]
_YARN = {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4, "original_max_position_embeddings": 512}
FAMILIES = {
    "llama": _GROUPED,
    "qwen2": _GROUPED | {"rope_parameters": _YARN},
    "qwen3": _GROUPED | {"head_dim": 16},
    "mistral": _GROUPED,
    "gpt2": _TEXT | {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": _TEXT,
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "layer_types": _MIXED},
    "gemma3_text": _GEMMA | {"layer_types": _MIXED},
    "phi3": _GROUPED | {"partial_rotary_factor": 0.5},
    "opt": _TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.15},
    "olmo2": _GROUPED,
    "mixtral": _GROUPED | {"num_local_experts": 3},
    "qwen3_moe": _GROUPED | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "bert": _TEXT,
    "roberta": _TEXT,
    "xlm-roberta": _TEXT,
    "distilbert": _TEXT | {"hidden_dim": 48},
    "modernbert": _TEXT | {"local_attention": 8, "layer_types": _MIXED, "cls_token_id": EOS, "sep_token_id": EOS},
    "vit": _WIDTH | {"image_size": 24, "patch_size": 4, "initializer_range": 0.15},
}
IMAGE = PAD - 1  # the token that stands for a part of an image, which `tokens` gives too
_VISION = FAMILIES["vit"]
_TOWER = _VISION | {"num_hidden_layers": 1, "patch_size": 6}
_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
_SEQ2SEQ = _TOKENS | {"d_model": 32, "decoder_start_token_id": EOS}
_SIDES = {"encoder_layers": 3, "decoder_layers": 2, "encoder_attention_heads": 4, "decoder_attention_heads": 2}
_SIDES |= _SEQ2SEQ | {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "init_std": 0.15}
_T5 = {"num_layers": 3, "num_decoder_layers": 2, "num_heads": 4, "d_kv": 8, "d_ff": 48}
_MOONSHINE = {
    f"{side}_num_{part}": 2 for side in ("encoder", "decoder") for part in ("hidden_layers", "attention_heads")
}
_CONVOLUTIONS = {"conv_dim": [8, 8], "conv_stride": [8, 5], "conv_kernel": [10, 8], "num_conv_pos_embeddings": 8}
_QWEN_TOWER = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 48, "out_hidden_size": 32}
_DAVIT = {"depths": [1], "embed_dim": [8], "num_heads": [1], "num_groups": [1], "projection_dim": 32}
_PER_LAYER = {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8}
# Families that have no row in the table of hosts.
FAMILIES |= {
    "glm4": _GROUPED | {"head_dim": 8},
    "smollm3": _GROUPED | {"no_rope_layers": [1, 1, 0]},
    "gpt_oss": _GEMMA | {"layer_types": _MIXED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma3": {"text_config": FAMILIES["gemma3_text"], "vision_config": _TOWER, "mm_tokens_per_image": 16},
    "llava": {"text_config": _GROUPED | {"model_type": "llama"}, "vision_config": _TOWER, "image_seq_length": 16},
    "mistral3": {"text_config": _GROUPED, "vision_config": _TOWER | {"head_dim": 8}, "spatial_merge_size": 1},
    "qwen2_5_vl": {"text_config": _GROUPED | _AXES, "vision_config": _QWEN_TOWER | {"patch_size": 2}},
    "t5": _SEQ2SEQ | _T5 | {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12},
    "bart": _SIDES | {"forced_eos_token_id": EOS},
    "whisper": _SIDES | {"num_mel_bins": 8, "max_source_positions": 50, "begin_suppress_tokens": [PAD]},
    "moonshine": _TOKENS | _MOONSHINE | {"hidden_size": 32, "intermediate_size": 48, "decoder_start_token_id": EOS},
    "dinov3_vit": _VISION,
    "deit": _VISION,
    "florence2": {"text_config": _SIDES, "vision_config": _DAVIT},
    "gemma4_text": _GEMMA | _PER_LAYER | {"layer_types": _MIXED, "global_head_dim": 16},
    "electra": _TEXT | {"embedding_size": 16},
    "dinov2": _VISION,
    "clip_vision_model": _VISION,
    "clip_text_model": _TEXT,
    "clip": {"text_config": _TEXT, "vision_config": _VISION},
    "wav2vec2": _TEXT | _CONVOLUTIONS | {"feat_extract_norm": "layer"},
}
FAMILIES["qwen2_5_vl"]["vision_start_token_id"] = IMAGE - 1
for _wrapper in ("gemma3", "llava", "mistral3", "qwen2_5_vl"):
    FAMILIES[_wrapper]["image_token_id" if _wrapper == "qwen2_5_vl" else "image_token_index"] = IMAGE


def tiny_host(family="llama", auto=AutoModelForCausalLM, **config):
    torch.manual_seed(0)
    fields = copy.deepcopy(FAMILIES.get(family, _GROUPED) | config)
    # Eager is the one kernel that applies a soft cap in every Transformers version.
    kernel = {"attn_implementation": "eager"} if family == "gemma2" else {}
    return auto.from_config(AutoConfig.for_model(family, **fields), **kernel).eval()


def liven(model):
    """Give the splat layers and scorers random weights, a decay near 1 and a read that carries real weight."""
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        if ".splat." in name and not name.endswith(("scorer.spread", "scorer.slope")):
            tensor.add_(0.15 * torch.randn(tensor.shape, generator=generator).to(tensor))
            tensor.add_(3.0 if name.endswith("gate_bias") else 1.0 if name.endswith("log_temperature") else 0.0)
    return model


def tiny_converted(family="llama", auto=AutoModelForCausalLM, host=None, **options):
    """Three layers, of which the middle one keeps softmax, with a window of 4 and 2 sinks, as if calibrated.

    A decoder's heads have unequal slots, 3 on average, and evict after every 4 tokens. Positions shift at 24.
    An encoder is exact only within its window, unless `exact_tokens` is given.
    """
    options = {"window": 4, "sinks": 2, "softmax_layers": [1], "num_anchors": 8} | options
    host = host or tiny_host(family, auto)
    survey(config := copy.deepcopy(host.config))
    first = stacks_of(config)[0]
    slotted = first.causal and options["window"]
    model = convert(host, **{"slots": 3, "block_size": 4} | options if slotted else options)
    model.config.update({"calibrated": True, "untrained": False, "exact_tokens": options.get("exact_tokens")})
    if slotted:
        shares = [[(layer + 3 * head) % 4 for head in range(first.key_heads)] for layer in first.layers]
        model.config.update({"slot_shares": shares, "teacher_length": 24})
    model.build_layers()
    return liven(model)


def tiny_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<pad>", "<eos>", "<mask>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>", mask_token="<mask>"
    )


def tokens(*shape, seed=0):
    return torch.randint(0, PAD, shape, generator=torch.Generator().manual_seed(seed))


def run_without_package(code, cwd, **environment):
    """Run Python code in a process that cannot import splat_hf and has an empty module cache. Returns its output."""
    prelude = "import sys; sys.modules['splat_hf'] = None\n"
    environment = os.environ | {"HF_MODULES_CACHE": str(Path(cwd) / "modules")} | environment
    result = subprocess.run(
        [sys.executable, "-c", prelude + code],
        cwd=cwd,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout
