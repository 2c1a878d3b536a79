"""Segmenter, the class that programs embed."""

import itertools
import threading
import weakref
from collections.abc import Generator, Hashable, Iterable, Sequence
from concurrent.futures import Future
from os import PathLike
from typing import Any, Literal, Self, Unpack, get_args, overload

import cv2
import numpy as np

from mfnet.bundle import Bundle
from mfnet.engines import targets
from mfnet.engines.base import Engine, HostEngine, Placement
from mfnet.errors import InputError
from mfnet.media.images import Pixels, Size
from mfnet.processors import usable_cores
from mfnet.runtime import forks
from mfnet.runtime.batching import Batcher
from mfnet.runtime.counters import Stats
from mfnet.runtime.feed import Feed
from mfnet.runtime.frames import Format
from mfnet.runtime.pipeline import Pipeline
from mfnet.runtime.prediction import Prediction
from mfnet.runtime.reading import Reader, Schedule
from mfnet.runtime.signatures import (
    AsyncOptions,
    Pending,
    PredictOptions,
    StreamOptions,
    SubmitOptions,
)
from mfnet.runtime.temporal import FILE_GAP, Temporal
from mfnet.runtime.tiling import predict_tiled

_TEE: type = type(itertools.tee(())[0])  # which fails if two threads use it


