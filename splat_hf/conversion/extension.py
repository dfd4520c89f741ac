"""Inputs beyond a host's table of learned positions: a longer table, and what its teacher can say of them.

The new rows repeat the old, so that each stretch of a long input stands where the teacher would see it as a chunk.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..configuration.stacks import is_decoder
from ..modeling.hosts.families import input_kind, position_limit

Batch = dict[str, Tensor]
CHUNK = 256  # an encoder's chunks after the first: few were tuned on longer inputs, whatever their tables hold


def check_extension(host: PreTrainedConfig, max_length: int) -> None:
    limit = position_limit(host)
    if limit is None or not hasattr(host, "max_position_embeddings") or input_kind(host) != "text":
        raise ValueError(
            f"`max_length` extends a table of learned positions for text, and this {host.model_type} model has none "
            "to extend. Remove it."
        )
    if max_length <= limit:
        raise ValueError(
            f"`max_length` is {max_length}, but this model takes {limit} tokens already. Use a greater one."
        )


def extend_positions(host: Any, max_length: int) -> None:
    """Give `host` itself positions for `max_length` tokens. Its own constructor tells what grows with them."""
    from accelerate import init_empty_weights  # `import splat_hf` does not need it

    limit = position_limit(host.config)
    assert limit is not None
    rows = host.config.max_position_embeddings + max_length - limit
    config = copy.deepcopy(host.config)
    config.max_position_embeddings = rows
    with init_empty_weights(include_buffers=False):
        longer = type(host)(config)
    # A chunk's first and last places belong to its special tokens.
    chunk = limit if is_decoder(host.config) else min(limit, CHUNK)
    repeated = 1 + (torch.arange(limit, max_length) - (limit - 1)) % (chunk - 2)
    for name, module in host.named_modules():
        new = longer.get_submodule(name)
        for key, table in module.named_parameters(recurse=False):
            if table.shape != getattr(new, key).shape:
                if table.is_meta:
                    raise ValueError(f"`max_length` cannot extend {name}, which device_map offloads. Keep it loaded.")
                if hasattr(new, "create_weight"):  # sinusoids, which a checkpoint may leave out and work out again
                    extended = new.create_weight().to(table)
                else:
                    extended = torch.cat([table, table[-limit:][repeated]]).detach()
                setattr(module, key, nn.Parameter(extended, table.requires_grad))
                module.num_embeddings = len(extended)
        for key, buffer in module.named_buffers(recurse=False):
            if buffer.shape != getattr(new, key).shape:
                setattr(module, key, getattr(new, key).to(buffer))
    host.config.max_position_embeddings, host.config.splat_chunks = rows, [limit, chunk]
    for stack in getattr(host.config, "splat_stacks", []):
        stack["limit"] = max_length if stack["limit"] == limit else stack["limit"]


def in_chunks(read: Callable[[Batch], Tensor], batch: Batch, limit: int | None) -> Tensor:
    """What a teacher that takes `limit` tokens makes of a batch, whose longer rows have no padding.

    `read` gives log-probabilities [B, T, V] or hidden states [layers, B, T, D].
    """
    if limit is None or batch["input_ids"].shape[1] <= limit:
        return read(batch)
    ids = batch["input_ids"]
    parts = ids[:, 1 : limit - 1], *ids[:, limit - 1 : -1].split(min(limit, CHUNK) - 2, dim=1)
    chunks = (torch.cat([ids[:, :1], part, ids[:, -1:]], dim=1) for part in parts)
    first = read({"input_ids": next(chunks)})
    if first.ndim == 3:  # a language model: each later token gets at least half the context that it could have
        step, starts = limit // 2, range(limit - 1, ids.shape[1], limit // 2)
        later = [read({"input_ids": ids[:, start - step : start + step]})[:, step:] for start in starts]
        return torch.cat([first[:, :-1], *later], dim=1)
    states = [first, *(read({"input_ids": chunk}) for chunk in chunks)]
    opening, closing = (torch.stack([x[:, :, [end]] for x in states]).mean(dim=0) for end in (0, -1))
    return torch.cat([opening, *(x[:, :, 1:-1] for x in states), closing], dim=2)
