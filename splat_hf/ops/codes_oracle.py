"""The signed code as its formula reads, with autograd's own gradients."""

from torch import Tensor


def naive_signed_code(logits: Tensor, temperature: float) -> Tensor:
    """Oracle of `signed_code`."""
    return logits.sinh() / logits.cosh().sum(dim=-2, keepdim=True)
