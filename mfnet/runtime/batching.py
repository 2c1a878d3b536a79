"""The bounded queue between callers and the threads that run batches."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from mfnet.errors import ClosedError, EngineError, MfnetError, first_line
from mfnet.runtime.pipeline import Pipeline


class MaskFuture(Future[Any]):
    """A concurrent.futures.Future that asyncio can await."""

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio

        return asyncio.wrap_future(self).__await__()


@dataclass
class _Request:
    staged: Any
    future: MaskFuture
    deadline: float


class Batcher:
    """At most `capacity` frames are between `submit` and their result at any time."""

    def __init__(self, pipeline: Pipeline, capacity: int, *, drop: bool) -> None:
        self._pipeline, self._capacity, self._drop = pipeline, capacity, drop
        self._changed = threading.Condition()
        self._waiting: deque[_Request] = deque()
        self._admitted, self._closing, self._working = 0, False, pipeline.lanes
        self._lanes = [
            threading.Thread(target=self._work, name="mfnet-lane", daemon=True)
            for _ in range(pipeline.lanes)
        ]
        for lane in self._lanes:
            lane.start()

    def _admit(self) -> None:
        # A future's callback runs in a lane, which must never wait for itself.
        exempt = threading.current_thread() in self._lanes
        while True:
            with self._changed:
                if self._closing:
                    raise ClosedError("the segmenter is closed")
                if exempt or self._admitted < self._capacity:
                    self._admitted += 1
                    return
                if not (self._drop and self._waiting):
                    self._changed.wait()
                    continue
                oldest = self._waiting.popleft()
            self._pipeline.counters.count(dropped=1)
            self._retire(oldest)
            oldest.future.cancel()
            oldest.future.set_running_or_notify_cancel()

    def _leave(self) -> None:
        with self._changed:
            self._admitted -= 1
            self._changed.notify_all()

    def _retire(self, request: _Request) -> None:
        try:
            self._pipeline.release(request.staged)
        except MfnetError:  # a lost device: the frame's own future reports it
            pass
        finally:
            self._leave()

    def submit(self, stage: Callable[[], Any], delay: float) -> MaskFuture:
        """Wait for room, then `stage` the frame. If that fails, only its future does."""
        future = MaskFuture()
        self._admit()
        try:
            request = _Request(stage(), future, time.monotonic() + delay)
        except BaseException as error:
            self._leave()
            if not isinstance(error, Exception):
                raise
            self._pipeline.counters.count(failed=1)
            future.set_exception(error)
            return future
        with self._changed:
            self._waiting.append(request)
            self._changed.notify_all()
        return future

    def _take(self) -> list[_Request]:
        """The next batch, once it is full or due; nothing once closed and drained."""
        most = min(self._pipeline.max_batch, self._capacity)
        with self._changed:
            while self._admitted or not self._closing:
                left = None
                if self._waiting:
                    left = min(request.deadline for request in self._waiting) - time.monotonic()
                    if left <= 0 or len(self._waiting) >= most or self._closing:
                        return [
                            self._waiting.popleft() for _ in range(min(most, len(self._waiting)))
                        ]
                self._changed.wait(left)
        return []

    def _results(self, live: list[_Request], alone: bool) -> list[Any]:
        try:
            return self._pipeline.run([request.staged for request in live], alone=alone)
        except MfnetError as error:
            return [error] * len(live)
        except Exception as error:
            failure = EngineError(f"the engine failed: {first_line(error)}")
            failure.__cause__ = error
            return [failure] * len(live)

    def _serve(self, batch: list[_Request]) -> bool:
        live = [request for request in batch if request.future.set_running_or_notify_cancel()]
        results = self._results(live, alone=self._admitted == len(batch)) if live else []
        failed = sum(isinstance(result, Exception) for result in results)
        self._pipeline.counters.count(
            frames=len(live) - failed, failed=failed, batches=bool(live), batched=len(live)
        )
        for request in batch:
            self._retire(request)
        for request, result in zip(live, results, strict=True):
            if isinstance(result, Exception):
                request.future.set_exception(result)
            else:
                request.future.set_result(result)
        return bool(batch)

    def _work(self) -> None:
        while self._serve(self._take()):
            pass
        with self._changed:
            self._working -= 1
            last = not self._working
        if last:
            self._pipeline.close()

    def close(self) -> None:
        """Finish what was accepted, then free everything. A lane that calls this does not wait."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        if threading.current_thread() not in self._lanes:
            for lane in self._lanes:
                lane.join()
