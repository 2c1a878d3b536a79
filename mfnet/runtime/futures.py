"""The future of a mask, and a condition that Ctrl-C cannot leave locked."""

import os
import threading
from collections.abc import Collection, Generator
from concurrent.futures import Future
from operator import attrgetter
from typing import Any

from mfnet.errors import InputError
from mfnet.runtime.forks import check_not_inherited


class Condition(threading.Condition):
    """A KeyboardInterrupt can come between taking a lock and the block that would release it: in
    the standard Condition always, and on Python 3.14 in any `with lock`. This one then lets go."""

    _lock: Any

    def __enter__(self) -> bool:
        depth = self._lock._recursion_count()
        try:
            self._lock.acquire()
        except BaseException:
            if self._lock._recursion_count() > depth:
                self._lock.release()
            raise
        return True

    __exit__ = property(attrgetter("_lock.__exit__"))  # with no Python in it to interrupt


class MaskFuture(Future[Any]):
    """A concurrent.futures.Future that asyncio can await, and that refuses to wait for ever."""

    def __init__(self, workers: Collection[threading.Thread]) -> None:
        super().__init__()
        self._condition, self._workers, self._process = Condition(), workers, os.getpid()

    def _check_wait_can_end(self, timeout: float | None) -> None:
        if self.done():
            return
        check_not_inherited(self._process)
        if timeout is None and threading.current_thread() in self._workers:
            raise InputError(
                "a done-callback cannot wait for a future of its own segmenter; "
                "call predict, or give that future a callback too"
            )

    def result(self, timeout: float | None = None) -> Any:
        self._check_wait_can_end(timeout)
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check_wait_can_end(timeout)
        return super().exception(timeout)

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio

        return asyncio.wrap_future(self).__await__()
