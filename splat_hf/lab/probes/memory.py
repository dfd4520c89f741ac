"""The report's probes of writing pairs into cells and reading them back: B5, B6, B8 and B9.

Each draws keys and values afresh and fits nothing. Shapes: N pairs, D width, M codebooks, K anchors.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from ...ops.position import rotary_frequencies, rotate, window_shares
from .result import Figure, Finding
from .tools import TEMPERATURE, codes_of, directions, mean_cosine, rises

WIDTH = 64


def _read(written: Tensor, values: Tensor, reading: Tensor) -> Tensor:
    """Write values [..., N, D] under codes [..., N, K, M], and read. A cosine needs no division by the mass."""
    return reading.flatten(-2) @ (written.flatten(-2).mT @ values)


def _found(reads: Tensor, values: Tensor) -> Tensor:
    """Whether each read is nearer its own value than any other, bool [N]."""
    nearest = torch.cat([(part @ values.T).argmax(dim=-1) for part in reads.split(1024)])
    return (nearest == torch.arange(len(values))) & reads.any(dim=-1)


def _windows(positions: Tensor, length: int, count: int, overlap: float) -> Tensor:
    """[N, 1, M]: the bidirectional block's Gaussian windows, or with no overlap hard tiles."""
    if not overlap:
        return one_hot(positions * count // length, count).unsqueeze(1).float()
    width = torch.tensor(overlap * max(length / count, 1))
    return window_shares(positions.float(), torch.linspace(0, length - 1, count), width).unsqueeze(1)


def storage() -> Finding:
    sizes, reported = (8, 16, 32, 128), {8: 4, 16: 8, 32: 16, 128: 32}
    whole = {size: _pairs_held(1, size) for size in sizes}
    split = {size: _pairs_held(size // 4, 4) for size in sizes}
    softer = {"one codebook": _pairs_held(1, 128, 0.2), "codebooks of 4": _pairs_held(32, 4, 0.2)}
    return Finding(
        "Storage ignores the partition",
        "Random pairs of width 32 are written, and read with keys that are 5% off. A memory holds the most pairs whose "
        "reads keep a mean cosine of 0.7 to their values, over 100 draws. The anchors form one codebook, or codebooks "
        "of 4.",
        [
            Figure(f"pairs in {size} anchors, {name}", held[size], reported[size])
            for size in sizes
            for name, held in (("one codebook", whole), ("codebooks of 4", split))
        ]
        + [Figure(f"pairs in 128 anchors, {name}, at temperature 0.2", held) for name, held in softer.items()],
        {
            "storage rises with the anchors": rises(whole.values()) and rises(split.values()),
            "and less than in proportion beyond 32": max(whole[128] / whole[32], split[128] / split[32]) < 4,
            "the partition changes it by at most a quarter": all(
                abs(split[size] - whole[size]) <= whole[size] / 4 for size in sizes
            ),
        },
    )


def _pairs_held(codebooks: int, size: int, temperature: float = TEMPERATURE, draws: int = 100, most: int = 160) -> int:
    keys, values = directions(2, draws, most, 32)
    noisy, anchors = keys + 0.05 * directions(*keys.shape), directions(draws, codebooks, size, 32)
    written, reading = (
        torch.stack([codes_of(*draw, temperature) for draw in zip(x, anchors, strict=True)]) for x in (keys, noisy)
    )
    for count in range(1, most + 1):
        if mean_cosine(_read(written[:, :count], values[:, :count], reading[:, :count]), values[:, :count]) < 0.7:
            return count - 1
    return most


def overlap() -> Finding:
    length, count, spacing = 2048, 512, 4
    keys, values = directions(2, length, WIDTH)
    code, here = codes_of(keys, directions(count, 8, WIDTH)), torch.arange(length)
    inside, edge, chain = {}, {}, {}
    for ratio in (0.0, 1.0, 2.0):
        written = code * _windows(here, length, count, ratio)
        onward = _read(written, values, code * _windows((here + spacing).clamp_max(length - 1), length, count, ratio))
        inside[ratio] = mean_cosine(_read(written, values, written), values)
        edge[ratio] = mean_cosine(onward[:-spacing], values[:-spacing])
        links = _found(onward, values)[:-spacing]
        chain[ratio] = spacing * links.sum().item() / ((~links).sum().item() + spacing)
    return Finding(
        "Overlap and long chains",
        f"{length:,} random pairs of width {WIDTH}, one a position, in {count} windows of 8 anchors. Solidity is the "
        "cosine of a read to its value, from the pair's own position or, across an edge, from one window further on. A "
        "chain crosses edge after edge until a read's nearest value is wrong. The report defines none of these.",
        [
            *(Figure(f"solidity inside, σ = {ratio:g} spacings", value) for ratio, value in inside.items()),
            *(Figure(f"solidity at an edge, σ = {r:g}", edge[r], f) for r, f in ((0, 0.0), (1, 0.41), (2, 0.85))),
            *(Figure(f"positions chained, σ = {r:g}", chain[r], f) for r, f in ((0, None), (1, 800), (2, 1600))),
        ],
        {
            "hard tiles carry nothing across an edge (they share no cell)": abs(edge[0]) < 0.05 < inside[0],
            "edges grow more solid with overlap": rises(edge.values()),
            "chains grow longer with overlap": rises(chain.values()),
        },
    )


def sharding() -> Finding:
    def recall(
        length: int, count: int, size: int, windows: bool = True, temperature: float = TEMPERATURE, keyed: bool = True
    ) -> tuple[float, float]:
        keys, values = directions(2, length, WIDTH)
        keys = keys if keyed else keys[:1].expand_as(keys)
        code = codes_of(keys, directions(count, size, WIDTH), temperature)
        if windows:
            code *= _windows(torch.arange(length), length, count, 1.5)
        reads = _read(code, values, code)
        return mean_cosine(reads, values), _found(reads, values).float().mean().item()

    rows = {
        "2,048 pairs, 1 × 2,048": (recall(2048, 1, 2048, windows=False), (0.204, 0.042)),
        "2,048 pairs, 512 × 4": (recall(2048, 512, 4), (0.657, 0.944)),
        "2,048 pairs, 2,048 × 4": (recall(2048, 2048, 4), (0.893, 0.9995)),
        "8,192 pairs, 1 × 2,048": (recall(8192, 1, 2048, windows=False), (0.103, 0.0015)),
        "8,192 pairs, 2,048 × 4": (recall(8192, 2048, 4), (0.66, 0.934)),
    }
    controls = {
        "2,048 × 4 with no windows": recall(2048, 2048, 4, windows=False),
        "2,048 × 4, one key for all pairs": recall(2048, 2048, 4, keyed=False),
        "2,048 × 1, the stated 4,096 cells": recall(2048, 2048, 1),
        "1 × 2,048 at temperature 0.03": recall(2048, 1, 2048, windows=False, temperature=0.03),
    }
    top = [ours[1] for ours, _ in rows.values()]
    return Finding(
        "Many small codebooks against one",
        f"Random pairs of width {WIDTH}, in codebooks × anchors. Small codebooks own Gaussian windows of σ = 1.5 "
        "spacings, and each pair is read from the position where it was written. An anchor is two cells, so 2,048 × 4 "
        "has four times the 4,096 that the report states. Controls have 2,048 pairs.",
        [
            *(
                Figure(f"{measure}, {name}", ours[index], reported[index])
                for index, measure in enumerate(("cosine", "top-1"))
                for name, (ours, reported) in rows.items()
            ),
            *(Figure(f"top-1, {name}", ours[1]) for name, ours in controls.items()),
        ],
        {"top-1 rises with the number of codebooks": rises(top[:3]) and rises(top[3:])},
    )


def rotary() -> Finding:
    length, draws, anchors = 128, 50, directions(64, 8, WIDTH)
    keys, values = directions(2, draws, length, WIDTH)
    here = torch.arange(length).expand(draws, -1)
    elsewhere = (here + torch.randint(1, length, here.shape)) % length
    frequencies = rotary_frequencies(WIDTH, 10000.0, keys.device, keys.dtype)

    def code(x: Tensor) -> Tensor:
        return codes_of(x.flatten(0, 1), anchors).unflatten(0, (draws, length))

    def turned(positions: Tensor) -> Tensor:
        return code(rotate(keys, positions.unsqueeze(-1) * frequencies))

    def windowed(positions: Tensor) -> Tensor:
        return code(keys) * _windows(positions.flatten(), length, len(anchors), 1.5).unflatten(0, (draws, length))

    written = turned(here)
    shifted = {shift: mean_cosine(_read(written, values, turned(here + shift)), values) for shift in (0, 4, 16, 64)}
    across = mean_cosine(_read(written, values, turned(elsewhere)), values)
    local = mean_cosine(_read(windowed(here), values, windowed(elsewhere)), values)
    apart = mean_cosine(written.flatten(2), turned(here + 32).flatten(2))
    before, after = (normalize(_read(x, values, x), dim=-1) for x in (written, turned(here + 8)))
    return Finding(
        "Rotary addresses",
        f"{length} random pairs of width {WIDTH}, one a position, in 64 codebooks of 8 anchors, over {draws} draws. "
        "Recall is the cosine of a read to its value. Across positions, a key is read from a random other position.",
        [
            Figure("recall across positions, rotary", across, 0.548),
            Figure("recall across positions, windows (report: about 0)", local),
            *(Figure(f"recall at offset {s}", value, {0: 0.64, 64: 0.31}.get(s)) for s, value in shifted.items()),
            Figure("cosine of one key's codes, 32 positions apart", apart, 0.577),
            Figure("change in the reads when all positions move by 8", (after - before).norm(dim=-1).mean().item()),
        ],
        {
            "rotary addresses carry more across positions than windows": across > local,
            "recall fades with the offset, and does not vanish": rises([0.05, *reversed(shifted.values())]),
        },
    )
