"""The pipeline of every GPU engine.

    upload stream     pinned slot -> device, shrink
    compute stream    gather the batch, replay its CUDA graph, enlarge
    download stream   device -> pinned slot

Events order the three, so each works on a different batch at once.
"""

import threading
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any

import numpy as np

from mfnet.engines import cuda
from mfnet.engines.base import DeviceEngine
from mfnet.engines.cuda import call
from mfnet.errors import InputError
from mfnet.media.images import Pixels
from mfnet.runtime.counters import Counters
from mfnet.runtime.frames import LUMA, DeviceArray, Frame, rgb_from_yuv_matrix
from mfnet.runtime.pipeline import Pipeline, non_finite

KERNELS = files("mfnet.runtime").joinpath("kernels.cu").read_text(encoding="utf-8")


class _Slot:
    """One frame's memory on its way through. A mask's last byte is its fault flag."""

    frame: Frame

    def __init__(self, device: cuda.Device, host: cuda.Memory) -> None:
        self.host_in, self.host_out = device.buffer(host), device.buffer(host)
        self.full, self.small, self.mask = device.buffer(), device.buffer(), device.buffer()
        self.ready, self.computed, self.done = device.event(), device.event(), device.event()

    @property
    def mask_bytes(self) -> int:
        height, width = self.frame.shape
        return 0 if isinstance(self.frame.out, DeviceArray) else height * width


