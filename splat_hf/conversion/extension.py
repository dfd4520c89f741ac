"""Inputs beyond a host's table of learned positions: a longer table, and what its teacher can say of them.

The new rows repeat the old, so that each stretch of a long input stands where the teacher would see it as a chunk.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig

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
    if name := _square_buffer(host):
        raise ValueError(
            f"`max_length` cannot extend this {host.model_type} model: its buffer `{name}` has length × length "
            f"entries, which would be {max_length**2:,} each time that it is loaded. Remove it."
        )


def _square_buffer(host: PreTrainedConfig) -> str | None:
    """The name of a buffer that grows with the table along two of its axes, if there is one."""

    def buffers(more_rows: int) -> dict[str, Tensor]:
        config = copy.deepcopy(host)
        config.max_position_embeddings += more_rows
        with torch.device("meta"):
            return dict(AutoModel.from_config(config).named_buffers())

    shorter = buffers(0)
    for name, longer in buffers(1).items():
        if sum(old != new for old, new in zip(shorter[name].shape, longer.shape, strict=True)) > 1:
            return name
    return None


def extend_positions(host: Any, max_length: int) -> None:
    """Give `host` itself positions for `max_length` tokens. Its own constructor tells what grows with them."""
    from accelerate import init_empty_weights  # `import splat_hf` does not need it

    limit = position_limit(host.config)
    assert limit is not None
    if max_length == limit:  # it is calibrated again
        return
    rows = host.config.max_position_embeddings + max_length - limit
    config = copy.deepcopy(host.config)
    config.max_position_embeddings = rows
    with init_empty_weights(include_buffers=False):
        longer = type(host)(config)
    original = getattr(host.config, "splat_chunks", [limit])[0]
    # A chunk's first and last places belong to its special tokens.
    chunk = original if is_decoder(host.config) else min(original, CHUNK)
    repeated = 1 + (torch.arange(limit, max_length) - (original - 1)) % (chunk - 2)
    _take_longer_tensors(host, longer, repeated - limit)
    host.config.max_position_embeddings = rows
    host.config.splat_chunks = [original, chunk]
    _move_limits(host.config, limit, max_length)


def _take_longer_tensors(host: Any, longer: Any, repeated: Tensor) -> None:
    """Give `host` the shapes of `longer`. A table's new rows are its old ones at `repeated`, counted from its end."""
    for name, module in host.named_modules():
        new = longer.get_submodule(name)
        for key, table in module.named_parameters(recurse=False):
            if table.shape != getattr(new, key).shape:
                if table.is_meta:
                    raise ValueError(f"`max_length` cannot extend {name}, which device_map offloads. Keep it loaded.")
                if hasattr(new, "create_weight"):  # sinusoids, which a checkpoint may leave out and work out again
                    extended = new.create_weight().to(table)
                else:
                    extended = torch.cat([table, table[repeated]]).detach()
                setattr(module, key, nn.Parameter(extended, table.requires_grad))
                module.num_embeddings = len(extended)
        for key, buffer in module.named_buffers(recurse=False):
            if buffer.shape != getattr(new, key).shape:
                setattr(module, key, getattr(new, key).to(buffer))


def before_extension(extended: PreTrainedConfig) -> PreTrainedConfig:
    """The config of the teacher, whose table was extended."""
    config = copy.deepcopy(extended)
    limit, original = position_limit(config), config.splat_chunks[0]
    config.max_position_embeddings -= limit - original
    del config.splat_chunks
    _move_limits(config, limit, original)
    return config


def _move_limits(config: PreTrainedConfig, old: int | None, new: int) -> None:
    for stack in getattr(config, "splat_stacks", []):
        if stack["limit"] == old:
            stack["limit"] = new


def in_chunks(read: Callable[[Batch], Tensor], batch: Batch, limit: int | None) -> Tensor:
    """What a teacher that takes `limit` tokens makes of a batch, whose longer rows have no padding.

    `read` gives what a language model's head reads [B, T, D], or hidden states [layers, B, T, D].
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
