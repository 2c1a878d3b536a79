"""Segmenter, the class that programs embed."""

import weakref
from collections import deque
from collections.abc import Generator, Iterable
from os import PathLike
from typing import Any, Literal, Self

from mfnet.bundle import Bundle
from mfnet.engines import targets
from mfnet.engines.base import Engine, HostEngine, Placement
from mfnet.errors import InputError
from mfnet.media.images import Pixels, Size
from mfnet.runtime.batching import Batcher, MaskFuture
from mfnet.runtime.counters import Stats
from mfnet.runtime.frames import Format, as_frame, stream_handle
from mfnet.runtime.pipeline import Pipeline


def pipeline_for(engine: Engine, size: Size, max_batch: int, precision: str) -> Pipeline:
    if isinstance(engine, HostEngine):
        from mfnet.runtime.host import HostPipeline

        return HostPipeline(engine, size, max_batch, exact=precision == "fp32")
    from mfnet.runtime.gpu import GpuPipeline

    with targets.as_engine_error(f"start {engine.description}"):
        return GpuPipeline(engine, size, max_batch)


class Segmenter:
    """Runs a bundle. Every method may be called from any thread.

    A frame is HxWx3 uint8 on the host or a GPU, NV12, a Pillow image or a PyAV frame. Its mask
    is HxW uint8, probability x 255, and belongs to the caller. A frame's memory may be reused as
    soon as the call that took it returns.

    Args:
        device: the GPU to use.
        threads: the CPU threads for the engine; all of them by default.
        max_batch: at most the bundle's, which is the default.
        max_delay_ms: how long a submitted frame waits for others to share its batch.
        max_pending: how many frames may be in flight.
        when_full: whether `submit` then waits, or cancels the oldest frame not yet started.
    """

    def __init__(
        self,
        bundle: str | PathLike[str],
        *,
        device: int | None = None,
        threads: int | None = None,
        max_batch: int | None = None,
        max_delay_ms: float = 2.0,
        max_pending: int | None = None,
        when_full: Literal["wait", "drop"] = "wait",
    ) -> None:
        opened = Bundle.open(bundle)
        manifest = opened.manifest
        max_batch = manifest.max_batch if max_batch is None else max_batch
        if not 1 <= max_batch <= manifest.max_batch:
            raise InputError(
                f"max_batch is {max_batch}; this bundle takes 1 to {manifest.max_batch}"
            )
        if any(n is not None and n < 1 for n in (threads, max_pending)) or not max_delay_ms >= 0:
            raise InputError("threads and max_pending must be 1 or more, max_delay_ms 0 or more")
        if when_full not in ("wait", "drop"):
            raise InputError(f"when_full is {when_full!r}; accepted: 'wait', 'drop'")
        engine = targets.load(opened, Placement(device, threads))
        pipeline = pipeline_for(engine, manifest.size, max_batch, manifest.precision)
        self._start(pipeline, max_delay_ms, max_pending, drop=when_full == "drop")
        if not manifest.was_checked_by(self.description):
            from mfnet.parity.load_check import check_engine

            try:
                check_engine(opened, pipeline, self.predict)
            except BaseException:
                self.close()
                raise
            pipeline.counters.reset()

    @classmethod
    def over(cls, pipeline: Pipeline) -> Self:
        """For engines that are not in a bundle: candidates during export, and peers."""
        self = cls.__new__(cls)
        self._start(pipeline, 2.0, None, drop=False)
        return self

    def _start(self, pipeline: Pipeline, delay_ms: float, pending: int | None, drop: bool) -> None:
        self.pipeline, self._delay = pipeline, delay_ms / 1000
        self.description = pipeline.description
        self.max_pending = pending or (pipeline.lanes + 1) * pipeline.max_batch
        self._batcher = Batcher(pipeline, self.max_pending, drop=drop)
        weakref.finalize(self, self._batcher.close)

    def _submit(
        self, frame: Any, format: Format, out: Any, stream: Any, delay: float
    ) -> MaskFuture:
        pipeline = self.pipeline

        def stage() -> Any:
            handle = stream_handle(stream)
            reader = pipeline.upload_stream and (handle or pipeline.upload_stream)
            return pipeline.stage(as_frame(frame, format, out, reader), handle)

        return self._batcher.submit(stage, delay)

    def submit(
        self, frame: Any, *, format: Format = "rgb", out: Any = None, cuda_stream: Any = None
    ) -> MaskFuture:
        """Queue a frame, waiting if `max_pending` are in flight. A bad one fails its own future.

        The mask is written to `out`, on the host or the GPU, if that is given. A GPU frame is
        read in order on `cuda_stream`, if that is given.
        """
        return self._submit(frame, format, out, cuda_stream, self._delay)

    def predict(
        self, frame: Any, *, format: Format = "rgb", out: Any = None, cuda_stream: Any = None
    ) -> Any:
        """One frame's mask, with no wait for a batch to fill."""
        return self._submit(frame, format, out, cuda_stream, 0).result()

    async def predict_async(self, frame: Any, **options: Any) -> Any:
        """`submit`, awaited, without blocking the event loop when the queue is full."""
        import asyncio

        return await (await asyncio.to_thread(self.submit, frame, **options))

    def stream(
        self, frames: Iterable[Any], *, format: Format = "rgb", cuda_stream: Any = None
    ) -> Generator[Pixels, None, None]:
        """Each frame's mask, in order, reading at most `max_pending` frames ahead.

        If `frames` raises, the masks of the frames before that come first.
        """
        ahead: deque[MaskFuture] = deque()
        source, failure = iter(frames), None
        try:
            while True:
                try:
                    frame = next(source)
                except Exception as error:
                    failure = error
                    break
                ahead.append(self.submit(frame, format=format, cuda_stream=cuda_stream))
                while ahead and (ahead[0].done() or len(ahead) >= self.max_pending):
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
            if not isinstance(failure, StopIteration):
                raise failure
        finally:
            for future in ahead:
                future.cancel()

    def empty(self, shape: tuple[int, ...]) -> Pixels:
        """A uint8 array to decode frames into, or to pass as `out`. For a GPU it is pinned, so
        the processor copies nothing. Make a few and reuse them; they outlive the segmenter."""
        if not shape or min(shape) < 1:
            raise InputError(f"the shape is {shape}; every side must be 1 or more")
        return self.pipeline.empty(tuple(shape))

    @property
    def stats(self) -> Stats:
        return self.pipeline.counters.snapshot(self.pipeline.max_batch)

    def close(self) -> None:
        """Finish the frames already accepted, then free the threads, memory and engine."""
        self._batcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()
