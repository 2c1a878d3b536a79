"""Whether a file held all that it promised. Most demuxers just stop at a cut, or skip a hole."""

import re
from fractions import Fraction
from typing import Any

import av

from mfnet.media.video.clock import seconds

_MATROSKA, _MP4, _TRANSPORT = "matroska,webm", "mov,mp4,m4a,3gp,3g2,mj2", "mpegts"
_NUMBERED = (_TRANSPORT, "hls")  # these flag a packet wherever the next one's number is not due
# Between two packets of Matroska or FLV lie a few headers, of well under this size together.
_HEADER_BYTES = 128
_TRANSPORT_PACKET_BYTES = (188, 192, 204)
_SHORTEST_SEGMENT_SECONDS = 0.5
_INDEX_BYTES = 8  # the least that AVI's index takes for a frame
_REORDER_PACKETS = 4  # how much later than a break in the bytes its pause may show


class Audit:
    """Is shown every packet of every stream, as it was stored."""

    def __init__(
        self, container: av.container.InputContainer, video: av.VideoStream, rate: Fraction
    ) -> None:
        self._container, self._video, self._rate = container, video, rate
        self._format = container.format.name
        self._ends: dict[int, Fraction] = {}
        self._due: Fraction | None = None  # when the next picture should be decoded
        self._position = self._next_position = 0
        self._frames = self._suspect_until = 0
        self._listed = len(video.index_entries)  # before reading adds to them

    def _breaks_the_bytes(self, packet: av.Packet[Any]) -> bool:
        skipped = False
        if packet.pos is not None and packet.pos != self._position:  # laced packets share one
            skipped = 0 < self._next_position < packet.pos - _HEADER_BYTES
            self._position = self._next_position = packet.pos
        self._next_position += packet.size + sum(x.data_size for x in packet.iter_sidedata())
        if self._format in _NUMBERED:
            return packet.is_corrupt
        return skipped and self._format in (_MATROSKA, "flv")

    def shows_damage(self, packet: av.Packet[Any]) -> bool:
        """Pictures are missing where a pause meets a break in the bytes. A pause alone may be a
        variable frame rate, and a break alone may be an index, or where two files were joined."""
        stream, base = packet.stream_index, packet.time_base
        duration = seconds(packet.duration or 0, base)
        if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
            end = seconds(stamp, base) + duration
            self._ends[stream] = max(self._ends.get(stream, end), end)
        if self._breaks_the_bytes(packet):
            self._suspect_until = self._frames + _REORDER_PACKETS
        if stream != self._video.index:
            return False
        self._frames += 1
        pause = Fraction(0)
        if packet.dts is not None:
            time = seconds(packet.dts, base)
            pause = pause if self._due is None else time - self._due
            self._due = time + (duration or 1 / self._rate)
        if packet.is_corrupt and self._format not in _NUMBERED:
            return True
        lost_segment = self._format == "hls" and pause > _SHORTEST_SEGMENT_SECONDS
        suspect = lost_segment or self._frames <= self._suspect_until
        return suspect and pause * self._rate > 0.5

    def _video_end(self) -> Fraction | None:
        """Where the header says that the pictures end, if it says so apart from other streams."""
        if self._format == "avi":
            return seconds(self._video.frames, self._video.time_base)
        tag = re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", self._video.metadata.get("DURATION", ""))
        if self._format == _MATROSKA and tag and self._container.duration:
            stated = 3600 * int(tag[1]) + 60 * int(tag[2]) + Fraction(tag[3])
            return min(stated, Fraction(self._container.duration, av.time_base))
        return None

    def promised_end(self) -> Fraction | None:
        """In seconds, if the header gives it."""
        container = self._container
        if (end := self._video_end()) is not None:
            return end
        if not container.duration or container.duration_estimation_method != "stream":
            return None
        start = container.start_time if self._format in (_MP4, "flv") else 0  # others count it in
        return Fraction((start or 0) + container.duration, av.time_base)

    def is_truncated(self) -> bool:
        size, video = self._container.size or self._position, self._video
        if self._format == _TRANSPORT:
            return all((size - self._position) % step for step in _TRANSPORT_PACKET_BYTES)
        if self._format in (_MP4, "avi") and self._frames < len(video.index_entries):
            return True
        # An AVI whose index follows its packets is whole, though it may end in empty frames.
        has_tail = size - self._next_position > _INDEX_BYTES * video.frames
        indexed = self._format == "avi" and has_tail and self._frames == self._listed
        if self._format == _MP4 or indexed or (end := self.promised_end()) is None:
            return False
        # The last packet's duration is often not stored.
        if self._video_end() is None:
            missing = end - max(self._ends.values(), default=0)
            return missing > 0.25 and missing * self._rate > 3
        reached = self._ends.get(video.index, Fraction(0))
        span = reached - seconds(video.start_time or 0, video.time_base)
        return end - reached > 1.5 * max(1 / self._rate, span / max(1, self._frames))
