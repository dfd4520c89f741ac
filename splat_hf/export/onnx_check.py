"""Run an exported graph in onnxruntime beside the model in torch, on other shapes than it was traced with."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import onnxruntime
import torch
from torch import Tensor

from ..modeling.hosts.families import position_limit
from .onnx_modules import NEXT, OnePass, Tensors, WithState

TOLERANCE = 1e-3
STEPS, PIECE, BEYOND, ENOUGH = 8, 256, 150, 1024  # tokens


@torch.no_grad()
def check(file: Path, module: OnePass) -> float:
    """The largest difference between the two, as a share of the largest output. Raises if it is too large."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    pairs = _conversation(session, module) if isinstance(module, WithState) else _batches(session, module)
    error = torch.stack([(got - wanted).abs().max() / wanted.abs().max().clamp_min(1) for got, wanted in pairs]).max()
    if not error <= TOLERANCE:
        raise ValueError(f"onnxruntime's output differs from torch's by {error:.1e} of its range.")
    return error.item()


def _run(session: onnxruntime.InferenceSession, inputs: Tensors) -> Tensors:
    outputs = session.run(None, {name: x.numpy() for name, x in inputs.items()})
    return {output.name: torch.from_numpy(x) for output, x in zip(session.get_outputs(), outputs, strict=True)}


def _long_length(module: OnePass) -> int:
    """Enough tokens to overflow what some heads hold exactly, or most if that is quick, so that the memory is read."""
    layers: list[Any] = [layer for layer in module.modules() if hasattr(layer, "sinks")]
    held = [layer.window + layer.sinks + slots for layer in layers for slots in getattr(layer, "slots", [0])]
    exact = [layer.budget.first_eviction + layer.budget.block for layer in layers if hasattr(layer, "budget")]
    exact += [layer.exact_tokens for layer in layers if hasattr(layer, "exact_tokens")]
    length = max(min(held or [64]), min(int(median(held or [64])), ENOUGH), *exact) + BEYOND
    return min(length, position_limit(module.host) or length)


def _batches(session: onnxruntime.InferenceSession, module: OnePass) -> Iterator[tuple[Tensor, Tensor]]:
    per_token = {output.name for output in session.get_outputs() if output.shape[1:2] == ["length"]}
    longest = _long_length(module)
    for batch, length in (1, 1), (4, longest // 8 + 1), (2, longest):
        inputs = module.sample(batch, length)
        got = _run(session, inputs)
        for name, wanted in module(inputs).items():
            live = inputs["attention_mask"].bool() if name in per_token else slice(None)
            yield got[name][live], wanted[live]


def _conversation(session: onnxruntime.InferenceSession, module: WithState) -> Iterator[tuple[Tensor, Tensor]]:
    """A prompt in pieces, of which one row is padded on the left, and then single tokens."""
    length = _long_length(module)
    ids, mask = (x.flip(1) for x in module.sample(2, length).values())
    kept = torch.arange(length)  # the logits of every token might not fit in memory
    kept = kept[(kept < STEPS) | (kept >= length - BEYOND)]
    positions = (mask.cumsum(1) - 1).clamp_min(0)
    wanted = module.model(input_ids=ids, attention_mask=mask, position_ids=positions, logits_to_keep=kept).logits
    state, prompt = module.zeros(2), max(length - STEPS, 2)
    for start, end in pairwise([0, 1, *range(5, prompt, PIECE), *range(prompt, length + 1)]):
        got = _run(session, {"input_ids": ids[:, start:end], "attention_mask": mask[:, start:end]} | state)
        state, own = {name: got[NEXT + name] for name in state}, (kept >= start) & (kept < end)
        if (live := mask[:, kept[own]].bool()).any():
            yield got["logits"][:, kept[own] - start][live], wanted[:, own][live]
