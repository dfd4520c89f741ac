"""No layer reads a value back from the device. These need no GPU.

A converted model may do so as a pass begins, to learn that it needs no mask.
"""

import contextlib

import pytest
import torch
from gpu_device import DEVICE, needs_fake_cuda
from tiny import tiny_converted, tiny_host
from torch._subclasses import FakeTensorMode
from transformers import DynamicCache

from splat_hf import CausalSplatAttention, DeltaFormerAttention, SplatAttention, SplatConfig, SplatForCausalLM
from splat_hf.modeling.cache import carried_cache

BLOCKS = {
    "add": lambda: CausalSplatAttention(16, learned_decay=True, token_shift=True),
    "delta": lambda: CausalSplatAttention(16, write_rule="delta"),
    "deltaformer": lambda: DeltaFormerAttention(16, 2),
    "rotary": lambda: SplatAttention(16, num_codebooks=2),
    "windows": lambda: SplatAttention(16, num_codebooks=2, rotary=False),
}
MODELS = {
    "native": lambda: SplatForCausalLM(
        SplatConfig(vocab_size=40, hidden_size=16, layer_types=["linear_attention", "full_attention"])
    ),
    "converted": lambda: tiny_converted(host=tiny_host(num_hidden_layers=1), softmax_layers=[]),
}
REAL = DEVICE.type == "cuda" and torch.cuda.is_available()


@contextlib.contextmanager
def on_device():
    """Tensors are born on CUDA. With no GPU they are fake: they hold no value to read, and mix with no CPU tensor."""
    with contextlib.nullcontext() if REAL else FakeTensorMode(), torch.device("cuda"), torch.no_grad():
        yield


@contextlib.contextmanager
def no_waiting():
    if REAL:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if REAL:
            torch.cuda.set_sync_debug_mode("default")


@pytest.fixture(autouse=True)
def pytorch_path(monkeypatch):
    monkeypatch.delenv("SPLAT_HF_TRITON", raising=False)


@needs_fake_cuda
@pytest.mark.parametrize("wait", [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: bool(x.any()), torch.nonzero])
def test_the_guard_catches_a_wait(wait):
    with on_device():
        x = torch.randn(4)
        with no_waiting(), pytest.raises(RuntimeError):
            wait(x)


def moved(model):
    if REAL:
        return model.cuda()
    for module in model.modules():  # `Module.to` cannot move fake tensors
        for store in (module._parameters, module._buffers):
            store |= {name: torch.empty(x.shape, dtype=x.dtype) for name, x in store.items() if x is not None}
    return model


def calls(marked):
    """The columns of a prompt and of two steps, each with its mask and positions if `marked`."""
    mask, positions = torch.ones(2, 22, dtype=torch.long), torch.arange(22).expand(2, -1)
    for start, end in ((0, 20), (20, 21), (21, 22)):
        marks = {"attention_mask": mask[:, :end], "position_ids": positions[:, start:end]}
        yield slice(start, end), marks if marked else {}


@needs_fake_cuda
@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize("name", BLOCKS)
def test_no_block_waits(name, marked):
    with on_device():
        block, x = BLOCKS[name](), torch.randn(2, 22, 16)
        cache = {} if isinstance(block, SplatAttention) else {"cache": DynamicCache()}
        with no_waiting():
            for columns, marks in list(calls(marked))[: 3 if cache else 1]:
                assert block(x[:, columns], **marks, **cache).is_cuda


@needs_fake_cuda
@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_no_model_waits(name, marked):
    model, cache = MODELS[name]().eval(), {}
    with on_device():
        model, tokens = moved(model), torch.ones(2, 22, dtype=torch.long)
        with contextlib.nullcontext() if REAL and name == "converted" else no_waiting():
            for columns, marks in calls(marked):
                output = model(tokens[:, columns], use_cache=True, **marks, **cache)
                cache = carried_cache(output)
    assert output.logits.is_cuda and next(iter(cache.values())).get_seq_length() == 22


@pytest.mark.parametrize("padded", [False, True])
def test_only_padded_decoding_hands_sdpa_a_mask(monkeypatch, padded):
    """Also where reading the mask means waiting for the device."""
    model, masks, sdpa = (
        tiny_converted().to("cuda" if REAL else "cpu"),
        [],
        torch.nn.functional.scaled_dot_product_attention,
    )

    def spy(*args, attn_mask=None, **kwargs):
        masks.append(attn_mask)
        return sdpa(*args, attn_mask=attn_mask, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    monkeypatch.setattr("splat_hf.ops.layout.is_free_to_read", lambda tensor: False)
    mask = torch.ones(2, 12, dtype=torch.long, device=model.device)
    mask[0, 0] = not padded
    output = model.generate(
        mask + 5, attention_mask=mask, min_new_tokens=3, max_new_tokens=3, return_dict_in_generate=True
    )
    assert len(masks) == 3 and all((x is not None) == padded for x in masks)
    assert next(iter(carried_cache(output).values())).layers[0].planned  # the steps took the planned path
