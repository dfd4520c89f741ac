"""The ONNX forms of the operators that torch's exporter lacks, or gets wrong or slow."""

from collections.abc import Sequence
from typing import Any

import torch
from onnxscript import FLOAT, INT64, script
from onnxscript import opset18 as op

OPSET = 18


@script(default_opset=op)
def _running_max(x: INT64, dim: int) -> INT64:
    """Each turn doubles the stretch that an entry has seen."""
    size = op.Gather(op.Shape(x), op.Constant(value_int=dim))
    index, stretch = op.Range(0, size, 1), op.Constant(value_int=1)
    is_short = stretch < size
    while is_short:
        x = op.Max(x, op.Gather(x, op.Max(index - stretch, 0), axis=dim))
        stretch = stretch * 2
        is_short = stretch < size
    return x


def _cummax(x: INT64, dim: int) -> list[INT64]:
    """The values only, and no indices."""
    return [_running_max(x, dim)]


def _logaddexp(x: FLOAT, y: FLOAT) -> FLOAT:
    """The exporter's overflows from a score of 89, and some hosts' scores are in the thousands."""
    return op.Add(op.Max(x, y), op.Softplus(op.Neg(op.Abs(op.Sub(x, y)))))


def _logsumexp(x: FLOAT, dim: Sequence[int], keepdim: bool = False) -> FLOAT:
    """From the softmax, which attention has computed already. onnxruntime's own takes one number at a time."""
    (axis,) = dim
    score, weight = (op.ReduceMax(y, [axis], keepdims=keepdim) for y in (x, op.Softmax(x, axis=axis)))
    return op.Sub(score, op.Log(weight))


_aten = torch.ops.aten
TRANSLATIONS: dict[Any, Any] = {
    _aten.cummax.default: _cummax,
    _aten.logaddexp.default: _logaddexp,
    _aten.logsumexp.default: _logsumexp,
}