def pipeline_for(
    engine: Engine, size: Size, max_batch: int, precision: str, *, exact: bool = False
) -> Pipeline:
    """The tighter the precision's budget, the nearer to Pillow's the resizing must be."""
    exact = exact or precision == "fp32"
    forks.note_engine(on_gpu=not isinstance(engine, HostEngine))
    if isinstance(engine, HostEngine):
        from mfnet.runtime.host import HostPipeline

        return HostPipeline(engine, size, max_batch, exact=exact, rows_first=precision == "int8")
    from mfnet.runtime.gpu import GpuPipeline

    with targets.as_engine_error(f"start {engine.description}"):
        pipeline = GpuPipeline(engine, size, max_batch)
    pipeline.exact = exact
    return pipeline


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
        when_full: whether `submit` then waits, or cancels a frame that has not been started.
        throughput: frames will be queued, so a `cpu` bundle starts sooner, but gives a lone frame
            only a share of the cores.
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
        throughput: bool = False,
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
        forks.check_engine_can_start()
        engine = targets.load(opened, Placement(device, threads, throughput))
        pipeline = pipeline_for(
            engine, manifest.size, max_batch, manifest.precision, exact=manifest.exact_resize
        )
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
        self.max_pending = pending or (pipeline.workers + 1) * pipeline.max_batch
        self._batcher = Batcher(pipeline, self.max_pending, drop=drop)
        weakref.finalize(self, self._batcher.close)
        if cv2.getNumThreads() > usable_cores():  # its idle threads spin, and spend the quota
            cv2.setNumThreads(usable_cores())

    @overload
    def submit(
        self,
        frame: object,
        *,
        out: None = None,
        lazy: Literal[False] = False,
        **options: Unpack[SubmitOptions],
    ) -> Pending[Pixels]: ...
    @overload
    def submit(
        self, frame: object, *, lazy: Literal[True], **options: Unpack[SubmitOptions]
    ) -> Pending[Prediction]: ...
    @overload
    def submit(
        self, frame: object, *, lazy: bool, **options: Unpack[SubmitOptions]
    ) -> Pending[Pixels | Prediction]: ...
    @overload
    def submit[Result](
        self, frame: object, *, out: Result, **options: Unpack[SubmitOptions]
    ) -> Pending[Result]: ...
    def submit(
        self,
        frame: Any,
        *,
        format: Format = "rgb",
        out: Any = None,
        cuda_stream: Any = None,
        lazy: bool = False,
        camera: Hashable = None,
    ) -> Future[Any]:
        """Queue a frame, waiting if `max_pending` are in flight. A bad one fails its own future.

        The mask is written to `out`, on the host or the GPU, if that is given. A GPU frame is
        read in order on `cuda_stream`, if that is given. With `lazy`, the result is a Prediction.
        Dropping is fair between cameras, and each thread is one unless `camera` names it.
        """
        camera = threading.current_thread() if camera is None else camera
        feed = Feed(self._batcher, format, cuda_stream, lazy, self._delay, camera, droppable=True)
        return feed.submit(frame, out)

    @overload
    def predict(
        self,
        frame: object,
        *,
        out: None = None,
        lazy: Literal[False] = False,
        **options: Unpack[PredictOptions],
    ) -> Pixels: ...
    @overload
    def predict(
        self, frame: object, *, lazy: Literal[True], **options: Unpack[PredictOptions]
    ) -> Prediction: ...
    @overload
    def predict(
        self, frame: object, *, lazy: bool, **options: Unpack[PredictOptions]
    ) -> Pixels | Prediction: ...
    @overload
    def predict[Result](
        self, frame: object, *, out: Result, **options: Unpack[PredictOptions]
    ) -> Result: ...
    def predict(
        self,
        frame: Any,
        *,
        format: Format = "rgb",
        out: Any = None,
        cuda_stream: Any = None,
        lazy: bool = False,
        tile: bool | int = False,
    ) -> Any:
        """One frame's mask, with no wait for a batch to fill. It is never dropped.

        `tile` also looks at overlapping tiles, to find small objects in a large picture on the
        host. A number is a tile's side in pixels.
        """
        camera = threading.current_thread()
        feed = Feed(self._batcher, format, cuda_stream, lazy, 0, camera, droppable=False)
        if tile:
            return predict_tiled(feed, frame, out, tile)
        return feed.submit(frame, out).result()

    @overload
    async def predict_async(
        self,
        frame: object,
        *,
        out: None = None,
        lazy: Literal[False] = False,
        **options: Unpack[AsyncOptions],
    ) -> Pixels: ...
    @overload
    async def predict_async(
        self, frame: object, *, lazy: Literal[True], **options: Unpack[AsyncOptions]
    ) -> Prediction: ...
    @overload
    async def predict_async(
        self, frame: object, *, lazy: bool, **options: Unpack[AsyncOptions]
    ) -> Pixels | Prediction: ...
    @overload
    async def predict_async[Result](
        self, frame: object, *, out: Result, **options: Unpack[AsyncOptions]
    ) -> Result: ...
    async def predict_async(
        self,
        frame: Any,
        *,
        format: Format = "rgb",
        out: Any = None,
        cuda_stream: Any = None,
        lazy: bool = False,
        camera: Hashable = None,
        tile: bool | int = False,
    ) -> Any:
        """`submit`, awaited, without blocking the event loop when the queue is full."""
        import asyncio

        camera = asyncio.current_task() if camera is None else camera
        feed = Feed(self._batcher, format, cuda_stream, lazy, self._delay, camera, droppable=True)
        if tile:
            return await asyncio.to_thread(predict_tiled, feed, frame, out, tile)
        return await (await asyncio.to_thread(feed.submit, frame, out))

    @overload
    def stream(
        self,
        frames: Iterable[object],
        *,
        lazy: Literal[False] = False,
        **options: Unpack[StreamOptions],
    ) -> Generator[Pixels, None, None]: ...
    @overload
    def stream(
        self, frames: Iterable[object], *, lazy: Literal[True], **options: Unpack[StreamOptions]
    ) -> Generator[Prediction, None, None]: ...
    @overload
    def stream(
        self, frames: Iterable[object], *, lazy: bool, **options: Unpack[StreamOptions]
    ) -> Generator[Pixels | Prediction, None, None]: ...
    def stream(
        self,
        frames: Iterable[Any],
        *,
        format: Format = "rgb",
        cuda_stream: Any = None,
        temporal: Temporal = "off",
        lookahead: int | None = None,
        lazy: bool = False,
        same_thread: bool = False,
    ) -> Generator[Any, None, None]:
        """Each frame's mask, in order, reading at most `max_pending` frames ahead.

        No frame is dropped. If `frames` raises, the masks of the frames before that come first.

        Args:
            temporal: "smooth" blends each frame with those before it, along optical flow.
                "fast" also runs the network on key frames only.
            lookahead: how many more frames "fast" may read ahead, to use the next key frame too.
                0 is for a live source: no mask then waits for a later frame.
            lazy: give each frame's Prediction instead of its mask.
            same_thread: read `frames` on the calling thread, as is done for GPU memory. Otherwise
                a helper thread reads it, so that a finished mask need not wait for the next frame.
        """
        if temporal not in get_args(Temporal):
            raise InputError(f"temporal is {temporal!r}; accepted: 'off', 'smooth', 'fast'")
        if lookahead is None:  # enough for every worker to have a key frame
            lookahead = FILE_GAP * self.pipeline.workers
        if not isinstance(lookahead, int | np.integer) or lookahead < 0:
            raise InputError(f"lookahead is {lookahead!r}; it is a number of frames, 0 or more")
        in_callback = self._batcher.in_callback
        delay = 0 if in_callback else self._delay
        feed = Feed(self._batcher, format, cuda_stream, lazy, delay, object(), droppable=False)
        stored = isinstance(frames, Sequence | np.ndarray)
        same_thread |= stored or in_callback or cuda_stream is not None or isinstance(frames, _TEE)

        def threaded() -> bool:
            # Whatever makes frames on a GPU relies on its thread's current context and stream.
            return not same_thread and (self.pipeline.upload_stream is None or feed.seen_on_host)

        schedule: Schedule = feed
        if temporal != "off":
            from mfnet.runtime.temporal.schedule import KeyFrames  # it needs the CPU's resizer

            schedule = KeyFrames(feed, every_frame=temporal == "smooth", lookahead=lookahead)
        room = self.max_pending + (lookahead if temporal == "fast" else 0)
        return Reader(frames, schedule, room, threaded, live=not (lookahead or stored)).results()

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
