"""Where video comes from: files, frame folders, cameras, URLs and raw frames on a pipe."""

from __future__ import annotations

import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from mfnet.errors import InputError, first_line
from mfnet.media.folders import list_images
from mfnet.media.images import Pixels, check_size, read_image

_TURNS = {1: cv2.ROTATE_90_COUNTERCLOCKWISE, 2: cv2.ROTATE_180, 3: cv2.ROTATE_90_CLOCKWISE}
_TIMEOUT_SECONDS = 15


@dataclass(frozen=True)
class Picture:
    rgb: Pixels  # upright
    pts: int  # in the source's time base
    duration: int


class Source(ABC):
    """Yields pictures and, between them, audio packets."""

    rate: Fraction
    time_base: Fraction
    live = False
    aspect: Fraction | None = None  # of a pixel, upright
    audio: tuple[Any, ...] = ()
    problem: str | None = None  # why reading stopped short, once it has

    @abstractmethod
    def __iter__(self) -> Iterator[Picture | av.Packet[Any]]: ...

    def close(self) -> None:  # noqa: B027
        pass


class FolderSource(Source):
    def __init__(self, folder: Path, rate: Fraction) -> None:
        self._paths, self.rate, self.time_base = list_images(folder), rate, 1 / rate

    def __iter__(self) -> Iterator[Picture]:
        for index, path in enumerate(self._paths):
            try:
                yield Picture(read_image(path), index, 1)
            except InputError as error:
                self.problem = self.problem or f"left out a frame: {error}"


class RawSource(Source):
    """Packed rgb24 frames, as `ffmpeg -f rawvideo -pix_fmt rgb24 -` writes them."""

    def __init__(self, pipe: BinaryIO, size: str | None, rate: Fraction) -> None:
        if not (sides := re.fullmatch(r"([0-9]+)[xX]([0-9]+)", size or "")):
            raise InputError("raw frames on stdin need their size, as in --frame-size 1920x1080")
        check_size(int(sides[1]), int(sides[2]))
        self._pipe, self._shape = pipe, (int(sides[2]), int(sides[1]), 3)
        self.rate, self.time_base = rate, 1 / rate

    def __iter__(self) -> Iterator[Picture]:
        index, size = 0, int(np.prod(self._shape))
        while len(data := self._pipe.read(size)) == size:
            yield Picture(np.frombuffer(data, np.uint8).reshape(self._shape), index, 1)
            index += 1
        if data:
            self.problem = f"the input ended inside frame {index + 1}; is --frame-size right?"


def _fraction(value: av.AVRational) -> Fraction | None:
    """None for a value that FFmpeg left unset."""
    return Fraction(value.num, value.den) if value else None


class ContainerSource(Source):
    def __init__(self, name: str, rate: Fraction, format: str | None, *, is_file: bool) -> None:
        try:
            self._container = av.open(
                f"file:{name}" if is_file else name,
                format=format,
                timeout=None if is_file else _TIMEOUT_SECONDS,
            )
        except (av.FFmpegError, ValueError) as error:
            reason = getattr(error, "strerror", None) or first_line(error)
            raise InputError(f"cannot read {without_password(name)} as video: {reason}") from error
        video = self._container.streams.best("video")
        if not isinstance(video, av.VideoStream):
            raise InputError(f"{without_password(name)} holds no video")
        context = video.codec_context
        check_size(context.width or 1, context.height or 1)
        context.thread_type = "AUTO"
        self._video, self._reformatter = video, VideoReformatter()
        self.rate = _fraction(video.guessed_rate or video.average_rate) or rate
        self.time_base = _fraction(video.time_base) or 1 / self.rate
        self.audio = tuple(self._container.streams.audio)
        self.live = not is_file and self._container.duration is None
        self._last: Picture | None = None
        self._count = 0

    def _picture(self, frame: av.VideoFrame) -> Picture:
        rgb = self._reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        turns = round(frame.rotation / 90) % 4
        if aspect := _fraction(self._video.sample_aspect_ratio):
            self.aspect = 1 / aspect if turns % 2 else aspect
        pts, last = frame.pts, self._last
        if pts is None or (last and pts <= last.pts):  # a bare stream, or one that was spliced
            pts = last.pts + last.duration if last else 0
        duration = frame.duration or max(1, round(1 / self.rate / self.time_base))
        self._last = Picture(
            np.asarray(cv2.rotate(rgb, _TURNS[turns]) if turns else rgb), pts, duration
        )
        self._count += 1
        return self._last

    def _where(self) -> str:
        seconds = float(self._last.pts * self.time_base) if self._last else 0
        return f"after {self._count} frames, at {seconds:.2f} s"

    def _decode(self, packet: av.Packet[Any] | None) -> Iterator[Picture]:
        try:
            yield from map(self._picture, self._video.decode(packet))
        except av.EOFError:
            pass
        except av.FFmpegError:
            self.problem = self.problem or f"the video is damaged or truncated {self._where()}"

    def __iter__(self) -> Iterator[Picture | av.Packet[Any]]:
        packets, end = 0, 0.0
        try:
            for packet in self._container.demux(self._video, *self.audio):
                if not packet.size:
                    continue
                if packet.pts is not None and packet.time_base:
                    end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                if packet.stream is self._video:
                    packets += 1
                    yield from self._decode(packet)
                elif packet.dts is not None:
                    yield packet
        except av.FFmpegError:
            self.problem = "cut short"
        yield from self._decode(None)
        # Most containers just stop at a cut, so compare with the length that the header gives.
        promised = (self._container.duration or 0) / av.time_base
        short = (
            end
            and promised - end > max(0.25, 3 / float(self.rate))
            and packets != self._video.frames
        )
        if short or self.problem == "cut short":
            of = f" of {promised:.2f} s" if promised else ""
            self.problem = f"the video is truncated: it ended {self._where()}{of}"

    def close(self) -> None:
        self._container.close()


def without_password(name: str) -> str:
    return re.sub(r"://[^/]*@", "://", name).partition("?")[0] if "://" in name else name


def open_source(
    name: str, *, rate: Fraction, frame_size: str | None = None, format: str | None = None
) -> Source:
    """`rate` is for sources that have none of their own."""
    path = Path(name)
    if name == "-":
        # Not sys.stdin.buffer, whose lock a blocked reader would hold at exit.
        return RawSource(open(sys.stdin.fileno(), "rb", closefd=False), frame_size, rate)
    if name.startswith("/dev/video"):
        format = format or "v4l2"
    if "://" in name or (format and not path.is_file()):
        return ContainerSource(name, rate, format, is_file=False)
    if path.is_dir():
        return FolderSource(path, rate)
    if not path.exists():
        raise InputError(f"there is no file or folder at {name}")
    return ContainerSource(name, rate, format, is_file=True)
