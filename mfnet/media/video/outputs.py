"""Where video goes: a container with the source's timestamps and sound, or raw frames."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import av
import numpy as np
from av.video.frame import PictureType

from mfnet.errors import InputError
from mfnet.media.render import Render
from mfnet.media.video.codecs import Encoding, h264_encoder
from mfnet.media.video.drawing import Mask, Painter
from mfnet.media.video.planes import copy_colour_tags
from mfnet.media.video.sound import SoundTrack
from mfnet.media.video.source import Picture, Sound, Source

# The codec and pixel format with alpha, of each container.
_WITH_ALPHA = {
    ".mp4": None,
    ".mkv": ("ffv1", "bgra"),
    ".mov": ("prores_ks", "yuva444p10le"),
    ".webm": ("libvpx-vp9", "yuva420p"),
}
# A process that is killed leaves a file that plays, since each second goes to the disk whole.
# MP4's fragments are given an ordinary index when the file is closed.
_EACH_SECOND = {"flush_packets": "1", "max_interleave_delta": "1000000"}
_MATROSKA = _EACH_SECOND | {"cluster_time_limit": "1000"}
_MP4 = _EACH_SECOND | {
    "movflags": "hybrid_fragmented+delay_moov",
    "frag_duration": "1000000",
    "use_editlist": "1",
}


def check_output(path: Path, kind: Render) -> None:
    if path.suffix.lower() not in _WITH_ALPHA:
        raise InputError(f"cannot write {path}; accepted endings: {', '.join(_WITH_ALPHA)}")
    if kind == "cutout" and not _WITH_ALPHA[path.suffix.lower()]:
        raise InputError(f"{path.suffix} has no alpha for a cut-out; write .mov, .mkv or .webm")
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the name of a file")


class RawSink:
    encoder = None

    def __init__(self, pipe: BinaryIO, first: Picture, kind: Render) -> None:
        self._pipe, self._painter = pipe, Painter(first, kind)

    def picture(self, picture: Picture, mask: Mask) -> None:
        self._pipe.write(np.ascontiguousarray(self._painter.array(picture, mask)).data)
        self._pipe.flush()

    def prepare(self, sound: Sound) -> None:
        """Raw frames have no sound."""

    def close(self) -> None:
        pass


def _codec_for(
    suffix: str, kind: Render, shape: tuple[int, int], encoding: Encoding
) -> tuple[str, str]:
    """The encoder and its pixel format."""
    if kind == "cutout" and (with_alpha := _WITH_ALPHA[suffix]):
        return with_alpha
    format = "yuv444p" if shape[0] % 2 or shape[1] % 2 else "yuv420p"  # which has no odd sizes
    return "libvpx-vp9" if suffix == ".webm" else h264_encoder(encoding, shape, format), format


class ContainerSink:
    """Make it while `source` is paused at its `first` picture, which settles size and colours."""

    def __init__(
        self, path: Path, source: Source, first: Picture, kind: Render, encoding: Encoding
    ) -> None:
        suffix = path.suffix.lower()
        options = _MP4 if suffix in (".mp4", ".mov") else _MATROSKA
        self._container = av.open(f"file:{path}", "w", container_options=options)
        self._painter, self._time_base = Painter(first, kind), source.time_base
        self._durations: dict[int, int] = {}
        self.encoder, self._format = _codec_for(suffix, kind, first.shape, encoding)
        self._video = self._add_video(source, encoding)
        self._tracks = {
            number: SoundTrack(self._container, track, source.start, partial(source.note, number))
            for number, track in source.tracks.items()
        }
        self._container.start_encoding()
        # Fragmenting turns off the filter that takes a broadcast's AAC out of its ADTS frames.
        self._container.flags |= av.container.Flags.auto_bsf.value
        for sound in self._tracks.values():
            sound.mux(sound.opening)

    def _add_video(self, source: Source, encoding: Encoding) -> Any:
        options = encoding.options(self.encoder)
        video: Any = self._container.add_stream(self.encoder, source.rate, options)
        context = video.codec_context
        context.pix_fmt = self._format
        context.height, context.width = self._painter.shape
        video.time_base = context.time_base = source.time_base
        context.thread_type = "AUTO"
        context.sample_aspect_ratio = source.aspect or Fraction(1)
        if self._format != "bgra":
            copy_colour_tags(self._painter.tags, context)
        return video

    def _encode(self, frame: av.VideoFrame | None) -> None:
        for packet in self._video.encode(frame):
            packet.duration = self._durations.pop(packet.pts, 0)
            self._container.mux(packet)

    def picture(self, picture: Picture, mask: Mask) -> None:
        frame = self._painter.frame(picture, mask, self._format)
        frame.pts, frame.time_base = picture.pts, self._time_base
        frame.pict_type = PictureType.NONE  # or the encoder would follow the source's choices
        self._durations[picture.pts] = picture.duration
        self._encode(frame)

    def prepare(self, sound: Sound) -> Callable[[], None] | None:
        """Compress `sound`, in the reader's thread. The result writes it, when its turn comes."""
        track = self._tracks.get(sound.track)
        return partial(track.mux, track.packets(sound)) if track else None

    def close(self) -> None:
        with self._container:
            self._encode(None)
            for track in self._tracks.values():
                track.finish()
