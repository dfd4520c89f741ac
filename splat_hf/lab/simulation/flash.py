"""Torch's variable-length flash attention, written out from its documentation, with the checks that its kernel makes.

Sequence i has the queries from `cum_seq_q[i]` to `cum_seq_q[i + 1]`, and likewise its keys, of which only the first
`seqused_k[i]` are read. A causal mask lines the last query up with the last key.

Shapes: Q queries and K keys of all the sequences, G query heads on one key/value head, D head width.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise RuntimeError(f"Flash attention would refuse this call: {message}.")


def _check(given: dict[str, Any]) -> None:
    vectors = [given[name] for name in ("query", "key", "value")]
    counts = [given[name] for name in ("cum_seq_q", "cum_seq_k", "seqused_k") if given.get(name) is not None]
    _require({x.dtype for x in vectors} in ({torch.float16}, {torch.bfloat16}), "it takes only fp16 or bf16")
    _require(all(x.ndim == 3 and x.stride(2) == 1 for x in vectors), "the last axis must be contiguous")
    _require(vectors[0].shape[2] % 8 == 0 and vectors[0].shape[2] <= 256, "a head is a multiple of 8, up to 256")
    _require(all(x.dtype == torch.int32 and x.is_contiguous() for x in counts), "lengths must be contiguous int32")
    _require(len(counts[0]) == len(counts[1]), "queries and keys must have as many sequences")
    _require(len(counts[0]) <= 2**16, "a launch has room for 65,535 sequences")
    _require(len(counts) == 2 or counts[2].shape == (len(counts[0]) - 1,), "each sequence needs one length")
    _require(given["is_causal"] and not given["dropout_p"], "only the causal form with no dropout is simulated")


def _sequences(given: dict[str, Any]) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each sequence's queries, its keys, and its masked scores [G, ·, ·]."""
    query_edges, key_edges = given["cum_seq_q"].tolist(), given["cum_seq_k"].tolist()
    _require(query_edges[-1] == len(given["query"]), "the sequences must cover the queries")
    _require(key_edges[-1] == len(given["key"]), "the sequences must cover the keys")
    for index, (first, end) in enumerate(pairwise(query_edges)):
        room = key_edges[index + 1] - key_edges[index]
        used = room if given.get("seqused_k") is None else int(given["seqused_k"][index])
        _require(0 <= used <= room, "a sequence uses more keys than it has")
        _require(end - first <= given["max_q"] and used <= given["max_k"], "a sequence exceeds the stated maximum")
        queries = slice(first, end)
        keys = slice(key_edges[index], key_edges[index] + used)
        scores = given["query"][queries].float().transpose(0, 1) @ given["key"][keys, 0].float().T * given["scale"]
        hidden = torch.arange(used) > torch.arange(used - (end - first), used).unsqueeze(1)
        yield queries, keys, scores.masked_fill(hidden, -torch.inf)


def forward(given: dict[str, Any]) -> tuple[Tensor, ...]:
    """The output [Q, G, D], the logsumexp [G, Q], and three results that only dropout needs."""
    _check(given)
    query = given["query"]
    output = query.new_empty(query.shape)
    log_total = query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)
    for queries, keys, scores in () if query.is_meta else _sequences(given):
        output[queries] = (scores.softmax(dim=2) @ given["value"][keys, 0].float()).transpose(0, 1)
        log_total[:, queries] = scores.logsumexp(dim=2)
    return output, log_total, query.new_empty(0), query.new_empty(0), query.new_empty(0)


def backward(given: dict[str, Any]) -> tuple[Tensor, ...]:
    """The three gradients. Like the kernel, it trusts the output and the logsumexp that it is given."""
    _check(given)
    _require(given["out"].dtype == given["grad_out"].dtype == given["query"].dtype, "the dtypes must agree")
    query, key, value, output, grad = (given[name].float() for name in ("query", "key", "value", "out", "grad_out"))
    grads = [torch.zeros_like(x) for x in (query, key, value)]
    for queries, keys, scores in () if query.is_meta else _sequences(given):
        weights = (scores - given["logsumexp"][:, queries, None]).exp()
        own_grad = grad[queries].transpose(0, 1)
        along = (own_grad * output[queries].transpose(0, 1)).sum(dim=2, keepdim=True)
        score_grad = weights * (own_grad @ value[keys, 0].T - along) * given["scale"]
        grads[0][queries] = (score_grad @ key[keys, 0]).transpose(0, 1)
        grads[1][keys, 0] = (score_grad.mT @ query[queries].transpose(0, 1)).sum(dim=0)
        grads[2][keys, 0] = (weights.mT @ own_grad).sum(dim=0)
    return tuple(x.to(given["query"].dtype) for x in grads)


KERNELS = {torch.ops.aten._flash_attention_forward: forward, torch.ops.aten._flash_attention_backward: backward}
