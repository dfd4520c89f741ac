"""Images and audio, from files, folders or a data set's column."""

import io
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec
import numpy as np

from .sources import open_source
from .tokens import interleave

SUFFIXES = {
    "images": (".jpg", ".jpeg", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
    "audio": (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff"),
}
SHORTEST_SECONDS = 0.1  # a convolutional front end gives next to no frame for less
MOST_SAMPLES = 2**28  # of one clip as it is stored, over all its channels


class Media:
    """Re-iterable upright RGB images, or mono float32 clips, in one shuffled order: folders are often sorted by class.

    Args:
        sources: files, folders or Hub data sets, which take turns. The header of every local file is checked at once.
        kind: "images" or "audio".
        sampling_rate: of the clips.
        seconds: the longest clip. A longer recording gives several.
    """

    def __init__(
        self,
        sources: Sequence[str | Path],
        kind: str,
        *,
        column: str | None = None,
        split: str | None = None,
        seed: int = 0,
        sampling_rate: int = 16_000,
        seconds: float = 30.0,
    ) -> None:
        self.kind, self.sampling_rate, self.seconds = kind, sampling_rate, seconds
        self.source = " + ".join(map(str, sources))
        self.parts: list[tuple[str, Any]] = []
        for name in map(str, sources):
            found = open_source(name, split or "train", True, SUFFIXES[kind])
            if not isinstance(found[0], Path):
                self.parts.append((name, self._column(found[0], name, column).shuffle(seed=seed)))
                continue
            if column:
                raise ValueError(f"{name} holds files, and so has no column {column!r}.")
            places = [(path, start) for path in found for start in self._starts(path, path)]
            random.Random(seed).shuffle(places)
            self.parts.append((name, places))

    def __iter__(self) -> Iterator[Any]:
        return interleave(self._read(name, part) for name, part in self.parts)

    def _column(self, dataset: Any, name: str, column: str | None) -> Any:
        """The data set's one column of this kind, left undecoded: `datasets` would need FFmpeg for audio."""
        import datasets

        feature = datasets.Image if self.kind == "images" else datasets.Audio
        columns = [key for key, kind in (dataset.features or {}).items() if isinstance(kind, feature)]
        if column not in columns and (column or len(columns) != 1):
            raise ValueError(f"Choose a column of {self.kind} in {name} with `column`. It has: {columns or 'none'}.")
        column = column or columns[0]
        return dataset.select_columns(column).cast_column(column, feature(decode=False))

    def _read(self, name: str, part: Any) -> Iterator[Any]:
        if isinstance(part, list):
            yield from (self._decode(path, path, start) for path, start in part)
            return
        for number, row in enumerate(part, 1):
            if cell := next(iter(row.values())):
                where = f"{name}, {cell['path'] or f'shuffled row {number}'}"
                with io.BytesIO(cell["bytes"]) if cell["bytes"] else fsspec.open(cell["path"]) as file:
                    yield from (self._decode(file, where, start) for start in self._starts(file, where))

    def _starts(self, file: Any, where: Any) -> range:
        """The first frame of each clip of a recording. An image is one piece."""
        with self._opened(file, where) as opened:
            if self.kind == "images":
                return range(1)
            clip = max(int(self.seconds * opened.samplerate), 1)
            if clip * opened.channels > MOST_SAMPLES:
                raise ValueError(f"{opened.channels} channel(s) at {opened.samplerate:,} Hz are beyond the limit")
            return range(0, opened.frames - int(SHORTEST_SECONDS * opened.samplerate), clip)

    def _decode(self, file: Any, where: Any, start: int) -> Any:
        from scipy.signal import resample_poly
        from transformers.image_utils import load_image

        with self._opened(file, where) as opened:
            if self.kind == "images":
                return load_image(opened)  # as a pipeline will read the user's images
            opened.seek(start)
            samples = opened.read(max(int(self.seconds * opened.samplerate), 1), "float32", always_2d=True).mean(axis=1)
            if not len(samples) or not np.isfinite(samples).all():
                raise ValueError("its samples are missing or not finite")
            clip = resample_poly(samples, self.sampling_rate, opened.samplerate)
            return clip[: int(self.seconds * self.sampling_rate)].astype(np.float32)

    @contextmanager
    def _opened(self, file: Any, where: Any) -> Iterator[Any]:
        if self.kind == "images":
            from PIL.Image import open as opener
        else:
            from soundfile import SoundFile as opener  # type: ignore[no-redef]
        try:
            if not isinstance(file, Path):
                file.seek(0)
            with opener(file) as opened:
                yield opened
        except Exception as error:  # each decoder has errors of its own
            raise ValueError(f"Cannot read {where} as {self.kind}: {error}") from None
