"""One opened file, URL or device."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import av

from mfnet.errors import InputError, first_line
from mfnet.media.images import check_size
from mfnet.media.video.audit import Audit
from mfnet.media.video.clock import Clock, seconds
from mfnet.media.video.planes import orientation, upright
from mfnet.media.video.source import Picture, Sound, Source, Track

Container = av.container.InputContainer
# How far to read ahead for each sound track's first packet, in a file and in a live source.
_LISTEN_SECONDS, _LISTEN_BYTES = {False: 10, True: 2}, 2**28


def without_password(name: str) -> str:
    """Of a URL, only the scheme and the host. Cameras and broadcasters put passwords and keys in
    the path and the query too, and users leave a password's slashes unescaped."""
    if "://" not in name:
        return name
    scheme, _, rest = name.partition("://")
    host = re.sub(r"^([^/:]*:.*|[^/]*)@", "", rest)
    return f"{scheme}://{re.split('[/?#&;]', host)[0]}"


def reason(error: Exception) -> str:
    """Without the address, which may hold a password."""
    return getattr(error, "strerror", None) or first_line(error)


def _fraction(value: av.AVRational) -> Fraction | None:
    """None for a value that FFmpeg left unset."""
    return Fraction(value.num, value.den) if value else None


def _codec_name(container: Container) -> str:
    """Of a codec that FFmpeg does not know, PyAV shows the tag only in this logged summary."""
    level = av.logging.get_level()
    av.logging.set_level(av.logging.INFO)
    try:
        found = re.search(r"Video: (?:none \()?([^\s,]+)", container.dumps_format())
    finally:
        av.logging.set_level(level)
    return found[1] if found else "unknown"


def _video_stream(container: Container, name: str) -> av.VideoStream:
    video = container.streams.best("video")
    if not isinstance(video, av.VideoStream):
        raise InputError(f"{name} holds no video")
    if video.codec_context is None:
        codec = video.name or _codec_name(container)
        raise InputError(f"{name} is in the codec {codec}, which has no decoder; convert it first")
    check_size(video.codec_context.width or 1, video.codec_context.height or 1)
    video.codec_context.thread_type = "AUTO"
    if container.format.name == "avi":  # which stores no display order, and the guess is wrong
        container.flags &= ~av.container.Flags.gen_pts.value
    return video


def _clock_for(container: Container, video: av.VideoStream) -> Clock:
    leaps = container.format.flags & av.format.Flags.ts_discont.value
    # A broadcast's clock may leap. Elsewhere a pause is meant, if MP4's 31 bits can hold it.
    longest_pause = Fraction(60) if leaps else seconds(2**30, video.time_base)
    return Clock(seconds(video.start_time or 0, video.time_base), longest_pause)