class GpuPipeline(Pipeline):
    def __init__(
        self, engine: DeviceEngine, size: int, max_batch: int, *, pinned: bool = True
    ) -> None:
        self._host: cuda.Memory = "pinned" if pinned else "pageable"
        self.device, self._size, self.max_batch = engine.device, size, max_batch
        self.description, self.counters = engine.description, Counters()
        self.upload_stream = self.device.upload
        self._free: list[_Slot] = []
        self._enqueuing = threading.Lock()
        self._launchers: dict[int, Callable[[], None]] = {}
        try:
            with self.device.current():
                self._prepare(engine)
        except BaseException:
            self.close()
            raise

    def _prepare(self, engine: DeviceEngine) -> None:
        device, pixels = self.device, self._size**2
        self._shrink, self._enlarge = device.kernels(KERNELS, ("shrink", "enlarge"))
        self._images = device.buffer().reserve(self.max_batch * pixels * 3)
        self._logits = device.buffer().reserve(self.max_batch * pixels * 4)
        call("cuMemsetD8Async", self._images, 128, self.max_batch * pixels * 3, device.compute)
        self._matrices: dict[str, int] = {}
        for format in LUMA:
            matrix = np.ascontiguousarray(rgb_from_yuv_matrix(format), np.float32)
            self._matrices[format] = address = device.buffer().reserve(matrix.nbytes)
            call("cuMemcpyHtoDAsync", address, matrix.ctypes.data, matrix.nbytes, device.compute)
            call("cuStreamSynchronize", device.compute)
        powers = (2**n for n in range((self.max_batch - 1).bit_length()))
        for batch in (*powers, self.max_batch):
            enqueue = engine.bind(batch, self._images, self._logits)
            for _ in range(2):  # whatever an engine sets up lazily must precede the capture
                enqueue()
                call("cuStreamSynchronize", device.compute)
            self._launchers[batch] = device.capture(enqueue) if engine.capturable else enqueue
        self._engine = engine

    def _await_producer(self, array: DeviceArray, stream: int, slot: _Slot) -> None:
        where = cuda.driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        if (ordinal := call("cuPointerGetAttribute", where, array.address)) != self.device.ordinal:
            raise InputError(
                f"the array is on GPU {ordinal} and the segmenter on GPU {self.device.ordinal}; "
                f"open it with device={ordinal}"
            )
        if array.produced_on not in (None, stream):
            cuda.order(array.produced_on or 0, stream, slot.ready)

    def _upload(self, slot: _Slot, stream: int) -> None:
        frame, size = slot.frame, self._size
        for array in (frame.pixels, frame.out):
            if isinstance(array, DeviceArray):
                self._await_producer(array, stream, slot)
        # Everything that can run out of memory happens before anything is enqueued.
        small = slot.small.reserve(size * size * 3)
        slot.mask.reserve(slot.mask_bytes + 1)
        slot.host_out.reserve(slot.mask_bytes + 1)
        if isinstance(frame.pixels, DeviceArray):
            address, strides = frame.pixels.address, frame.pixels.strides
        else:
            pinned = slot.host_in.array(frame.pixels.shape)
            address, strides = slot.full.reserve(pinned.size), pinned.strides
            np.copyto(pinned, frame.pixels)
            call("cuMemcpyHtoDAsync", address, slot.host_in.address, pinned.size, stream)
        row, column, channel = (*strides, 0)[:3]
        if frame.format == "bgr":
            address, channel = address + 2 * channel, -channel
        source = address, *frame.shape, row, column, channel, self._matrices.get(frame.format, 0)
        cuda.launch(self._shrink, size, size, stream, *source, small, size)
        call("cuEventRecord", slot.ready, stream)

    def stage(self, frame: Frame, stream: int | None) -> _Slot:
        with self.device.current():
            try:
                slot = self._free.pop()
            except IndexError:  # the ring grows to the most frames ever in flight
                slot = _Slot(self.device, self._host)
            slot.frame = frame
            try:
                with self.counters.timing("upload"):
                    self._upload(slot, stream or self.device.upload)
            except BaseException:
                self.release(slot)
                raise
            if stream is None and isinstance(frame.pixels, DeviceArray):
                call("cuEventSynchronize", slot.ready)  # we cannot know where it is next written
        return slot

    def _launch(self, frames: int) -> None:
        self._launchers[min(batch for batch in self._launchers if batch >= frames)]()

    def _enqueue(self, slots: Sequence[_Slot]) -> None:
        compute, download, size = self.device.compute, self.device.download, self._size
        image_bytes = size * size * 3
        for index, slot in enumerate(slots):
            call("cuStreamWaitEvent", compute, slot.ready, 0)
            place = self._images + index * image_bytes
            call("cuMemcpyDtoDAsync", place, slot.small.address, image_bytes, compute)
        self._launch(len(slots))
        for index, slot in enumerate(slots):
            (height, width), out = slot.frame.shape, slot.frame.out
            fault = slot.mask.address + slot.mask_bytes
            address, strides = slot.mask.address, (width, 1)
            if isinstance(out, DeviceArray):
                address, strides = out.address, (out.strides[0], out.strides[1])
            call("cuMemsetD8Async", fault, 0, 1, compute)
            arguments = self._logits + index * size * size * 4, size, address, height, width
            cuda.launch(self._enlarge, width, height, compute, *arguments, *strides, fault)
            cuda.order(compute, download, slot.computed)
            copied = slot.host_out.address, slot.mask.address, slot.mask_bytes + 1
            call("cuMemcpyDtoHAsync", *copied, download)
            call("cuEventRecord", slot.done, download)

    def _collect(self, slot: _Slot) -> Any:
        with self.counters.timing("device wait"):
            call("cuEventSynchronize", slot.done)
        with self.counters.timing("mask"):
            frame, pinned = slot.frame, slot.host_out.array((slot.mask_bytes + 1,))
            if pinned[-1]:
                return non_finite()
            if frame.out is None:
                return pinned[:-1].reshape(frame.shape).copy()
            if not isinstance(frame.out, DeviceArray):
                np.copyto(frame.out, pinned[:-1].reshape(frame.shape))
            return frame.result

    def run(self, staged: Sequence[_Slot], *, alone: bool) -> list[Any]:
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
        return lambda: finish(lambda: self._launch(len(images)))

    def release(self, staged: _Slot) -> None:
        with self.device.current():
            call("cuEventSynchronize", staged.ready)  # a cancelled frame may still be uploading
        del staged.frame
        self._free.append(staged)

    def close(self) -> None:
        self._launchers.clear()
        self.device.close()
        self.__dict__.pop("_engine", None)
