"""Reading a source in a thread of its own, a few pictures ahead."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from mfnet.media.video.source import Picture, Source
from mfnet.runtime.futures import Condition

_ROOM = 2  # pictures
_POLL_SECONDS = 0.1  # a signal handler can set an event, but cannot notify a condition
_CALM_SECONDS = 0.5  # with room for this long, the reader has caught up with the source
_CATCH_UP = 0.9  # a source that is behind is read this much faster than it plays


class _Schedule:
    """How long a live source's picture may wait for room.

    Pictures come in bursts, a whole segment at once with HLS. So a full queue alone proves
    nothing: the reader is too slow only if it takes them more slowly than they play.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._deadline = self._last_full = -float("inf")
        self._last_pts: int | None = None

    def deadline(self, picture: Picture) -> float:
        """Call it when `picture` finds the queue full."""
        now = time.monotonic()
        if self._last_pts is None or now - self._last_full > _CALM_SECONDS:
            self._deadline = now + self._source.slack_seconds
        else:
            played = float((picture.pts - self._last_pts) * self._source.time_base)
            self._deadline = max(now, self._deadline + _CATCH_UP * played)
        self._last_pts = picture.pts
        return self._deadline

    def waited(self) -> None:
        self._last_full = time.monotonic()


class Relay:
    """Runs `items`, which come from `source`, and waits while its reader is behind. A live source
    that is kept waiting loses its oldest picture instead. Nothing else is ever lost."""

    def __init__(self, items: Iterator[Any], source: Source, stopped: Callable[[], bool]) -> None:
        self._items, self._stopped = items, stopped
        self._schedule = _Schedule(source) if source.live else None
        self._queue: deque[Any] = deque()
        self._changed = Condition()
        self._pictures = self.dropped = 0
        self._ended = False
        self._error: Exception | None = None
        self.thread = threading.Thread(target=self._fill, name="mfnet-video", daemon=True)
        self.thread.start()

    def _make_room(self, picture: Picture) -> None:
        deadline = self._schedule.deadline(picture) if self._schedule else float("inf")
        while self._pictures >= _ROOM and not self._stopped():
            if (left := deadline - time.monotonic()) > 0:
                self._changed.wait(min(left, _POLL_SECONDS))
            else:
                self._queue.remove(next(x for x in self._queue if isinstance(x, Picture)))
                self._pictures -= 1
                self.dropped += 1
        if self._schedule:
            self._schedule.waited()

    def _fill(self) -> None:
        try:
            for item in self._items:
                with self._changed:
                    if isinstance(item, Picture):
                        if self._pictures >= _ROOM:
                            self._make_room(item)
                        self._pictures += 1
                    self._queue.append(item)
                    self._changed.notify_all()
                if self._stopped():
                    break
        except Exception as error:
            self._error = error
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def __iter__(self) -> Iterator[Any]:
        while not self._stopped():
            with self._changed:
                if not self._changed.wait_for(lambda: self._queue or self._ended, _POLL_SECONDS):
                    continue
                if not self._queue:
                    break
                item = self._queue.popleft()
                self._pictures -= isinstance(item, Picture)
                self._changed.notify_all()
            yield item
        if self._error:
            raise self._error
