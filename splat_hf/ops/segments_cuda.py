"""`segments.read_segments` on CUDA, as one call of the variable-length flash attention that torch ships.

Each segment is one of the kernel's sequences, with one key/value head and G query heads. Its causal mask lines a
sequence's last query up with its last key, as ours does. The kernel is called by its operator, since `varlen_attn`
drops the gradient of the logsumexp, and cannot leave a segment's end unused in torch 2.11.

Shapes: those of `segments`, and S = R·H sequences.
"""

from typing import Any

import torch
from torch import Tensor

from .attend import Read, Softmax, fold_total_gradient

WIDEST_HEAD = 256
MOST_SEQUENCES = 2**15 - 1  # an axis of a launch has 65,535 places, and backward takes two for each sequence


@torch.compiler.assume_constant_result
def _has_flash(device: torch.device) -> bool:
    """The kernel needs an Ampere GPU or a later one."""
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)


def fuses_on_cuda(query: Tensor, softmax: Softmax) -> bool:
    """Whether the kernel can serve these queries."""
    if not query.is_cuda or query.dtype not in (torch.float16, torch.bfloat16) or torch.compiler.is_exporting():
        return False
    if softmax.softcap is not None or softmax.dropout:
        return False
    width = query.shape[-1]
    return width % 8 == 0 and width <= WIDEST_HEAD and _has_flash(query.device)


def read_on_cuda(
    query: Tensor, keys: Tensor, values: Tensor, edges: Tensor, lengths: Tensor, longest: int, scale: float
) -> Read:
    rows, query_heads, count, width = query.shape
    heads = lengths.shape[1]
    groups = query_heads // heads
    packed = query.unflatten(1, (heads, groups)).transpose(2, 3).reshape(-1, groups, width)
    if count == 1 and groups == 1:
        # The kernel spreads a long sequence over the device only for one query of several heads.
        packed = packed.repeat(1, 2, 1)
    entries = keys.reshape(-1, 1, width), values.reshape(-1, 1, width)
    run = _Flash.apply if torch.is_grad_enabled() else _flash
    output, log_total = run(packed, *entries, edges, lengths.flatten(), min(longest, keys.shape[1]), scale)
    output = output[:, :groups].view(rows, heads, count, groups, width).transpose(2, 3)
    log_total = log_total[:groups].view(groups, rows, heads, count).permute(1, 2, 0, 3)
    return output.reshape(query.shape), log_total.reshape(rows, query_heads, count, 1)


def _query_edges(query: Tensor, sequences: int) -> Tensor:
    """Where each sequence's queries start, and where the last one's end."""
    count = query.shape[0] // sequences
    return torch.arange(0, query.shape[0] + 1, count, dtype=torch.int32, device=query.device)


def _flash(
    query: Tensor, keys: Tensor, values: Tensor, edges: Tensor, lengths: Tensor, longest: int, scale: float
) -> Read:
    """Queries [S·C, G, D] on entries [R·N, 1, D], to the output [S·C, G, D] and the logsumexp [G, S·C]."""
    sequences = lengths.shape[0]
    output, log_total, *_ = torch.ops.aten._flash_attention_forward(
        query,
        keys,
        values,
        cum_seq_q=_query_edges(query, sequences),
        cum_seq_k=edges,
        max_q=query.shape[0] // sequences,
        max_k=longest,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        seqused_k=lengths,
    )
    return output, log_total


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        edges: Tensor,
        lengths: Tensor,
        longest: int,
        scale: float,
    ) -> Read:
        output, log_total = _flash(query, keys, values, edges, lengths, longest, scale)
        ctx.save_for_backward(query, keys, values, edges, lengths, output, log_total)
        ctx.longest = longest
        ctx.scale = scale
        return output, log_total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_total: Tensor) -> tuple[Tensor | None, ...]:
        query, keys, values, edges, lengths, output, log_total = ctx.saved_tensors
        output, grad = fold_total_gradient(output, grad, grad_total.T.unsqueeze(-1))
        largest = torch.finfo(query.dtype).max
        # This kernel takes no lengths, so a segment's unused end becomes a sequence of its own, with no query.
        key_edges = torch.stack([edges[:-1], edges[:-1] + lengths], dim=1).flatten()
        query_edges = _query_edges(query, lengths.shape[0]).repeat_interleave(2)[1:]
        unused = torch.zeros(2, dtype=torch.uint64, device=query.device)  # the random state of dropout
        grads = torch.ops.aten._flash_attention_backward(
            grad.to(query.dtype).contiguous(),
            query,
            keys,
            values,
            output.clamp(-largest, largest).to(query.dtype).contiguous(),
            log_total,
            cum_seq_q=query_edges,
            cum_seq_k=torch.cat([key_edges, edges[-1:]]),
            max_q=query.shape[0] // lengths.shape[0],
            max_k=ctx.longest,
            dropout_p=0.0,
            is_causal=True,
            rng_state=unused,
            unused=unused,
            scale=ctx.scale,
        )
        return *grads, None, None, None, None
