"""One rising clock for a recording whose own restarts, wraps or leaps."""

from fractions import Fraction
from typing import Any

import av

_JITTER_SECONDS = Fraction(1, 2)  # a smaller step back is mended packet by packet instead
_SKEW_SECONDS = 5  # how far apart the streams of one recording may lie


def seconds(ticks: int, base: av.AVRational) -> Fraction:
    return Fraction(ticks * base.num, base.den)


class Clock:
    """Leaves timestamps alone until they jump. Then every stream goes on from where the
    recording had got to, by the same offset, so that sound and picture stay together."""

    def __init__(self, start: Fraction, longest_pause: Fraction) -> None:
        self._longest_pause = longest_pause
        self._newest = max(Fraction(0), -start)  # players leave out what comes before zero
        self._offsets: dict[int, Fraction] = {}
        self._last: dict[int, Fraction] = {}
        self._end: Fraction | None = None
        self.pause: Fraction | None = None  # from `restart` until the next stamped packet
        self.jumps = 0

    def restart(self, pause: Fraction) -> None:
        """The next packet comes `pause` seconds after the last, whatever its stamp."""
        self.pause = pause

    def _follows(self, stream: int, time: Fraction) -> bool:
        if self._end is None:
            return True
        earliest = self._last.get(stream, time) - _JITTER_SECONDS
        return earliest <= time <= self._end + self._longest_pause

    def _place(self, stream: int, stamp: Fraction, duration: Fraction) -> None:
        if self.pause is not None:
            self._end = (self._end or 0) + self.pause
            self._newest, self.pause = self._end - stamp, None
            self._offsets.clear()
        offset = self._offsets.setdefault(stream, self._newest)
        if self._end is not None and not self._follows(stream, stamp + offset):
            shared = stamp + self._newest  # where another stream has already made this jump
            if not self._follows(stream, shared) or abs(shared - self._end) > _SKEW_SECONDS:
                self._newest = self._end - stamp
                self.jumps += 1
            offset = self._offsets[stream] = self._newest
        self._last[stream] = stamp + offset
        end = stamp + offset + duration
        self._end = end if self._end is None else max(self._end, end)

    def mend(self, packet: av.Packet[Any], stream: int) -> None:
        """Move the packet's timestamps onto this clock."""
        base = packet.time_base
        if packet.dts is not None:
            self._place(stream, seconds(packet.dts, base), seconds(packet.duration or 0, base))
        ticks = round(self._offsets.get(stream, self._newest) / seconds(1, base))
        if packet.dts is not None:
            packet.dts += ticks
        if packet.pts is not None:
            packet.pts += ticks
