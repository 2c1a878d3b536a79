"""One GPU's primary context, which owns the memory, streams, events and graphs made in it."""

import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from mfnet.engines import nvidia
from mfnet.engines.cuda.calls import call, compute_capability, driver, gpu_count, gpu_name, obstacle
from mfnet.engines.cuda.kernels import compile_kernels
from mfnet.engines.cuda.memory import Buffer, Memory
from mfnet.errors import BackendUnavailableError, EngineError
from mfnet.media.images import Pixels


class Device:
    """Owns all that it makes, until `close`. Use it inside `with device.current():`."""

    def __init__(self, ordinal: int | None) -> None:
        if why := obstacle():
            raise BackendUnavailableError(
                f"a GPU is needed, and {why} (without one, export with --target cpu)"
            )
        self.ordinal, count = ordinal or 0, gpu_count()
        if not 0 <= self.ordinal < count:
            raise BackendUnavailableError(f"GPU {self.ordinal} is needed, and CUDA finds {count}")
        self.name = gpu_name(self.ordinal)
        self.description = f"{self.name}, with {nvidia.driver()}"
        self._handle = call("cuDeviceGet", self.ordinal)
        self._context = call("cuDevicePrimaryCtxRetain", self._handle)
        self._owned = ExitStack()
        with self.current():
            self.upload, self.compute, self.download = (self._stream() for _ in range(3))

    @contextmanager
    def current(self) -> Iterator[None]:
        """Pushed and popped, so the calling thread keeps whichever GPU it had chosen."""
        call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")

    def _own(self, handle: Any, destroy: str) -> Any:
        self._owned.callback(call, destroy, handle)
        return handle

    def on_close(self, release: Callable[[], object]) -> None:
        self._owned.callback(release)

    def _stream(self) -> int:
        flags = driver().CUstream_flags.CU_STREAM_NON_BLOCKING
        return int(self._own(call("cuStreamCreate", int(flags)), "cuStreamDestroy"))

    def event(self, *, timing: bool = False) -> Any:
        """One that a thread sleeps on, not spins on."""
        names = driver().CUevent_flags
        flags = int(names.CU_EVENT_BLOCKING_SYNC)
        flags |= 0 if timing else int(names.CU_EVENT_DISABLE_TIMING)
        return self._own(call("cuEventCreate", flags), "cuEventDestroy")

    def buffer(self, kind: Memory = "device") -> Buffer:
        buffer = Buffer(kind)
        self.on_close(buffer.free)
        return buffer

    def kernels(self, source: str, names: Sequence[str]) -> list[Any]:
        cubin = compile_kernels(source, compute_capability(self.ordinal))
        module = self._own(call("cuModuleLoadData", cubin), "cuModuleUnload")
        return [call("cuModuleGetFunction", module, name.encode()) for name in names]

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Record what `enqueue` puts on the compute stream, and return a function to replay it."""
        mode = driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        call("cuStreamBeginCapture", self.compute, mode)
        try:
            enqueue()
        except BaseException:
            with suppress(EngineError):  # this would only say that the capture was spoilt
                call("cuGraphDestroy", call("cuStreamEndCapture", self.compute))
            raise
        graph = self._own(call("cuStreamEndCapture", self.compute), "cuGraphDestroy")
        runnable = self._own(call("cuGraphInstantiate", graph, 0), "cuGraphExecDestroy")
        return functools.partial(call, "cuGraphLaunch", runnable, self.compute)

    def close(self) -> None:
        try:
            with self.current(), self._owned:
                for stream in (self.upload, self.compute, self.download):
                    call("cuStreamSynchronize", stream)
        finally:
            call("cuDevicePrimaryCtxRelease", self._handle)


@contextmanager
def opening(ordinal: int | None) -> Iterator[Device]:
    """A current device for an engine to be built on. It stays open unless the block fails."""
    device = Device(ordinal)
    try:
        with device.current():
            yield device
    except BaseException:
        with suppress(EngineError):  # after a fault on the GPU, every call repeats it
            device.close()
        raise


def pinned_array(ordinal: int, shape: tuple[int, ...]) -> Pixels:
    """Page-locked memory that lives as long as the array, or any view of it, does."""
    with opening(ordinal) as device:
        buffer = device.buffer("pinned")
        buffer.allocate(math.prod(shape))
        array = buffer.array(shape)
    owner = array.base  # NumPy makes every view of `array` refer to this
    weakref.finalize(owner, device.close).atexit = False
    return array


def used_bytes(ordinal: int | None) -> int:
    """On the whole GPU, by every process."""
    with closing(Device(ordinal)) as device, device.current():
        free, total = call("cuMemGetInfo")
    return int(total - free)
