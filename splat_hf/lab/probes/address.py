"""The report's probes of what a code says about its vector: B1 to B4, and B7. Each takes its number of samples."""

import math
from itertools import combinations

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize, pad

from .result import Figure, Finding
from .tools import (
    TEMPERATURE,
    codes_of,
    directions,
    entropy,
    half_axes,
    logits_of,
    mean_cosine,
    of_rank,
    read_back,
    rises,
)

WIDTH = 32
# Two read-backs count as equal within this much cosine.
SAME = 0.02


def capacity(samples: int) -> Finding:
    x, bits, rebuilt = directions(samples, WIDTH), {}, {}
    for size in (4, 8, 32, 128):
        anchors = directions(1, size, WIDTH)
        code = codes_of(x, anchors)[..., 0]
        bits[size], rebuilt[size] = entropy(_packed_signs(code)) / (2 * size), mean_cosine(code @ anchors[0], x)
    full, low = (2 ** entropy(half_axes(codes_of(y, anchors))[:, 0]) for y in (x, of_rank(samples, WIDTH, 8)))
    reported_bits, reported_cosines = {4: 0.5, 8: 0.5, 128: 0.069}, {4: 0.315, 128: 0.867}
    return Finding(
        "Capacity of one codebook",
        f"{samples:,} random unit vectors of width {WIDTH}, and one random codebook of K anchors. Bits are the entropy "
        "of the code's sign patterns, over 2K. A reconstruction is the anchors' sum, weighted by the signed code. "
        "Usage is the perplexity of the strongest half-axis, at K = 128.",
        [
            *(Figure(f"bits a half-axis, K = {k}", value, reported_bits.get(k)) for k, value in bits.items()),
            *(Figure(f"most that the samples can show, K = {k}", math.log2(samples) / (2 * k)) for k in (32, 128)),
            *(Figure(f"reconstruction, K = {k}", value, reported_cosines.get(k)) for k, value in rebuilt.items()),
            Figure("usage on rank 8 over full rank (report: about half)", low / full),
        ],
        {
            "bits a half-axis fall from K = 8 on (the number of samples forces this)": rises(
                [bits[128], bits[32], bits[8]]
            ),
            "reconstruction rises with K": rises(rebuilt.values()),
            "low-rank data uses fewer half-axes": low < full,
        },
    )


def _packed_signs(code: Tensor) -> Tensor:
    """The signs of [N, K], 32 to a number."""
    signs = pad(code > 0, (0, -code.shape[1] % 32)).unflatten(1, (-1, 32))
    return (signs * 2 ** torch.arange(32)).sum(dim=-1)


