"""Finding a user's clips, and holding one in memory so that decoding is not timed."""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mfnet.errors import InputError
from mfnet.media.folders import Sample, find_samples, natural_order, pair_folders
from mfnet.media.images import Pixels, Truth

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mts", ".m2ts", ".ts", ".mpg", ".wmv"}
)
MOST_FRAMES, _MOST_PIXELS = 120, 400_000_000  # of a clip; the second is 48 frames of 4K
NOISE_LEVELS = 3  # the deviation of a still camera's noise


@dataclass(frozen=True)
class Clip:
    frames: list[Pixels]
    truths: list[Truth] | None

    def as_still_camera(self) -> "Clip":
        """The middle frame throughout, with new sensor noise each time."""
        count, rng = len(self.frames), np.random.default_rng(0)
        rgb = self.frames[count // 2]
        noises = (NOISE_LEVELS * rng.standard_normal(rgb.shape, np.float32) for _ in range(count))
        frames = [(rgb + noise).round().clip(0, 255).astype(np.uint8) for noise in noises]
        return Clip(frames, self.truths and [self.truths[count // 2]] * count)


def _video_frames(path: Path) -> Iterator[tuple[Pixels, None]]:
    from mfnet.media.video.inputs import open_source
    from mfnet.media.video.source import Picture

    with closing(open_source(str(path))) as source:
        for item in source:
            if isinstance(item, Picture):
                pixels: Any = item.pixels
                is_rgb = isinstance(pixels, np.ndarray)
                yield pixels if is_rgb else pixels.to_ndarray(format="rgb24"), None


def _start_of(frames: Iterable[tuple[Pixels, Truth | None]]) -> Clip:
    kept, truths, pixels = [], [], 0
    for rgb, truth in itertools.islice(frames, MOST_FRAMES):
        kept.append(rgb)
        truths += [] if truth is None else [truth]
        if (pixels := pixels + math.prod(rgb.shape[:2])) >= _MOST_PIXELS:
            break
    return Clip(kept, truths or None)


@dataclass(frozen=True)
class ClipFiles:
    path: Path
    samples: list[Sample] | None = None  # None for a video

    def read(self) -> Clip:
        if self.samples is None:
            clip = _start_of(_video_frames(self.path))
        else:
            clip = _start_of(sample.read() for sample in self.samples)
        if len(clip.frames) < 2:
            raise InputError(f"{self.path} has fewer than two frames; leave it out")
        return clip


def _davis_clips(frames: Path, masks: Path) -> Iterator[ClipFiles]:
    """DAVIS keeps every clip's frames in one tree, and their masks in another."""
    for folder in sorted({path.parent for path in frames.rglob("*.jpg")}, key=natural_order):
        pairs = pair_folders(folder, masks / folder.relative_to(frames))
        yield ClipFiles(folder, [Sample(*pair) for pair in pairs])


def _clips_under(path: Path) -> Iterator[ClipFiles]:
    if not path.is_dir():
        yield from [ClipFiles(path)] if path.suffix.lower() in VIDEO_SUFFIXES else []
        return
    if any(path.glob("JPEGImages/*/")) and (path / "Annotations").is_dir():
        yield from _davis_clips(path / "JPEGImages", path / "Annotations")
        return
    pictures: list[Sample] = []
    with suppress(InputError):  # there are none
        pictures = find_samples(path, labels=False)
    if len(pictures) > 1:
        yield ClipFiles(path, samples := find_samples(path))
        if samples[0].mask:
            return
    taken = {sample.image.parent for sample in pictures}
    for child in sorted(set(path.iterdir()) - taken, key=natural_order):
        if not child.name.startswith("."):
            yield from _clips_under(child)


def find_clips(path: Path) -> list[ClipFiles]:
    """A video, or every video and folder of frames at or under `path`."""
    found = [ClipFiles(path)] if path.is_file() else list(_clips_under(path))
    if not found:
        raise InputError(f"there is no video and no folder of frames at {path}")
    return found
