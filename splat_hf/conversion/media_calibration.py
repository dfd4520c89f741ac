"""Calibration on images or audio."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from ..data.media import Media
from ..data.tokens import batched
from ..modeling.hosts.families import input_kind
from .inputs import HELD_OUT_SEQUENCES, LEAST_SEQUENCES, SHUFFLED, Batch, Calibration
from .recipe import Recipe

MEDIA_INPUTS = ("pixel_values", "input_values", "input_features")
FIRST_CLIPS = 64  # the longest of these is held out
CLIP_SECONDS = 10  # unless the model takes one length only


def media_calibration(sources: Sequence[str], host: PreTrainedConfig, processor: Any, recipe: Recipe) -> Calibration:
    """No batch has padding: clips are cut to the shortest in their batch. Those that fit the window are passed over."""
    kind, near = input_kind(host), recipe.near_tokens(host)
    processor = getattr(processor, "image_processor" if kind == "images" else "feature_extractor", processor)
    rate = {"sampling_rate": processor.sampling_rate} if kind == "audio" else {}
    seconds = getattr(processor, "chunk_length", CLIP_SECONDS)
    media = Media(sources, kind, column=recipe.column, split=recipe.split, seed=recipe.seed, seconds=seconds, **rate)

    def encode(item: Any) -> tuple[str, Tensor]:
        features = processor(item, return_tensors="pt", **rate)
        return next((name, features[name][0]) for name in MEDIA_INPUTS if name in features)

    def stacked(items: Sequence[tuple[str, Tensor]]) -> Batch:
        least = tuple(slice(min(sizes)) for sizes in zip(*(x.shape for _, x in items), strict=True))
        return {items[0][0]: torch.stack([x[least] for _, x in items])}

    first = list(itertools.islice(media, FIRST_CLIPS if kind == "audio" else LEAST_SEQUENCES))
    if len(first) < LEAST_SEQUENCES:
        items = "images" if kind == "images" else "clips"
        raise ValueError(f"{media.source} is too short: conversion needs at least {LEAST_SEQUENCES} {items}.")
    # The report reads the longest held-out clip, which must reach beyond the window.
    last = max(range(HELD_OUT_SEQUENCES - 1, len(first)), key=lambda index: len(first[index]) if kind == "audio" else 0)
    held = [*range(HELD_OUT_SEQUENCES - 1), last]

    def batches(tokens: int, seed: int) -> Iterator[Batch]:
        generator, tokens_per_number = random.Random(seed), calibration.length / longest[1].numel()
        while True:
            rest = (item for index, item in enumerate(media) if index not in held)
            inputs = map(encode, _half_filled(rest, processor.n_samples) if hasattr(processor, "n_samples") else rest)
            items: list[tuple[str, Tensor]] = []
            for items in batched((x for x in inputs if x[1].numel() * tokens_per_number > near + 1), SHUFFLED):
                generator.shuffle(items)
                items.sort(key=lambda item: item[1].numel())  # clips of about one length go together
                groups = list(batched(items, max(tokens // calibration.length, 1)))
                yield from map(stacked, generator.sample(groups, len(groups)))
            if not items:
                raise ValueError(f"Only held-out clips of {media.source} reach beyond the window. Give longer clips.")

    held_out = [encode(first[index]) for index in held]
    longest = max(held_out, key=lambda item: item[1].numel())
    calibration = Calibration(batches, [stacked([x for x in held_out if x[1].shape == longest[1].shape])], processor, 0)
    return calibration


def _half_filled(clips: Iterable[Any], samples: int) -> Iterator[Any]:
    """A long recording fills a model that pads clips to `samples`. So every other clip runs on into earlier ones."""
    recent = numpy.zeros(0, numpy.float32)
    for index, clip in enumerate(clips):
        recent = numpy.concatenate([clip, recent])[:samples]
        yield recent if index % 2 else clip
