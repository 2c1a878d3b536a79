"""The bounded queue between callers and the threads that run batches."""

import math
import os
import threading
import time
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from mfnet.errors import ClosedError, EngineError, MfnetError, first_line
from mfnet.media.images import Pixels
from mfnet.runtime.admission import Admission, Request
from mfnet.runtime.forks import check_not_inherited
from mfnet.runtime.frames import Frame
from mfnet.runtime.futures import Condition, MaskFuture
from mfnet.runtime.pipeline import Pipeline

# Ctrl-C may come between a change and its notification, so whoever waits on a caller looks again.
_RECHECK_SECONDS = 0.1


class Batcher:
    """At most `capacity` frames are between `submit` and their result at any time."""

    def __init__(self, pipeline: Pipeline, capacity: int, *, drop: bool) -> None:
        self.pipeline, self._drop, self._process = pipeline, drop, os.getpid()
        self._full_batch = min(pipeline.max_batch, capacity)
        self._changed, self._frames = Condition(), Admission(capacity)
        self._closing, self._closed, self._working = False, False, pipeline.workers
        self.seconds_a_frame = math.inf  # the least that a frame may cost the engine, from its runs
        self._workers = [
            threading.Thread(target=self._work, name="mfnet-worker", daemon=True)
            for _ in range(pipeline.workers)
        ]
        for worker in self._workers:
            worker.start()

    @property
    def in_callback(self) -> bool:
        """A future's callbacks run in a worker, which must never wait for itself."""
        return threading.current_thread() in self._workers

    def check_open(self) -> None:
        check_not_inherited(self._process)
        if self._closing:
            raise ClosedError("the segmenter is closed")

    def failed(self, error: Exception) -> MaskFuture:
        self.pipeline.counters.count(failed=1)
        future = MaskFuture(self._workers)
        future.set_exception(error)
        return future

    def _admit(self, request: Request) -> bool:
        """Wait for room, or make it. False if the request itself is dropped."""
        frames = self._frames
        with self._changed:
            frames.line.append(request)
        while True:
            with self._changed:
                self.check_open()
                frames.forget_abandoned()
                if self.in_callback or frames.admits(request):
                    frames.staging.append(request)
                    frames.line.remove(request)
                    return True
                victim = frames.victim(request) if self._drop else None
                if victim is None:
                    self._changed.wait(_RECHECK_SECONDS)
                    continue
                if victim is not request:
                    frames.queued.remove(victim)
                    self._release(victim)
            self.pipeline.counters.count(dropped=1)
            victim.future.cancel()
            victim.future.set_running_or_notify_cancel()
            if victim is request:
                return False

    def _release(self, request: Request) -> None:
        with suppress(MfnetError):  # a lost device: the frame's own future reports it
            self.pipeline.release(request.staged)

    def submit(
        self, frame: Frame, stream: int | None, delay: float, camera: Hashable, *, droppable: bool
    ) -> MaskFuture:
        """Wait for room, then stage the frame. If that fails, only its future does.

        With no `delay`, a callback's frame is run before this returns.
        """
        pixels = math.prod(frame.shape)
        request = Request(MaskFuture(self._workers), pixels, hash(camera), droppable)
        at_once = self.in_callback and not delay
        with request.submitting:
            if not self._admit(request):
                return request.future
            try:
                request.staged = self.pipeline.stage(frame, stream)
            except Exception as error:
                return self.failed(error)
            request.deadline = time.monotonic() + delay
            with self._changed:
                (self._frames.running if at_once else self._frames.queued).append(request)
                self._frames.staging.remove(request)
                self._changed.notify_all()
        if at_once:
            self._serve([request])
        return request.future

    def shrunk(self, frame: Frame, stream: int | None) -> Pixels:
        """The pipeline's `shrunk`, which `close` waits for."""
        request = Request(MaskFuture(()), 0, 0, droppable=False)
        with request.submitting:
            with self._changed:
                self.check_open()
                self._frames.staging.append(request)
            return self.pipeline.shrunk(frame, stream)

    def _take(self) -> list[Request]:
        """The next batch, once it is full or due; nothing once closed and drained."""
        frames = self._frames
        with self._changed:
            while True:
                frames.forget_abandoned()
                if self._closing and not frames.in_flight():
                    return []
                left = _RECHECK_SECONDS if frames.staging or frames.line else None
                if frames.queued:
                    left = min(request.deadline for request in frames.queued) - time.monotonic()
                    if left <= 0 or len(frames.queued) >= self._full_batch or self._closing:
                        return frames.start(self._full_batch)
                self._changed.wait(left)

    def _results(self, live: list[Request], alone: bool) -> list[Any]:
        pipeline, start = self.pipeline, time.perf_counter()
        try:
            results = pipeline.run([request.staged for request in live], alone=alone)
        except MfnetError as error:
            return [error] * len(live)
        except Exception as error:
            failure = EngineError(f"the engine failed: {first_line(error)}")
            failure.__cause__ = error
            return [failure] * len(live)
        # A GPU may take hardly longer for a full batch. A lone batch has all of a CPU's cores.
        batch = pipeline.max_batch if pipeline.upload_stream else len(live)
        at_once = batch * (1 if alone else pipeline.streams)
        self.seconds_a_frame = min(self.seconds_a_frame, (time.perf_counter() - start) / at_once)
        return results

    def _serve(self, batch: list[Request]) -> bool:
        live = [request for request in batch if request.future.set_running_or_notify_cancel()]
        alone = len(self._frames.in_flight()) == len(batch)
        results = self._results(live, alone) if live else []
        failed = sum(isinstance(result, Exception) for result in results)
        self.pipeline.counters.count(
            frames=len(live) - failed, failed=failed, batches=bool(live), batched=len(live)
        )
        for request in batch:
            self._release(request)
        with self._changed:
            for request in batch:
                self._frames.running.remove(request)
            self._changed.notify_all()
        for request, result in zip(live, results, strict=True):
            with suppress(SystemExit, KeyboardInterrupt):  # a callback must not end the worker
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
            self._changed.notify_all()
            if self._working:
                return
        try:
            self.pipeline.close()
        finally:
            with self._changed:
                self._closed = True
                self._changed.notify_all()

    def close(self) -> None:
        """Finish what was accepted, then free everything.

        A callback, or a signal handler that has interrupted `submit`, does not wait for that.
        """
        if self._process != os.getpid():
            return
        with self._changed:
            self._closing = True
            self._changed.notify_all()
            self._frames.forget_abandoned()
            staging = [request.thread for request in self._frames.staging]
            if self.in_callback or threading.get_ident() in staging:
                return
            self._changed.wait_for(lambda: self._closed)
        for worker in self._workers:
            worker.join()
