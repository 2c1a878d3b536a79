"""A camera or a broadcast, reconnected when it drops or stalls."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any

import av

from mfnet.errors import InputError
from mfnet.media.video.container import Container, ContainerSource
from mfnet.media.video.source import Picture, Sound, Source, Track
from mfnet.progress import log

_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.25, 8
_GAP_SECONDS, _GAP_FRAMES = 1, 10  # a pause longer than both is no camera's slow frame
# A network holds pictures up for a moment. A playlist is already many seconds behind.
_SLACK_SECONDS, _PLAYLIST_SLACK_SECONDS = 1, 6


class _Replay:
    """A playlist that is opened again starts with segments that we have already read."""

    def __init__(self) -> None:
        self._recent: deque[tuple[int | None, int]] = deque(maxlen=20_000)  # some minutes
        self._last: dict[int, int] = {}
        self._until: dict[int, int] | None = {}

    def reopen(self, *, finished: bool) -> None:
        """A finished playlist starts at its very beginning; a live one may be a new broadcast."""
        self._until = dict(self._last) if finished else None

    def __call__(self, packet: av.Packet[Any]) -> bool:
        if self._until is None:
            self._until = dict(self._last) if (packet.dts, packet.size) in self._recent else {}
        if packet.dts is None:
            return False
        if packet.dts <= self._until.get(packet.stream_index, packet.dts - 1):
            return True
        self._until.pop(packet.stream_index, None)
        self._last[packet.stream_index] = packet.dts
        self._recent.append((packet.dts, packet.size))
        return False


def _coding(track: Track) -> object:
    context = track.stream.codec_context
    return context.name, context.sample_rate, context.channels


class LiveSource(Source):
    """Ends when a device or a playlist does, or when no picture has come for `patience` seconds.

    `container` is the first connection, and `connect` makes another.
    """

    live = True

    def __init__(
        self,
        container: Container,
        connect: Callable[[], Container],
        name: str,
        rate: Fraction,
        patience: float,
    ) -> None:
        super().__init__()
        self._connect, self._name, self._patience = connect, name, patience
        self._replay = _Replay() if container.format.name == "hls" else None
        self._interrupted, self._finished = threading.Event(), False
        self._current = first = ContainerSource(container, name, rate, live=True, skip=self._replay)
        self.rate, self.time_base, self.notes = first.rate, first.time_base, first.notes
        self._codings: dict[int, object] = {}
        self.slack_seconds = _PLAYLIST_SLACK_SECONDS if self._replay else _SLACK_SECONDS
        self._last: Picture | None = None
        self._last_seen = time.monotonic()
        self._jumps = 0  # of the clock, before this connection

    def _count_gap(self, picture: Picture) -> None:
        if self._last is not None:
            pause = picture.pts - self._last.pts
            # A playlist that is opened again may carry on where it was, with nothing lost.
            carries_on = self._replay and self._current.clock.jumps == self._jumps
            reconnected = self._current.frames == 1 and not carries_on
            long = pause * self.time_base > _GAP_SECONDS and pause > _GAP_FRAMES * picture.duration
            self.gaps += reconnected or long
        self._last, self._last_seen = picture, time.monotonic()

    def _read(self) -> Iterator[Picture | Sound]:
        current = self._current
        if self._last is None:
            self.tracks, self.start = current.tracks, current.start
            self._codings = {number: _coding(track) for number, track in self.tracks.items()}
        same = {n for n, track in current.tracks.items() if self._codings.get(n) == _coding(track)}
        for number in current.tracks.keys() - same:
            self.note(number, "is left out after a gap: it came back changed")
        current.notes = self.notes
        for item in current:
            if isinstance(item, Picture):
                self.aspect, self.decoder = current.aspect, current.decoder
                self._count_gap(item)
            if isinstance(item, Picture) or item.track in same:
                yield item
        self.problem = self.problem or current.problem
        current.close()

    def _reopen(self) -> None:
        container = self._connect()
        self._jumps = self._current.clock.jumps
        if self._replay:
            self._replay.reopen(finished=bool(container.duration))
        else:  # the gap lasts as long in the recording as it did
            self._current.clock.restart(Fraction(time.monotonic() - self._last_seen))
        try:
            self._current = ContainerSource(
                container, self._name, self.rate, live=True, after=self._current, skip=self._replay
            )
        except InputError:
            container.close()
            raise
        self._finished = bool(self._replay and container.duration)

    def _ended(self) -> bool:
        """A camera that hangs up looks like one that has finished, so over a network only a
        finished playlist is believed."""
        return not self._current.failure and (self._finished or "://" not in self._name)

    def _waits(self) -> Iterator[float]:
        """Doubling, until patience runs out. A playlist always gets one look, to see its end."""
        deadline, wait = time.monotonic() + self._patience, _FIRST_WAIT_SECONDS
        if self._replay:
            yield 0
        while (left := deadline - time.monotonic()) > 0:
            yield min(wait, left)
            wait = min(2 * wait, _LONGEST_WAIT_SECONDS)

    def __iter__(self) -> Iterator[Picture | Sound]:
        yield from self._read()
        while not self._ended():
            last, cause = self._last, self._current.failure or "it hung up"
            for wait in self._waits():
                if wait == _FIRST_WAIT_SECONDS:
                    log.warning("%s broke off (%s); reconnecting", self._name, cause)
                if self._interrupted.wait(wait):
                    return
                with suppress(InputError):
                    self._reopen()
                    yield from self._read()
                if self._last is not last or self._ended():
                    break
            else:
                waited = f"did not come back within {self._patience:g} s"
                self.problem = f"{self._name} broke off ({cause}) and {waited}; see --reconnect"
                return
        if self.gaps:
            self.problem = f"the recording has {self.gaps} gap(s)"

    def interrupt(self) -> None:
        self._interrupted.set()

    def close(self) -> None:
        self._current.close()
