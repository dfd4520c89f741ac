"""DeltaFormer attention, one token at a time, with autograd's own gradients."""

import torch
from torch import Tensor


def naive_deltaformer_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    *,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    chunk_size: int = 64,
) -> Tensor:
    """Oracle of `deltaformer_attention`."""

    def attend(query: Tensor, memory: list[tuple[Tensor, Tensor]]) -> Tensor:
        keys, values = (torch.stack(column) for column in zip(*memory, strict=True))
        weights = ((keys * query).sum(dim=-1, keepdim=True) * query.shape[-1] ** -0.5).softmax(dim=0)
        return (weights * values).sum(dim=0)

    output = torch.zeros_like(v)
    for row in range(q.shape[0]):
        memory: list[tuple[Tensor, Tensor]] = []
        last = 0
        for token in range(q.shape[1]):
            if attention_mask is not None and not attention_mask[row, token]:
                continue
            if position_ids is not None and not 0 < position_ids[row, token] - position_ids[row, last] <= token - last:
                memory = []
            last = token
            strength = 1.0 if beta is None else beta[row, token, :, None]
            erased = strength * attend(q[row, token], memory) if memory else 0.0
            memory.append((k[row, token], v[row, token] - erased))
            output[row, token] = attend(q[row, token], memory)
    return output
