"""Opt-in Triton paths for the causal block's address and decode step: when they apply, and how they launch.

They run only with `SPLAT_HF_TRITON=1`, and have never run on a GPU. Triton itself is imported at the first launch,
so everything loads where it is absent.

Shapes are those of `address` and `scan`.
"""

import os
from typing import Any

import torch
from torch import Tensor

from .precision import NEGLIGIBLE, matmul_dtype

SWITCH = "SPLAT_HF_TRITON"
# A program holds one whole codebook. These bounds keep it within the 99 KiB of shared memory of the smallest GPUs.
LARGEST_CODEBOOK, WIDEST_SIDE = 64 * 128, 256
TOKEN_BLOCK = 32
# The backward pass sums the anchors' gradient over this many blocks in registers, before it writes a partial sum.
BLOCKS_PER_PROGRAM = 8


def use_triton(tensor: Tensor) -> bool:
    """Whether the kernels were asked for and can take this tensor. `torch.compile` fuses the PyTorch path itself."""
    if torch.compiler.is_compiling() or os.environ.get(SWITCH) != "1" or tensor.dtype == torch.float64:
        return False
    return tensor.is_cuda or (tensor.is_cpu and os.environ.get("TRITON_INTERPRET") == "1")


def use_triton_address(x: Tensor, anchors: Tensor) -> bool:
    """`use_triton`, for vectors x and codebooks [H, K, D] that fit one program."""
    if not use_triton(x) or x.numel() == 0:
        return False
    rows, columns = _block(anchors.shape[1]), _block(anchors.shape[2])
    return rows * columns <= LARGEST_CODEBOOK and max(rows, columns) <= WIDEST_SIDE


def _block(size: int) -> int:
    """Blocks are powers of two, and `tl.dot` needs sides of at least 16."""
    return max(1 << (size - 1).bit_length(), 16)


def address_constants(num_anchors: int, width: int, dtype: torch.dtype) -> dict[str, Any]:
    """The compile-time arguments that both address kernels take, for codes of this dtype."""
    return {
        "ANCHORS": num_anchors,
        "WIDTH": width,
        "ANCHOR_BLOCK": _block(num_anchors),
        "WIDTH_BLOCK": _block(width),
        "TOKEN_BLOCK": TOKEN_BLOCK,
        # tf32 runs on tensor cores and keeps more digits than a bf16 code does.
        "PRECISION": "ieee" if dtype == torch.float32 else "tf32",
    }


def step_constants(group: int, features: int, values: int) -> dict[str, Any]:
    """The compile-time arguments of the step kernel, for G query heads on a state [F, V + 1]."""
    sizes = {"GROUP": group, "FEATURES": features, "VALUES": values}
    return sizes | {"GROUP_BLOCK": _block(group), "FEATURE_BLOCK": 64, "VALUE_BLOCK": 32}


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _strides(x: Tensor) -> tuple[int, ...]:
    """The strides of batch, codebook and token."""
    return x.transpose(1, 2).stride()[:3]


class _FusedCode(torch.autograd.Function):
    """Keeps only its inputs for backward, where the code is made again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchors: Tensor) -> Tensor:
        from .triton_kernels import address_forward

        (heads, count, width), length = anchors.shape, x.shape[1]
        code = x.new_empty(*x.shape[:3], 2 * count, dtype=matmul_dtype(x))
        ctx.save_for_backward(x, anchors)
        ctx.length, ctx.constants = length, address_constants(count, width, code.dtype)
        strides = [*_strides(x), *_strides(code)]
        with torch.cuda.device_of(x):
            address_forward[(x.shape[0] * -(-length // TOKEN_BLOCK), heads)](
                x, anchors, code, length, *strides, LEAST=NEGLIGIBLE, **ctx.constants, num_warps=4
            )
        return code

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_code: Tensor) -> tuple[Tensor, Tensor]:
        from .triton_kernels import address_backward

        x, anchors = ctx.saved_tensors
        programs = x.shape[0] * -(-ctx.length // (TOKEN_BLOCK * BLOCKS_PER_PROGRAM))
        grad_code, grad_x = _dense_rows(grad_code), x.new_empty(x.shape)
        # Partial sums rather than atomic adds, so that the gradient is the same in every run.
        parts = anchors.new_empty(programs, *anchors.shape)
        strides = [stride for tensor in (x, grad_code, grad_x) for stride in _strides(tensor)]
        options = ctx.constants | {"BLOCKS": BLOCKS_PER_PROGRAM, "num_warps": 8, "num_stages": 1}
        with torch.cuda.device_of(x):
            address_backward[(programs, anchors.shape[0])](
                x, anchors, grad_code, grad_x, parts, ctx.length, *strides, **options
            )
        return grad_x, parts.sum(dim=0)


def fused_code(x: Tensor, scaled: Tensor) -> Tensor:
    """The oriented code of x [B, T, H, D], in the dtype of matmuls over codes.

    `scaled` [H, K, D] holds the unit anchors over their temperature.
    """
    scaled = scaled.float().expand(x.shape[2], -1, x.shape[3]).contiguous()
    return _FusedCode.apply(_dense_rows(x), scaled)


def fused_step(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor | None, starts: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`scan_step` without gradients: decay, write and read in one pass over the fp32 `state`, which it changes."""
    from .triton_kernels import decode_step

    batch, heads, features, columns = state.shape
    # A kernel reads whatever lies at an address, so `expand` must vouch for every shape.
    query = _dense_rows(query.expand(batch, query.shape[1] // heads * heads, 1, features))
    key = _dense_rows(key.expand(batch, heads, 1, features))
    value = _dense_rows(value.expand(batch, heads, 1, columns - 1))
    log_decay = None if log_decay is None else log_decay.expand(batch, heads, 1).contiguous()
    starts = None if starts is None else starts.expand(batch, 1).contiguous().view(torch.uint8)
    read = state.new_empty(batch, query.shape[1], 1, columns)
    strides = [*query.stride()[:2], *key.stride()[:2], *value.stride()[:2], *state.stride()]
    constants = step_constants(query.shape[1] // heads, features, columns - 1)
    with torch.cuda.device_of(state):
        decode_step[(batch * heads, -(-columns // constants["VALUE_BLOCK"]))](
            query, key, value, log_decay, starts, state, read, heads, *strides, **constants, num_warps=4, num_stages=1
        )
    torch.autograd.graph.increment_version(state)
    return read[..., :-1], read[..., -1], state
