"""A sound track on its way out: copied if the container takes it, and converted if not."""

from __future__ import annotations

import io
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import av
import numpy as np

from mfnet.media.video.clock import seconds
from mfnet.media.video.source import Sound, Track

Packets = list["av.Packet[Any]"]
_RATE = 48_000  # which AAC and Opus both take
_PAUSE_SAMPLES = _RATE // 10  # stamps that are further off than this are not rounding


def _can_copy(track: Track, format: str) -> bool:
    """Muxers list codecs that they then refuse, so try it. A track that is silent at the start
    has no packet to try, and would hold back an MP4's first fragment."""
    if track.first is None:
        return False
    packet = av.Packet(bytes(track.first.packet))
    packet.pts = packet.dts = 0
    packet.time_base, packet.duration = track.first.packet.time_base, track.first.packet.duration
    try:
        with av.open(io.BytesIO(), "w", format) as trial:
            packet.stream = trial.add_stream_from_template(track.stream)
            trial.mux(packet)
    except (av.FFmpegError, ValueError):
        return False
    return True


class SoundTrack:
    """`packets` may run in another thread than `mux`. Sound that fails is noted, never raised."""

    def __init__(
        self,
        container: av.container.OutputContainer,
        track: Track,
        start: Fraction,
        note: Callable[[str], None],
    ) -> None:
        self._container, self._note = container, note
        self._last_dts: int | None = None
        # Matroska's milliseconds are longer than some codecs' packets, so it lets stamps repeat.
        self._least_step = 0 if container.format.flags & av.format.Flags.ts_nonstrict.value else 1
        self.opening: Packets = []
        self._copied = _can_copy(track, container.format.name)
        if self._copied:
            self._stream: Any = container.add_stream_from_template(track.stream)
            return
        codec = "libopus" if container.format.name == "webm" else "aac"
        self._layout = "mono" if track.stream.codec_context.channels == 1 else "stereo"
        self._stream = container.add_stream(codec, _RATE, layout=self._layout)
        self._stream.codec_context.open()
        self._resampler: tuple[object, av.AudioResampler] | None = None
        self._samples = round(start * _RATE)  # where the next sample goes
        original = track.stream.codec_context.codec.canonical_name
        note(f"is converted from {original} to {codec.removeprefix('lib')}")
        if track.first is None:  # a few whole frames, since the encoder holds some back
            zeros = np.zeros((1, 4 * self._stream.codec_context.frame_size), np.int16)
            silence = av.AudioFrame.from_ndarray(zeros, layout="mono")
            silence.sample_rate = _RATE
            self.opening = self._encode(silence)

    def _encode(self, frame: av.AudioFrame) -> Packets:
        is_first = self._resampler is None
        setup = frame.format.name, frame.layout.name, frame.sample_rate
        if self._resampler is None or self._resampler[0] != setup:  # broadcasts change theirs
            self._resampler = (
                setup,
                av.AudioResampler(self._stream.codec_context.format, self._layout, _RATE),
            )
        if frame.pts is not None:
            due = round(seconds(frame.pts, frame.time_base) * _RATE)
            if is_first or due > self._samples + _PAUSE_SAMPLES:
                self._samples = due
            elif due < self._samples - _PAUSE_SAMPLES:
                self._note("is repaired: sound that overlaps is left out")
                return []
        packets = []
        frame.pts = None
        for part in self._resampler[1].resample(frame):
            part.pts, part.time_base = self._samples, Fraction(1, _RATE)
            self._samples += part.samples
            packets += self._stream.encode(part)
        return packets

    def packets(self, sound: Sound) -> Packets:
        if self._copied:
            return [sound.packet]
        try:
            return [packet for frame in sound.frames for packet in self._encode(frame)]
        except (av.FFmpegError, ValueError):
            self._note("is repaired: packets that cannot be converted are left out")
            return []

    def mux(self, packets: Packets) -> None:
        """After the container's header, which settles the stream's time base."""
        for packet in packets:
            packet.stream = self._stream
            packet.rescale_ts(self._stream.time_base)
            last = self._last_dts
            if packet.dts is None or (last is not None and packet.dts < last + self._least_step):
                self._note("is repaired: its timestamps repeat or go back")
                if last is None or packet.dts != last:
                    continue
                packet.dts = last + 1
            packet.pts = self._last_dts = packet.dts
            try:
                self._container.mux(packet)
            except av.FFmpegError:  # if the disk is at fault, the next picture says so
                self._note("is repaired: packets that the container refuses are left out")

    def finish(self) -> None:
        if not self._copied:
            self.mux(self._stream.encode(None))
