"""One GPU's primary context, with its memory, streams, events and graphs, for every backend."""

import ctypes
import functools
import importlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, Literal

import numpy as np

from mfnet.engines import nvidia
from mfnet.engines.extras import install_line
from mfnet.errors import BackendUnavailableError, EngineError, first_line
from mfnet.media.images import Pixels

LEGACY_STREAM = 1
Memory = Literal["device", "pinned", "pageable"]
_ADVICE = {
    "CUDA_ERROR_OUT_OF_MEMORY": "close other programs on the GPU, or use a smaller batch or frames",
    "CUDA_ERROR_NO_DEVICE": "check nvidia-smi and CUDA_VISIBLE_DEVICES",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "the driver was updated, so restart the machine",
}


def driver() -> Any:
    return importlib.import_module("cuda.bindings.driver")


def checked(name: str, result: tuple[Any, ...]) -> Any:
    """The bindings return (status, values...) and never raise."""
    status, *values = result
    if int(status):
        error = getattr(status, "name", status)
        advice = f"; {_ADVICE[error]}" if error in _ADVICE else ""
        raise EngineError(f"{name} failed with {error}{advice}")
    return values[0] if len(values) == 1 else values


def call(name: str, *args: Any) -> Any:
    return checked(name, getattr(driver(), name)(*args))


def obstacle() -> str | None:
    """Why no GPU can be used here, if none can, with the way out."""
    if (installed := nvidia.driver()) is None:
        return "there is no NVIDIA GPU here, or no driver for it"
    if problem := installed.problem or install_line("cuda.bindings", "cuda"):
        return problem
    try:
        call("cuInit", 0)
    except (ImportError, RuntimeError, EngineError) as error:
        return f"CUDA does not start: {first_line(error)}"
    return None if call("cuDeviceGetCount") else "CUDA finds no GPU"


def gpu_count() -> int:
    """Of those that can be used."""
    return 0 if obstacle() else int(call("cuDeviceGetCount"))


def gpu_name(ordinal: int = 0) -> str:
    return str(call("cuDeviceGetName", 128, call("cuDeviceGet", ordinal)).split(b"\0")[0].decode())


def compute_capability(ordinal: int = 0) -> int:
    """86 for an RTX 3090."""
    names, handle = driver().CUdevice_attribute, call("cuDeviceGet", ordinal)
    major = call("cuDeviceGetAttribute", names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle)
    minor = call("cuDeviceGetAttribute", names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle)
    return int(10 * major + minor)


@functools.cache
def compile_kernels(source: str, capability: int) -> bytes:
    nvrtc = importlib.import_module("cuda.bindings.nvrtc")

    def run(name: str, *args: Any) -> Any:
        return checked(name, getattr(nvrtc, name)(*args))

    program = run("nvrtcCreateProgram", source.encode(), b"kernels.cu", 0, [], [])
    run("nvrtcCompileProgram", program, 1, [f"--gpu-architecture=sm_{capability}".encode()])
    cubin = bytes(run("nvrtcGetCUBINSize", program))
    run("nvrtcGetCUBIN", program, cubin)
    run("nvrtcDestroyProgram", program)
    return cubin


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


def is_pinned(array: Pixels) -> bool:
    """Whether the GPU can copy `array` whole with no help from the processor."""
    if not array.flags.c_contiguous:
        return False
    kind = driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    status, found = driver().cuPointerGetAttribute(kind, array.ctypes.data)  # fails if pageable
    return not int(status) and int(found) == int(driver().CUmemorytype.CU_MEMORYTYPE_HOST)


def launch(kernel: Any, width: int, height: int, stream: int, *args: int) -> None:
    """One thread a pixel. Every argument, pointers included, travels as 64 bits."""
    grid, block = (-(-width // 32), -(-height // 8), 1), (32, 8, 1)
    parameters = (args, (ctypes.c_longlong,) * len(args))
    call("cuLaunchKernel", kernel, *grid, *block, 0, stream, parameters, 0)


def order(first: int, then: int, event: Any) -> None:
    """Make stream `then` wait for what is now on stream `first`."""
    call("cuEventRecord", event, first)
    call("cuStreamWaitEvent", then, event, 0)


def used_bytes(ordinal: int | None) -> int:
    """On the whole GPU, by every process."""
    with closing(Device(ordinal)) as device, device.current():
        free, total = call("cuMemGetInfo")
    return int(total - free)
