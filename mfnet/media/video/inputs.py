"""Where video comes from: files, frame folders, cameras, URLs and raw frames on a pipe."""

import re
import sys
from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np

from mfnet.errors import InputError
from mfnet.media.folders import list_images
from mfnet.media.images import check_size, read_image
from mfnet.media.video.codecs import nvdec
from mfnet.media.video.container import Container, ContainerSource, reason, without_password
from mfnet.media.video.live import LiveSource
from mfnet.media.video.source import Picture, Source

STALL_SECONDS = 15  # longer than an HLS segment


class FolderSource(Source):
    def __init__(self, folder: Path, rate: Fraction) -> None:
        super().__init__()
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
        super().__init__()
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


def _connect(name: str, format: str | None, gpu: int | None, *, is_file: bool) -> Container:
    try:
        return av.open(
            f"file:{name}" if is_file else name,
            format=format,
            # Firewalls drop RTSP's UDP packets in silence. A camera without TCP still gets UDP.
            container_options={"rtsp_flags": "prefer_tcp"} if name.startswith("rtsp") else None,
            timeout=None if is_file else STALL_SECONDS,
            hwaccel=nvdec(gpu),
        )
    except (av.FFmpegError, ValueError) as error:
        cause = "it does not answer" if isinstance(error, av.ExitError) else reason(error)
        raise InputError(f"cannot read {without_password(name)} as video: {cause}") from error


def _has_an_end(container: Container) -> bool:
    """A playlist's size is that of its own text."""
    is_list = container.format.name in ("hls", "dash", "sdp")
    return bool(container.duration or (not is_list and (container.size or 0) > 0))


def open_source(
    name: str,
    *,
    rate: Fraction = Fraction(30),
    frame_size: str | None = None,
    format: str | None = None,
    gpu: int | None = None,
    reconnect_seconds: float = 0,
) -> Source:
    """`rate` is for sources that have none of their own, and `gpu` is the one to decode on."""
    path = Path(name)
    if name == "-":
        # Not sys.stdin.buffer, whose lock a blocked reader would hold at exit.
        return RawSource(open(sys.stdin.fileno(), "rb", closefd=False), frame_size, rate)
    if name.startswith("/dev/video"):
        format = format or "v4l2"
    is_device = bool(format) and not path.is_file()
    is_file = not is_device and "://" not in name
    if is_file and path.is_dir():
        return FolderSource(path, rate)
    if is_file and not path.exists():
        raise InputError(f"there is no file or folder at {name}")
    connect = partial(_connect, name, format, gpu, is_file=is_file)
    container, shown = connect(), without_password(name)
    try:
        if is_file or _has_an_end(container):
            return ContainerSource(container, shown, rate)
        return LiveSource(container, connect, shown, rate, reconnect_seconds)
    except InputError:
        container.close()
        raise
