"""Causal layers at equal size and budget, on multi-query associative recall and on the bytes of a text."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...configuration.config import SplatConfig
from ...modeling.public import SplatForCausalLM
from .fit import Batch, fit, seed_by_name
from .study import Arm, Measure, Run, Settings, Study

SIZE = {"vocab_size": 256, "hidden_size": 64, "num_attention_heads": 2}
BATCH_TOKENS = 1024
KEYS = 128  # tokens below this are keys, and the others values
TRAINED_PAIRS, RECALL_ROWS = (4, 8, 16, 32), 200
TEXT_LENGTH, LONG_TEXT_LENGTH = 128, 1024

_SOFTMAX = {"layer_types": ["full_attention"] * 2}
_DELTAFORMER = {"layer_types": ["deltaformer_attention"] * 2}
_SPLAT: dict[str, Any] = {"layer_types": ["linear_attention"] * 2, "learned_decay": True, "token_shift": True}
_SPLAT |= {"num_codebooks": 4, "num_anchors": 16, "address_dim": 16}
_DELTA = _SPLAT | {"write_rule": "delta"}
ARMS = {
    "softmax": Arm("softmax", _SOFTMAX),
    "deltaformer": Arm("DeltaFormer", _DELTAFORMER, "softmax"),
    # Token shift hands a splat layer the previous token, which these two must first learn to fetch.
    "softmax-previous": Arm("softmax, given the previous token", _SOFTMAX, "softmax", sees_previous=True),
    "deltaformer-previous": Arm("DeltaFormer, given it too", _DELTAFORMER, "softmax-previous", sees_previous=True),
    "plain": Arm("plain splat", _SPLAT | {"write_rule": "add"}, "softmax-previous"),
    "delta": Arm("delta-write splat", _DELTA, "plain"),
    "hybrid": Arm(
        "delta-write, then softmax", _DELTA | {"layer_types": ["linear_attention", "full_attention"]}, "delta"
    ),
    "unshifted": Arm("delta-write with no token shift", _DELTA | {"token_shift": False}, "delta"),
}


def recall_batch(rows: int, pairs: int, rewrites: int, generator: torch.Generator) -> tuple[Batch, Tensor]:
    """Pairs `key value`, among which `rewrites` keys come twice, then every key in a new order (Arora et al., 2023).

    A query's label is its key's latest value, which the input never repeats. Also returns which labels were rewritten.
    """

    def orders(count: int) -> Tensor:
        return torch.rand(rows, count, generator=generator).argsort(dim=1)

    keys = orders(KEYS)[:, :pairs]
    written = torch.cat([keys, keys[:, :rewrites]], dim=1).gather(1, orders(pairs + rewrites))
    values = torch.randint(KEYS, SIZE["vocab_size"], written.shape, generator=generator)
    asked = keys.gather(1, orders(pairs))
    matches = asked.unsqueeze(2) == written.unsqueeze(1)
    latest = (matches * torch.arange(written.shape[1])).argmax(dim=2)
    # A label stands one place after the token that predicts it, so the input ends with a spare token.
    ids, before = torch.cat([torch.stack([written, values], dim=2).flatten(1), asked], dim=1), 2 * written.shape[1] + 1
    labels = pad(values.gather(1, latest), (before, 0), value=-100)
    return {"input_ids": pad(ids, (0, 1)), "labels": labels}, pad(matches.sum(dim=2) > 1, (before, 0))


def draw_recall(generator: torch.Generator) -> Batch:
    choice = int(torch.randint(2 * len(TRAINED_PAIRS), (), generator=generator))
    pairs = TRAINED_PAIRS[choice // 2]
    rewrites = choice % 2 * pairs // 4
    return recall_batch(BATCH_TOKENS // (3 * pairs + 2 * rewrites), pairs, rewrites, generator)[0]


@torch.no_grad()
def recall(model: Any, pairs: int, rewrites: int, validation: bool) -> float:
    """The share of right answers in new sequences: of rewritten keys if there are any, else of all."""
    batch, rewritten = recall_batch(RECALL_ROWS, pairs, rewrites, torch.Generator().manual_seed(int(validation)))
    parts = batch["input_ids"].to(model.device).split(20)
    answers = torch.cat([model(ids, use_cache=False).logits.argmax(dim=-1) for ids in parts]).cpu()
    scored = rewritten if rewrites else batch["labels"] >= 0
    return (answers[:, :-1] == batch["labels"][:, 1:])[scored[:, 1:]].float().mean().item()


@torch.no_grad()
def bits_per_byte(model: Any, text: Tensor, length: int) -> float:
    """Over consecutive windows, each read from an empty context. Every length scores the same stretch of text."""
    windows = text[: len(text) - len(text) % LONG_TEXT_LENGTH].view(-1, length).to(model.device)
    parts = windows.split(4 * LONG_TEXT_LENGTH // length)
    nats = sum(model(ids, labels=ids, use_cache=False).loss.item() * len(ids) for ids in parts)
    return nats / len(windows) / math.log(2)


def split(texts: list[str], validation: bool) -> tuple[Tensor, Tensor]:
    """The first eight tenths of the bytes, and the ninth tenth for validation or else the last."""
    data = torch.tensor(list("".join(text.removesuffix("\n") + "\n" for text in texts).encode()))
    if len(data) < 11 * LONG_TEXT_LENGTH:
        raise ValueError(f"The causal study needs {11 * LONG_TEXT_LENGTH:,} bytes, and --data has {len(data):,}.")
    train, tuning, test = data.tensor_split([len(data) * 8 // 10, len(data) * 9 // 10])
    return train, tuning if validation else test


def build(arm: Arm, seed: int) -> Any:
    model = seed_by_name(SplatForCausalLM(SplatConfig(**SIZE, **arm.fields)), seed)
    if arm.sees_previous:
        model.get_input_embeddings().register_forward_hook(_add_previous)
    return model


def _add_previous(module: Any, args: Any, embeddings: Tensor) -> Tensor:
    """Add the embedding of the token before, with its halves swapped so that the two can be told apart."""
    return embeddings + pad(embeddings, (0, 0, 1, -1)).roll(embeddings.shape[-1] // 2, dims=-1)


def prepare(texts: list[str], settings: Settings) -> Run:
    train, held_out = split(texts, settings.validation)

    def draw_text(generator: torch.Generator) -> Batch:
        starts = torch.randint(len(train) - TEXT_LENGTH, (BATCH_TOKENS // TEXT_LENGTH, 1), generator=generator)
        ids = train[starts + torch.arange(TEXT_LENGTH)]
        return {"input_ids": ids, "labels": ids}

    def run(arm: Arm, seed: int) -> dict[str, float]:
        recaller, reader = build(arm, seed), build(arm, seed)
        fit(recaller, draw_recall, settings.steps, settings.learning_rate, seed)
        fit(reader, draw_text, settings.steps, settings.learning_rate, seed)
        return {
            "parameters": reader.num_parameters(),
            "recall": recall(recaller, 32, 0, settings.validation),
            "rewritten": recall(recaller, 32, 8, settings.validation),
            "long_recall": recall(recaller, KEYS, 0, settings.validation),
            "bits": bits_per_byte(reader, held_out, TEXT_LENGTH),
            "long_bits": bits_per_byte(reader, held_out, LONG_TEXT_LENGTH),
        }

    return run


CAUSAL = Study(
    "causal",
    ARMS,
    {
        "parameters": Measure("Parameters", 0, compared=False),
        "recall": Measure("Recall, 32 pairs"),
        "rewritten": Measure("Recall, rewritten keys"),
        "long_recall": Measure("Recall, 128 pairs"),
        "bits": Measure("Bits a byte, 128"),
        "long_bits": Measure("Bits a byte, 1,024"),
    },
    Settings(),
    prepare,
)
