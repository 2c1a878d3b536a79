"""What every source of video gives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av

from mfnet.media.images import Pixels


@dataclass(frozen=True, eq=False)
class Picture:
    pixels: av.VideoFrame | Pixels  # upright: as it was decoded, or HxWx3 RGB
    pts: int  # in the source's time base, and always rising
    duration: int

    @property
    def shape(self) -> tuple[int, int]:
        if isinstance(self.pixels, av.VideoFrame):
            return self.pixels.height, self.pixels.width
        return self.pixels.shape[0], self.pixels.shape[1]


@dataclass(frozen=True)
class Sound:
    """One packet of a sound track, on the pictures' clock, and what it decodes to."""

    track: int
    packet: av.Packet[Any]
    frames: list[av.AudioFrame]


@dataclass(frozen=True)
class Track:
    stream: av.AudioStream
    first: Sound | None  # None if it is silent at the start


class Source(ABC):
    """Yields pictures and, between them, sound. It can be read once.

    Its `tracks`, `start` and `aspect` are settled when it yields its first picture.
    """

    rate: Fraction
    time_base: Fraction
    start = Fraction(0)  # in seconds
    aspect: Fraction | None = None  # of a pixel, upright
    decoder: str | None = None
    live = False
    slack_seconds = 0.0  # how far a live source may be kept waiting
    gaps = 0  # how often a live source's pictures broke off
    problem: str | None = None  # why pictures are missing or damaged, once they are

    def __init__(self) -> None:
        self.tracks: dict[int, Track] = {}  # by their number, from 1
        self.notes: list[str] = []

    def note(self, track: int | None, text: str) -> None:
        """Something that the user should hear, once, though no picture is lost."""
        text = f"sound track {track} {text}" if track else text
        if text not in self.notes:
            self.notes.append(text)

    @abstractmethod
    def __iter__(self) -> Iterator[Picture | Sound]: ...

    def interrupt(self) -> None:  # noqa: B027
        """Give up any wait as soon as possible. Unlike `close`, any thread may call it."""

    def close(self) -> None:  # noqa: B027
        pass