def product_code(samples: int) -> Finding:
    x, reported = directions(samples, WIDTH), {1: 0.859, 2: 0.879, 4: 0.895, 8: 0.929, 16: 0.955}
    books = {count: directions(count, 64 // count, WIDTH) for count in reported}
    scores = {count: read_back(x, anchors) for count, anchors in books.items()}
    copies = books[16][:1].expand(16, -1, -1)
    copied = read_back(x, copies)
    built = read_back(x, torch.linalg.qr(torch.randn(2, WIDTH, WIDTH)).Q.reshape(16, 4, WIDTH))
    few, many = _overlap(x, books[2]), _overlap(x, books[16])
    return Finding(
        "The product code",
        f"{samples:,} random unit vectors of width {WIDTH}, and 64 anchors split into M codebooks. Read-back is the "
        "cosine of a ridge regression from the signed codes, on the fifth that it was not fitted to. Overlap is the "
        "normalised mutual information between two codebooks' strongest half-axes.",
        [
            *(Figure(f"read-back, M = {count}", scores[count], figure) for count, figure in reported.items()),
            Figure("read-back, 16 cut from orthogonal bases (report: as random)", built),
            Figure("read-back, 16 copies of one (report: near zero)", copied),
            Figure("overlap, M = 2", few, 0.11),
            Figure("overlap, M = 16", many, 0.036),
            Figure("overlap, copies", _overlap(x, copies), 1.0),
        ],
        {
            "read-back rises with M": rises(scores.values()),
            "copies read worse than any split of independent anchors": copied < min(scores.values()),
            "overlap falls with M": many < few,
        },
    )


def _overlap(x: Tensor, anchors: Tensor) -> float:
    symbols, cells = half_axes(codes_of(x, anchors)).T, 2 * anchors.shape[1]
    alone = [entropy(row) for row in symbols]
    shares = [
        2 - 2 * entropy(symbols[i] * cells + symbols[j]) / (alone[i] + alone[j])
        for i, j in combinations(range(len(symbols)), 2)
    ]
    return sum(shares) / len(shares)


def differentiation(samples: int) -> Finding:
    x, held_out = directions(samples, WIDTH), directions(samples // 4, WIDTH)
    independent = directions(16, 4, WIDTH)
    copies = directions(1, 4, WIDTH) + 0.01 * directions(16, 4, WIDTH)
    (moved, score), (rival, rival_score) = (_train(start, x, held_out) for start in (copies, independent))
    return Finding(
        "Copies differentiate",
        f"16 codebooks of 4 anchors at width {WIDTH} start 1% apart, or independent. With a linear decoder they learn "
        f"to reconstruct {samples:,} vectors (Adam, 10 passes, batches of 500, no diversity term). Distance is 1 minus "
        "the mean absolute cosine from an anchor to the nearest one of another codebook.",
        [
            Figure("distance, copies at birth", _distance(copies)),
            Figure("distance, copies trained", _distance(moved), 0.41),
            Figure("distance, independent at birth", _distance(independent), 0.35),
            Figure("distance, independent trained", _distance(rival)),
            Figure("held-out cosine, copies", score),
            Figure("held-out cosine, independent", rival_score),
        ],
        {
            "copies end further apart than independent codebooks are born": _distance(moved) > _distance(independent),
            f"both starts reconstruct within {SAME}": abs(score - rival_score) < SAME,
        },
    )


@torch.enable_grad()
def _train(start: Tensor, x: Tensor, held_out: Tensor) -> tuple[Tensor, float]:
    anchors, decoder = start.clone().requires_grad_(), torch.nn.Linear(64, WIDTH, bias=False)
    optimizer, batches = torch.optim.Adam([anchors, decoder.weight], lr=1e-2), x.split(500) * 10
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(batches))
    for batch in batches:
        optimizer.zero_grad()
        (1 - cosine_similarity(decoder(codes_of(batch, anchors).flatten(1)), batch).mean()).backward()
        optimizer.step()
        schedule.step()
    return anchors.detach(), mean_cosine(decoder(codes_of(held_out, anchors).flatten(1)), held_out)


def _distance(anchors: Tensor) -> float:
    unit = normalize(anchors, dim=-1)
    nearest = torch.einsum("mkd,njd->mnkj", unit, unit).abs().amax(dim=-1).mean(dim=-1)
    return 1 - nearest[~torch.eye(len(unit), dtype=torch.bool)].mean().item()


def composition(samples: int) -> Finding:
    x, anchors = directions(samples, WIDTH), directions(16, 4, WIDTH)
    code = codes_of(x, anchors)
    answers, confidence = torch.einsum("nkm,mkd->nmd", code, anchors), code.abs().sum(dim=1)

    def composed(weights: Tensor) -> float:
        return mean_cosine(torch.einsum("nm,nmd->nd", weights, answers), x)

    uniform, graded = composed(torch.ones_like(confidence)), composed(confidence)
    selected = composed((confidence / TEMPERATURE).softmax(dim=-1))
    sharper = composed(logits_of(x, anchors).abs().amax(dim=1).softmax(dim=-1))
    best = cosine_similarity(answers, x.unsqueeze(1), dim=-1).amax(dim=1).mean().item()
    return Finding(
        "Composition",
        f"{samples:,} random unit vectors of width {WIDTH}. Each of 16 codebooks of 4 anchors reconstructs the vector, "
        "and the answers are summed with weights. Confidence is the sum of a code's absolute values. The softmax over "
        "codebooks is of that, at the address's temperature. Nothing is fitted.",
        [
            Figure("uniform", uniform, 0.797),
            Figure("by confidence", graded, 0.788),
            Figure("softmax of confidence", selected, 0.692),
            Figure("softmax of each codebook's largest logit", sharper),
            Figure("the best single codebook for each vector", best, 0.61),
        ],
        {
            f"the softmax loses more than {SAME} to uniform weights": selected < uniform - SAME,
            "the joint read beats the best single one": uniform > best,
        },
    )


def rank_and_count(samples: int) -> Finding:
    samples, width, counts = min(samples, 20_000), 64, (4, 16, 64, 256, 2048)
    books = directions(max(counts), 4, width)
    curves = {}
    for rank in (8, 32, width):
        x = of_rank(samples, width, rank)
        curves[rank] = {count: read_back(x, books[:count]) for count in counts}
    reported = {(8, 64): 0.96, (32, 2048): 0.993, (width, 16): 0.62, (width, 2048): 0.99}
    return Finding(
        "Codebooks that pay, by the data's rank",
        f"{samples:,} unit vectors of width {width} in a random subspace, and M codebooks of 4 anchors. Read-back is "
        "as in B2.",
        [
            Figure(f"rank {rank}, M = {count:,}", score, reported.get((rank, count)))
            for rank, curve in curves.items()
            for count, score in curve.items()
        ],
        {
            "at full rank, read-back rises all the way to M = 2,048": rises(curves[width].values()),
            "the gain beyond M = 64 grows with the rank": rises(curve[2048] - curve[64] for curve in curves.values()),
        },
    )
