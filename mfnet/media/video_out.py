"""Where video goes: a container with the source's timestamps and audio, or raw frames."""

from __future__ import annotations

from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from mfnet.errors import InputError
from mfnet.media.images import Pixels
from mfnet.media.render import Render
from mfnet.media.video_in import Picture, Source

# The codec for pictures, and the codec and pixel format with alpha, of each container.
_CONTAINERS = {
    ".mp4": ("libx264", None),
    ".mkv": ("libx264", ("ffv1", "bgra")),
    ".mov": ("libx264", ("prores_ks", "yuva444p10le")),
    ".webm": ("libvpx-vp9", ("libvpx-vp9", "yuva420p")),
}
_BT709 = 1


def check_output(path: Path, kind: Render) -> None:
    if path.suffix.lower() not in _CONTAINERS:
        raise InputError(f"cannot write {path}; accepted endings: {', '.join(_CONTAINERS)}")
    if kind == "cutout" and not _CONTAINERS[path.suffix.lower()][1]:
        raise InputError(f"{path.suffix} has no alpha for a cut-out; write .mov, .mkv or .webm")
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the name of a file")


class RawSink:
    def __init__(self, pipe: BinaryIO) -> None:
        self._pipe = pipe

    def picture(self, pixels: Pixels, timing: Picture) -> None:
        self._pipe.write(np.ascontiguousarray(pixels).data)
        self._pipe.flush()

    def audio(self, packet: av.Packet[Any]) -> None:
        pass

    def close(self) -> None:
        pass


class ContainerSink:
    def __init__(self, path: Path, source: Source, kind: Render, preset: str, crf: int) -> None:
        self._container = av.open(f"file:{path}", "w")
        self._source, self._kind, self._reformatter = source, kind, VideoReformatter()
        codec, with_alpha = _CONTAINERS[path.suffix.lower()]
        self._codec, self._format = with_alpha if kind == "cutout" and with_alpha else (codec, "")
        self._options = {
            "libx264": {"preset": preset, "crf": str(crf)},
            "libvpx-vp9": {"crf": str(crf + 10), "b": "0", "deadline": "realtime", "cpu-used": "6"},
        }.get(self._codec, {})
        self._video: Any = None
        self._tracks: dict[int, Any] = {}
        self._converted: set[int] = set()
        self._early: list[av.Packet[Any]] = []  # audio from before the first picture
        self._durations: dict[int, int] = {}

    def _begin(self, height: int, width: int) -> None:
        source = self._source
        video: Any = self._container.add_stream(self._codec, source.rate, self._options)
        context = video.codec_context
        # 4:2:0 H.264 has no odd sizes.
        context.pix_fmt = self._format or ("yuv444p" if height % 2 or width % 2 else "yuv420p")
        context.width, context.height = width, height
        video.time_base = context.time_base = source.time_base
        context.thread_type = "AUTO"
        context.sample_aspect_ratio = source.aspect or Fraction(1)
        # Masks keep all 256 levels.
        self._range = ColorRange.JPEG if self._kind == "mask" else ColorRange.MPEG
        if context.pix_fmt != "bgra":
            context.colorspace, context.color_range = _BT709, self._range
        self._video = video
        for track in source.audio:
            if track.codec_context.codec.canonical_name in self._container.supported_codecs:
                self._tracks[track.index] = self._container.add_stream_from_template(track)
            else:
                codec = "libopus" if self._codec == "libvpx-vp9" else "aac"
                layout = "mono" if track.codec_context.channels == 1 else "stereo"
                self._tracks[track.index] = self._container.add_stream(codec, 48000, layout=layout)
                self._converted.add(track.index)
        for packet in self._early:
            self.audio(packet)
        self._early.clear()

    def _encode(self, frame: av.VideoFrame | None) -> None:
        for packet in self._video.encode(frame):
            packet.duration = self._durations.pop(packet.pts, 0)
            self._container.mux(packet)

    def picture(self, pixels: Pixels, timing: Picture) -> None:
        if self._video is None:
            self._begin(*pixels.shape[:2])
        layout = {"overlay": "rgb24", "mask": "gray", "cutout": "rgba"}[self._kind]
        frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels), layout)
        frame.color_range = ColorRange.JPEG
        context = self._video.codec_context
        frame = self._reformatter.reformat(
            frame,
            context.width,
            context.height,
            context.pix_fmt,
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=self._range,
            threads=1,
        )
        frame.pts, frame.time_base = timing.pts, self._source.time_base
        self._durations[timing.pts] = timing.duration
        self._encode(frame)

    def audio(self, packet: av.Packet[Any]) -> None:
        if self._video is None:
            self._early.append(packet)
        elif (index := packet.stream_index) in self._converted:
            for frame in packet.decode():
                self._container.mux(self._tracks[index].encode(frame))
        else:
            packet.stream = self._tracks[index]
            self._container.mux(packet)

    def close(self) -> None:
        with self._container:
            if self._video is not None:
                self._encode(None)
            for index in self._converted:
                self._container.mux(self._tracks[index].encode(None))
