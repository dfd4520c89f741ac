"""On a CPU, a long prompt goes through the host's feed-forward in pieces.

Once attention is linear, that module's wide activations are a prefill's largest tensors. Whole, they fall out of the
CPU's cache, and the allocator takes them from the operating system afresh in every layer.

These are hooks, and keep no state on the module, so they survive copying, pickling and `DataParallel`.
"""

from typing import Any

import torch
from torch import Tensor, nn

PIECE_TOKENS = 1024


def feed_in_pieces(model: nn.Module) -> None:
    """Hook each dense feed-forward. Mixtures of experts split their tokens already."""
    for name, module in model.named_modules():
        if name.endswith(".mlp") and _is_dense(module):
            module.register_forward_pre_hook(_run_early_pieces, with_kwargs=True)
            module.register_forward_hook(_join_pieces)


def _is_dense(module: nn.Module) -> bool:
    """Whether it holds plain projections alone, and so maps each token by itself."""
    return all(
        type(part).__name__ in ("Linear", "Conv1D") or next(part.parameters(), None) is None
        for part in module.children()
    )


def _is_watched(module: nn.Module) -> bool:
    """Whether a hook or a quantiser would see pieces where it expects the input, or weights be loaded for each."""
    hooks = sum(len(part._forward_pre_hooks) + len(part._forward_hooks) for part in module.modules())
    hooks += len(nn.modules.module._global_forward_pre_hooks) + len(nn.modules.module._global_forward_hooks)
    quantised = any("quantized" in type(part).__module__ for part in module.modules())
    return hooks > 2 or quantised or any("forward" in vars(part) for part in module.modules())


def _run_early_pieces(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Leave the last piece to the module's own call, and hang the results of the others on it."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or kwargs or len(args) != 1 or args[0].ndim != 3:
        return None
    x = args[0]
    count = min(x.shape[0] * x.shape[1] // PIECE_TOKENS, x.shape[1])
    if count < 2 or x.device.type != "cpu" or module.training or torch.jit.is_tracing() or _is_watched(module):
        return None
    *early, last = (piece.contiguous() for piece in x.tensor_split(count, dim=1))
    last.early_outputs = [module.forward(piece) for piece in early]
    return (last,), kwargs


def _join_pieces(module: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor | None:
    if torch.compiler.is_compiling() or not args or not hasattr(args[0], "early_outputs"):
        return None
    return torch.cat([*args[0].early_outputs, output], dim=1)
