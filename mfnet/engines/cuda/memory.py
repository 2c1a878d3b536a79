"""Device and pinned memory."""

import ctypes
import math
from contextlib import ExitStack
from typing import Literal

import numpy as np

from mfnet.engines.cuda.calls import call, driver
from mfnet.media.images import Pixels

Memory = Literal["device", "pinned", "pageable"]


class Buffer:
    """Memory that is reused, and grows on demand. Pageable is only for comparison.

    Freeing makes the whole GPU wait, so what it has outgrown is kept until `free`.
    """

    def __init__(self, kind: Memory) -> None:
        self._kind, self.address, self.size = kind, 0, 0
        self._blocks = ExitStack()

    def allocate(self, size: int) -> int:
        """Exactly this much, for a size that will not change."""
        size = max(size, 1)
        if self._kind == "device":
            address = call("cuMemAlloc", size)
            self._blocks.callback(call, "cuMemFree", address)
        elif self._kind == "pinned":
            address = call("cuMemHostAlloc", size, 0)
            self._blocks.callback(call, "cuMemFreeHost", address)
        else:
            pages = [np.empty(size, np.uint8)]
            address = pages[0].ctypes.data
            self._blocks.callback(pages.clear)
        self.address, self.size = int(address), size
        return self.address

    def reserve(self, size: int) -> int:
        """At least this much. Sizes double, so growth is rare and wastes under half."""
        return self.allocate(1 << (size - 1).bit_length()) if size > self.size else self.address

    def array(self, shape: tuple[int, ...]) -> Pixels:
        """A view of host memory, which must not outlive `free`."""
        size = math.prod(shape)
        memory = (ctypes.c_uint8 * size).from_address(self.reserve(size))
        return np.frombuffer(memoryview(memory), np.uint8).reshape(shape)

    def free(self) -> None:
        self.address, self.size = 0, 0
        self._blocks.close()


def is_pinned(array: Pixels) -> bool:
    """Whether the GPU can copy `array` whole with no help from the processor."""
    if not array.flags.c_contiguous:
        return False
    kind = driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    status, found = driver().cuPointerGetAttribute(kind, array.ctypes.data)  # fails if pageable
    return not int(status) and int(found) == int(driver().CUmemorytype.CU_MEMORYTYPE_HOST)
