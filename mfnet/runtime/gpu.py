"""The pipeline of every GPU engine.

    upload stream     pinned memory -> device, shrink
    compute stream    gather the batch, replay its CUDA graph, enlarge
    download stream   device -> pinned memory

Events order the three, so each works on a different batch at once. The caller's own pinned arrays
are read and written in place; others are copied through ours.
"""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any

import numpy as np

from mfnet.engines import cuda
from mfnet.engines.base import DeviceEngine
from mfnet.engines.cuda import call
from mfnet.errors import EngineError
from mfnet.media.images import Floats, Pixels, Size
from mfnet.runtime.counters import Counters
from mfnet.runtime.frames import DeviceArray, Frame, dense_strides
from mfnet.runtime.gpu_memory import Slot, Stages, await_producer
from mfnet.runtime.launchers import Launchers
from mfnet.runtime.pipeline import Pipeline, non_finite, prediction_for
from mfnet.runtime.yuv import LUMA, Planes, rgb_from_yuv_matrix

KERNELS = files("mfnet.runtime").joinpath("kernels.cu").read_text(encoding="utf-8")


class GpuPipeline(Pipeline):
    def __init__(
        self, engine: DeviceEngine, size: Size, max_batch: int, *, pinned: bool = True
    ) -> None:
        self._host: cuda.Memory = "pinned" if pinned else "pageable"
        self.device, self.size, self.max_batch = engine.device, size, max_batch
        self.description, self.counters = engine.description, Counters()
        self.upload_stream = self.device.upload
        self._free: list[Slot] = []
        self._stages = Stages(self.device, self._host)
        self._enqueuing = threading.Lock()
        self._launchers = Launchers()
        try:
            with self.device.current():
                self._prepare(engine)
        except BaseException:
            with suppress(EngineError):  # after a fault on the GPU, every call repeats it
                self.close()
            raise

    def _prepare(self, engine: DeviceEngine) -> None:
        device, pixels = self.device, math.prod(self.size)
        self._shrink, self._enlarge = device.kernels(KERNELS, ("shrink", "enlarge"))
        self._images = device.buffer().allocate(self.max_batch * pixels * 3)
        self._logits = device.buffer().allocate(self.max_batch * pixels * 4)
        call("cuMemsetD8Async", self._images, 128, self.max_batch * pixels * 3, device.compute)
        self._matrices: dict[str, int] = {}
        for format in LUMA:
            matrix = np.ascontiguousarray(rgb_from_yuv_matrix(LUMA[format]), np.float32)
            self._matrices[format] = address = device.buffer().allocate(matrix.nbytes)
            call("cuMemcpyHtoDAsync", address, matrix.ctypes.data, matrix.nbytes, device.compute)
            call("cuStreamSynchronize", device.compute)
        self._launchers.bind(engine, self.max_batch, self._images, self._logits)
        self._engine, self.batch_sizes = engine, tuple(self._launchers.by_batch)
        self.capture_error = self._launchers.capture_error

    def _upload(self, slot: Slot, stream: int) -> bool:
        """Returns whether the GPU has yet to read the caller's host memory."""
        frame, size, borrowed = slot.frame, self.size, False
        pixels, out = frame.pixels, frame.out
        assert not isinstance(pixels, Planes)
        for array in (pixels, out):
            if isinstance(array, DeviceArray):
                await_producer(array, self.device, stream, slot.ready)
        slot.direct = out if isinstance(out, np.ndarray) and cuda.is_pinned(out) else None
        # The slot's memory can run out, so it is reserved before anything is enqueued.
        small = slot.small.reserve(math.prod(size) * 3)
        slot.mask.reserve(slot.mask_bytes)
        slot.host_mask.reserve(slot.mask_bytes if slot.direct is None else 0)
        slot.host_small.reserve(math.prod(size) * 4 if frame.lazy else 0)
        slot.fault.reserve(1)
        slot.host_fault.reserve(1)
        if isinstance(pixels, DeviceArray):
            address, strides = pixels.address, pixels.strides
        else:
            address, strides = slot.full.reserve(pixels.size), dense_strides(pixels.shape)
            if borrowed := cuda.is_pinned(pixels):
                call("cuMemcpyHtoDAsync", address, pixels.ctypes.data, pixels.size, stream)
            else:
                self._stages.upload(pixels, address, stream)
        row, column, channel = (*strides, 0)[:3]
        if frame.format == "bgr":
            address, channel = address + 2 * channel, -channel
        source = address, *frame.shape, row, column, channel, self._matrices.get(frame.format, 0)
        cuda.launch(self._shrink, *size[::-1], stream, *source, small, *size)
        call("cuEventRecord", slot.ready, stream)
        return borrowed

    def stage(self, frame: Frame, stream: int | None) -> Slot:
        with self.device.current():
            try:
                slot = self._free.pop()
            except IndexError:  # the ring grows to the most frames ever in flight
                slot = Slot(self.device, self._host)
            slot.given, slot.frame = frame, frame.upright()
            try:
                with self.counters.timing("upload"):
                    borrowed = self._upload(slot, stream or self.device.upload)
            except BaseException:
                self.release(slot)
                raise
            # With no stream to order it on, we cannot know when the caller next writes the frame.
            if borrowed or (stream is None and isinstance(frame.pixels, DeviceArray)):
                with self.counters.timing("device wait"):
                    call("cuEventSynchronize", slot.ready)
        return slot

    def shrunk(self, frame: Frame, stream: int | None) -> Pixels:
        slot, shape = self.stage(frame, stream), (*self.size, 3)
        try:
            with self.device.current():
                download, target = self.device.download, slot.host_small.reserve(math.prod(shape))
                call("cuStreamWaitEvent", download, slot.ready, 0)
                call("cuMemcpyDtoHAsync", target, slot.small.address, math.prod(shape), download)
                call("cuEventRecord", slot.done, download)
                call("cuEventSynchronize", slot.done)
                return slot.host_small.array(shape).copy()
        finally:
            self.release(slot)

    def _return_logits(self, slot: Slot, logits: int) -> None:
        """On the compute stream, since the next batch writes over them."""
        compute, count = self.device.compute, math.prod(self.size) * 4
        call("cuMemcpyDtoHAsync", slot.host_small.address, logits, count, compute)
        call("cuEventRecord", slot.done, compute)

    def _return_mask(self, slot: Slot, logits: int) -> None:
        compute, download = self.device.compute, self.device.download
        (height, width), out = slot.frame.shape, slot.frame.out
        fault = slot.fault.address
        address, strides = slot.mask.address, (width, 1)
        if isinstance(out, DeviceArray):
            address, strides = out.address, (out.strides[0], out.strides[1])
        call("cuMemsetD8Async", fault, 0, 1, compute)
        arguments = logits, *self.size, address, height, width
        cuda.launch(self._enlarge, width, height, compute, *arguments, *strides, fault)
        cuda.order(compute, download, slot.computed)
        call("cuMemcpyDtoHAsync", slot.host_fault.address, fault, 1, download)
        if slot.mask_bytes:
            target = slot.host_mask.address if slot.direct is None else slot.direct.ctypes.data
            call("cuMemcpyDtoHAsync", target, address, slot.mask_bytes, download)
        call("cuEventRecord", slot.done, download)

    def _enqueue(self, slots: Sequence[Slot]) -> None:
        compute, pixels = self.device.compute, math.prod(self.size)
        for index, slot in enumerate(slots):
            call("cuStreamWaitEvent", compute, slot.ready, 0)
            place = self._images + index * pixels * 3
            call("cuMemcpyDtoDAsync", place, slot.small.address, pixels * 3, compute)
        self._launchers.launch(len(slots))
        for index, slot in enumerate(slots):
            give = self._return_logits if slot.frame.lazy else self._return_mask
            give(slot, self._logits + index * pixels * 4)

    def _collect(self, slot: Slot) -> Any:
        with self.counters.timing("device wait"):
            call("cuEventSynchronize", slot.done)
        with self.counters.timing("mask"):
            frame, (height, width) = slot.frame, self.size
            if frame.lazy:
                logits = slot.host_small.array((height, width * 4)).view(np.float32)
                return prediction_for(slot.given, logits.copy())
            if slot.host_fault.array((1,))[0]:
                return non_finite()
            if frame.out is None:
                return slot.host_mask.array(frame.shape).copy()
            if slot.direct is None and not isinstance(frame.out, DeviceArray):
                np.copyto(frame.out, slot.host_mask.array(frame.shape))
            return frame.result

    def run(self, staged: Sequence[Slot], *, alone: bool) -> list[Any]:
        with self.device.current():
            try:
                with self._enqueuing, self.counters.timing("enqueue"):
                    self._enqueue(staged)
            except BaseException:  # the slots are about to be reused
                for stream in (self.device.compute, self.device.download):
                    call("cuStreamSynchronize", stream)
                raise
            return [self._collect(slot) for slot in staged]

    def engine_only(self, images: Pixels, *, alone: bool = True) -> Callable[[], object]:
        def finish(enqueue: Callable[[], object]) -> None:
            with self.device.current():
                with self._enqueuing:
                    enqueue()
                call("cuStreamSynchronize", self.device.compute)

        dense = np.ascontiguousarray(images)
        copy = self._images, dense.ctypes.data, dense.nbytes, self.device.compute
        finish(lambda: call("cuMemcpyHtoDAsync", *copy))
        return lambda: finish(lambda: self._launchers.launch(len(images)))

    def logits(self, images: Pixels) -> Floats:
        logits = np.empty((len(images), 1, *self.size), np.float32)
        self.engine_only(images)()
        with self.device.current():
            copy = logits.ctypes.data, self._logits, logits.nbytes, self.device.compute
            call("cuMemcpyDtoHAsync", *copy)
            call("cuStreamSynchronize", self.device.compute)
        return logits

    def empty(self, shape: tuple[int, ...]) -> Pixels:
        return cuda.pinned_array(self.device.ordinal, shape)

    def release(self, staged: Slot) -> None:
        with self.device.current():
            call("cuEventSynchronize", staged.ready)  # a cancelled frame may still be uploading
        del staged.given, staged.frame
        staged.direct = None
        self._free.append(staged)

    def close(self) -> None:
        self._launchers.by_batch.clear()
        self.device.close()
        self.__dict__.pop("_engine", None)
