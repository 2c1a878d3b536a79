"""The memory that frames pass through on their way to a GPU and back."""

from collections import deque
from typing import Any

import numpy as np

from mfnet.engines import cuda
from mfnet.engines.cuda import call
from mfnet.errors import InputError
from mfnet.media.images import Pixels
from mfnet.runtime.frames import DeviceArray, Frame
from mfnet.runtime.futures import Condition


class Slot:
    """One frame's memory on its way through."""

    given: Frame
    frame: Frame  # upright
    direct: Pixels | None  # the caller's `out`, where the GPU can write it

    def __init__(self, device: cuda.Device, host: cuda.Memory) -> None:
        self.full, self.small, self.mask = device.buffer(), device.buffer(), device.buffer()
        self.host_mask = device.buffer(host)
        self.fault, self.host_fault = device.buffer(), device.buffer(host)  # set by a NaN logit
        self.host_small = device.buffer(host)  # logits, or the network's input
        self.ready, self.computed, self.done = device.event(), device.event(), device.event()

    @property
    def mask_bytes(self) -> int:
        height, width = self.frame.shape
        return 0 if self.frame.lazy or isinstance(self.frame.out, DeviceArray) else height * width


class Stages:
    """Pinned memory for pageable frames to pass through. A buffer is free again once it has been
    uploaded, so a few serve every slot, and stay in the processor's cache."""

    def __init__(self, device: cuda.Device, host: cuda.Memory) -> None:
        self._device, self._host = device, host
        self._sent: deque[tuple[cuda.Buffer, Any]] = deque()  # oldest first
        self._lock = Condition()

    def _take(self) -> tuple[cuda.Buffer, Any]:
        with self._lock:
            if len(self._sent) >= 2:  # fill one while the other is uploaded
                return self._sent.popleft()
        return self._device.buffer(self._host), self._device.event()

    def upload(self, pixels: Pixels, address: int, stream: int) -> None:
        buffer, uploaded = stage = self._take()
        try:
            call("cuEventSynchronize", uploaded)
            np.copyto(buffer.array(pixels.shape), pixels)
            call("cuMemcpyHtoDAsync", address, buffer.address, pixels.size, stream)
            call("cuEventRecord", uploaded, stream)
        finally:
            self._sent.append(stage)


def await_producer(array: DeviceArray, device: cuda.Device, stream: int, event: Any) -> None:
    """Make `stream` wait for whatever writes a caller's array."""
    where = cuda.driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    if (ordinal := call("cuPointerGetAttribute", where, array.address)) != device.ordinal:
        raise InputError(
            f"the array is on GPU {ordinal} and the segmenter on GPU {device.ordinal}; "
            f"open it with device={ordinal}"
        )
    if array.produced_on not in (None, stream):
        cuda.order(array.produced_on or 0, stream, event)