class ContainerSource(Source):
    """`after` is an earlier connection to the same source, whose clock this one continues.
    Packets for which `skip` is true are left out."""

    def __init__(
        self,
        container: Container,
        name: str,
        rate: Fraction,
        *,
        live: bool = False,
        after: ContainerSource | None = None,
        skip: Callable[[av.Packet[Any]], bool] | None = None,
    ) -> None:
        super().__init__()
        self._container, self.live, self._skip = container, live, skip
        self._video = video = _video_stream(container, name)
        self.rate = _fraction(video.guessed_rate or video.average_rate) or rate
        self.time_base = after.time_base if after else _fraction(video.time_base) or 1 / self.rate
        self.clock: Clock = after.clock if after else _clock_for(container, video)
        self.last: tuple[int, int] | None = after.last if after else None  # pts and duration
        self._pause = round((self.clock.pause or 0) / self.time_base)  # since that connection
        self.frames = 0
        self.failure: str | None = None  # why reading broke off, if it did
        self._audit = Audit(container, video, self.rate)
        self._numbers = self._audible_tracks()
        self._unread = self._demux()
        self._early = self._listen()

    def _audible_tracks(self) -> dict[int, int]:
        """Each usable track's number, by its stream's index."""
        numbers = {}
        for number, stream in enumerate(self._container.streams.audio, 1):
            if stream.codec_context is None:
                codec = stream.name or "unknown"
                self.note(number, f"is left out: its codec, {codec}, has no decoder")
            else:
                numbers[stream.index] = number
        return numbers

    def _listen(self) -> list[av.Packet[Any] | Sound]:
        """Read until every track has been heard, since a writer must choose how to store each."""
        early: list[av.Packet[Any] | Sound] = []
        firsts: dict[int, Sound] = {}
        times: list[Fraction] = []
        held = 0
        for item in self._unread if self._numbers else ():
            early.append(item)
            if isinstance(item, Sound):
                firsts.setdefault(item.track, item)
                held += sum(plane.buffer_size for frame in item.frames for plane in frame.planes)
            else:
                times.append(seconds(item.pts or 0, item.time_base))
                held += item.size
            if held > _LISTEN_BYTES:
                break
            if times and (
                len(firsts) == len(self._numbers)
                or times[-1] - times[0] > _LISTEN_SECONDS[self.live]
            ):
                break
        self.start = min(times, default=Fraction(0))
        audio = self._container.streams.audio
        self.tracks = {n: Track(audio[n - 1], firsts.get(n)) for n in self._numbers.values()}
        return early

    def _sound(self, packet: av.Packet[Any], number: int) -> Iterator[Sound]:
        try:
            frames = None if packet.is_corrupt else packet.decode()
        except av.FFmpegError:
            frames = None
        if frames is None:
            self.note(number, "is repaired: damaged packets are left out")
        else:
            yield Sound(number, packet, frames)

    def _demux(self) -> Iterator[av.Packet[Any] | Sound]:
        try:
            for packet in self._container.demux():
                if not packet.size or (self._skip and self._skip(packet)):
                    continue
                damaged = self._audit.shows_damage(packet)
                if packet.stream_index == self._video.index:
                    packet.is_corrupt = damaged
                    self.clock.mend(packet, 0)
                    yield packet
                elif number := self._numbers.get(packet.stream_index):
                    self.clock.mend(packet, number)
                    yield from self._sound(packet, number)
        except av.FFmpegError as error:
            self.failure = "it stalled" if isinstance(error, av.ExitError) else reason(error)

    def _timing(self, frame: av.VideoFrame) -> tuple[int, int]:
        scale = seconds(1, self._video.time_base) / self.time_base
        duration = max(1, round(frame.duration * scale or 1 / self.rate / self.time_base))
        if (stamp := frame.best_effort_timestamp) is None:  # a bare stream, or RTSP's first frame
            return sum(self.last or (0,)) + (0 if self.frames else self._pause), duration
        pts = max(0, round(stamp * scale))
        if self.last and pts <= self.last[0]:  # half a frame on, so that the next ones catch up
            pts = self.last[0] + max(1, self.last[1] // 2)
        return pts, duration

    def _picture(self, frame: av.VideoFrame) -> Picture:
        if not self.frames:
            hardware = self._video.codec_context.is_hwaccel
            self.decoder = "NVDEC" if hardware else "software"
            if aspect := _fraction(self._video.sample_aspect_ratio):
                self.aspect = 1 / aspect if orientation(frame)[0] else aspect
        if frame.is_corrupt:
            self._damaged()
        self.last = self._timing(frame)
        self.frames += 1
        return Picture(upright(frame), *self.last)

    def _where(self) -> str:
        time = self.last[0] * self.time_base if self.last else 0
        return f"after {self.frames} frames, at {float(time):.2f} s"

    def _damaged(self) -> None:
        self.problem = self.problem or f"frames are damaged or missing {self._where()}"

    def _decode(self, packet: av.Packet[Any] | None) -> Iterator[Picture]:
        try:
            yield from map(self._picture, self._video.decode(packet))
        except av.EOFError:
            pass
        except av.FFmpegError:
            self._damaged()

    def __iter__(self) -> Iterator[Picture | Sound]:
        early, self._early = iter(self._early), []
        damaged: list[av.Packet[Any]] = []  # held until we know that it is not the last
        for item in itertools.chain(early, self._unread):
            if isinstance(item, Sound):
                yield item
                continue
            if damaged:
                yield from self._decode(damaged.pop())
            if item.is_corrupt:
                self._damaged()
                damaged.append(item)
            else:
                yield from self._decode(item)
        # H.264 and HEVC as MP4 frames them reject a cut packet, and an error at the very end
        # would cost the whole frames that wait to be reordered.
        if damaged and not (self._video.codec_context.extradata or b"").startswith(b"\1"):
            yield from self._decode(damaged.pop())
        yield from self._decode(None)
        if self.clock.jumps:
            self.note(None, "the clock jumps, so later timestamps are moved to follow on")
        if not self.live and (self.failure or self._audit.is_truncated()):
            promised = self._audit.promised_end()
            of = f" of {float(promised):.2f} s" if promised else ""
            self.problem = f"the video is truncated: it ended {self._where()}{of}"

    def close(self) -> None:
        self._container.close()
