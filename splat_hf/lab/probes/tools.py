"""Random data, codes and scores for the probes. Shapes: N samples, D width, M codebooks, K anchors."""

from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from ...ops.address import scaled_anchors
from ...ops.codes import signed_code, unit_vectors

TEMPERATURE = 0.1
RIDGE = 1e-3


def directions(*shape: int) -> Tensor:
    """Uniformly random unit vectors, along the last axis."""
    return normalize(torch.randn(shape), dim=-1)


def of_rank(count: int, width: int, rank: int) -> Tensor:
    """Unit vectors [N, D], uniform within a random subspace."""
    return directions(count, rank) @ torch.linalg.qr(torch.randn(width, rank)).Q.T


def logits_of(x: Tensor, anchors: Tensor, temperature: float = TEMPERATURE) -> Tensor:
    """u [N, K, M] of x [N, D] against anchors [M, K, D]."""
    scaled = scaled_anchors(anchors, temperature).transpose(0, 1)
    return (unit_vectors(x) @ scaled.flatten(0, 1).T).unflatten(1, scaled.shape[:2])


def codes_of(x: Tensor, anchors: Tensor, temperature: float = TEMPERATURE) -> Tensor:
    """The signed codes [N, K, M]."""
    return signed_code(logits_of(x, anchors, temperature), temperature)


def half_axes(codes: Tensor) -> Tensor:
    """Which of its 2K half-axes each sample favours in each codebook, [N, M]."""
    return torch.cat([codes, -codes], dim=1).argmax(dim=1)


def entropy(symbols: Tensor) -> float:
    """In bits, of the observed frequencies of the rows of `symbols`."""
    counts = symbols.unique(dim=0 if symbols.ndim > 1 else None, return_counts=True)[1]
    return -(counts / len(symbols) * (counts / len(symbols)).log2()).sum().item()


def mean_cosine(got: Tensor, want: Tensor) -> float:
    return cosine_similarity(got, want, dim=-1).mean().item()


def read_back(x: Tensor, anchors: Tensor) -> float:
    """Fit a ridge regression from codes to x on four fifths of x, and give its mean cosine on the last fifth."""
    fitted, held_out = x.tensor_split([len(x) * 4 // 5])
    features = codes_of(fitted, anchors).flatten(1)
    # The two forms are equal, and the one with the smaller Gram matrix is cheaper.
    dual = len(features) < features.shape[1]
    gram = features @ features.T if dual else features.T @ features
    gram.diagonal().add_(RIDGE * gram.trace() / features.shape[1])
    solved = torch.cholesky_solve(fitted if dual else features.T @ fitted, torch.linalg.cholesky(gram))
    weights = features.T @ solved if dual else solved
    return mean_cosine(codes_of(held_out, anchors).flatten(1) @ weights, held_out)


def rises(values: Iterable[float]) -> bool:
    return all(earlier < later for earlier, later in pairwise(values))
