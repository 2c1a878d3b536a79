"""The loop of `Segmenter.stream`: reading a source while giving out answers in order."""

import contextvars
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Protocol

from mfnet.runtime.forks import check_not_inherited

# A caller that leaves a stream may close its source next, which could crash a read in progress.
# A stalled source must not hold the caller for ever, though.
_LAST_READ_SECONDS = 1


@dataclass(frozen=True)
class Answer:
    needs: Future[Any]
    finish: Callable[[], Any]  # called in the frames' order, once `needs` is done


class Schedule(Protocol):
    """Decides what is run for a stream. Over all calls, it gives one answer a frame, in order."""

    def add(self, source: Any) -> list[Answer]: ...

    def end(self) -> list[Answer]: ...


class Reader:
    """Reads at most `room` frames that have not been answered.

    While `threaded()` is true, the source is called on one helper thread, so that answers can be
    given while it blocks, and the engine stays fed while the caller is busy with them.
    Otherwise, if the source is `live`, each frame is answered before the next is read.
    """

    def __init__(
        self,
        source: Iterable[Any],
        schedule: Schedule,
        room: int,
        threaded: Callable[[], bool],
        *,
        live: bool,
    ) -> None:
        self._source, self._schedule, self._room, self._threaded = source, schedule, room, threaded
        self._live = live
        self._frames: Iterator[Any] | None = None
        self._answers: deque[Answer] = deque()
        self._asked = self._read = self._declined = 0  # each read that is asked for ends as one
        self._end: BaseException | None = None
        self._left = False
        self._wanted: SimpleQueue[bool] = SimpleQueue()
        self._news: SimpleQueue[object] = SimpleQueue()
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._read_on_request,),
            name="mfnet-reader",
            daemon=True,
        )

    def _expect(self, answers: list[Answer]) -> None:
        self._answers.extend(answers)
        tell = self._news.put
        for future in {answer.needs for answer in answers if not answer.needs.done()}:
            future.add_done_callback(lambda _: tell(None))

    def _read_one(self, caught: type[BaseException]) -> None:
        try:
            if self._frames is None:
                self._frames = iter(self._source)
            frame = next(self._frames)
            if not self._left:
                self._expect(self._schedule.add(frame))
        except caught as error:
            try:
                self._expect([] if self._left else self._schedule.end())
                self._end = error
            except Exception as later:
                self._end = later if isinstance(error, StopIteration) else error
        self._read += 1

    def _read_on_request(self) -> None:
        while self._wanted.get():
            if self._end is None and not self._left and self._threaded():
                self._read_one(BaseException)
            else:
                self._declined += 1
            self._news.put(None)

    def _ask(self, threaded: bool) -> None:
        self._asked += 1
        if not threaded:
            self._read_one(Exception)
            return
        if self._thread.ident is None:
            self._thread.start()
        self._wanted.put(True)

    def _leave(self) -> None:
        self._left = True
        self._wanted.put(False)
        for answer in list(self._answers):
            answer.needs.cancel()
        others = self._thread is not threading.current_thread() and not sys.is_finalizing()
        if others and self._thread.is_alive():
            self._thread.join(_LAST_READ_SECONDS)

    def results(self) -> Generator[Any, None, None]:
        """If the source or the schedule raises, the answers to earlier frames come first."""
        answers, given, process = self._answers, 0, os.getpid()
        try:
            while True:
                started = self._asked - self._declined
                idle, threaded = started == self._read, self._threaded()
                room = 1 if self._live and not threaded else self._room
                can_read = self._end is None and started - given < room
                ready = bool(answers) and answers[0].needs.done()
                if can_read and (threaded or (idle and not ready)):
                    self._ask(threaded)
                elif ready:
                    given += 1
                    yield answers.popleft().finish()
                    check_not_inherited(process)
                elif answers or not idle:
                    self._news.get()
                elif isinstance(self._end, StopIteration):
                    return
                else:
                    assert self._end is not None, "a schedule holds fewer frames than `room`"
                    raise self._end
        finally:
            self._leave()
