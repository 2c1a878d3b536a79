"""A CUDA driver with no GPU behind it.

Device memory is host memory, and the real kernel source runs, compiled for the CPU. Each stream
is a thread that dawdles at random, so a missing wait gives a wrong mask. It can also be an
old driver, run out of memory, or fail a call, and a capture forbids what a real one does.
"""

import collections
import ctypes
import functools
import itertools
import queue
import random
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from cuda.bindings import driver as real

from mfnet.engines import cuda, nvidia
from mfnet.engines.base import DeviceEngine
from mfnet.runtime.gpu import KERNELS

SHIM = """
#include <math.h>
#define __global__
#define __device__
static thread_local struct { int x, y; } blockIdx, blockDim, threadIdx;
typedef long long L;
typedef void (*Kernel)(L, L, L, L, L, L, L, L, L, L);
extern "C" void launch(Kernel kernel, int wide, int tall, L* a) {
    blockDim = {1, 1};
    for (blockIdx.y = 0; blockIdx.y < tall; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < wide; blockIdx.x++)
            kernel(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9]);
}
"""
HAS_DRIVER = cuda.gpu_count() > 0


def compile_for_host(path, more_source=""):
    command = ["g++", "-std=c++17", "-O2", "-shared", "-fPIC", "-x", "c++", "-", "-o", path]
    subprocess.run(command, input=(SHIM + KERNELS + more_source).encode(), check=True)
    return path


@functools.cache
def host_kernels():
    with tempfile.TemporaryDirectory() as folder:
        return ctypes.CDLL(str(compile_for_host(Path(folder, "kernels.so"))))


def view(address, shape, dtype=np.uint8):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype).reshape(shape)


class Stream:
    def __init__(self, delay):
        self.tasks, self.capturing, self.delay = queue.SimpleQueue(), None, delay
        self.spoilt = False
        threading.Thread(target=self.work, daemon=True).start()

    def work(self):
        while task := self.tasks.get():
            if self.delay and random.random() < 0.3:
                time.sleep(random.random() * self.delay)
            task()

    def put(self, task):
        (self.tasks.put if self.capturing is None else self.capturing.append)(task)

    def mark(self):
        reached = threading.Event()
        self.put(reached.set)
        return reached


class Driver:
    """With `idle`, copies and kernels do nothing, which leaves only the host's work to time."""

    def __init__(self, gpus=1, delay=0.002, idle=False):
        self.gpus, self.delay, self.idle = gpus, delay, idle
        self.live, self.memory, self.replays, self.checked = {}, {}, 0, set()
        self.numbers, self.local = itertools.count(100), threading.local()
        self.legacy = Stream(delay)
        self.version = nvidia.Driver(13_000, "580.65.06")
        self.capacity = 2**34  # bytes, of device and pinned memory together
        self.failing = {}  # by a call's name, the status that it returns
        self.calls = collections.Counter()

    def install(self, set_attribute):
        set_attribute(cuda.calls, "_bindings", lambda: self)
        set_attribute(nvidia, "driver", lambda: self.version)

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(real, name)
        method = getattr(self, "_" + name[2:])

        def function(*args):
            self.check_signature(name, args)
            free = ("cuInit", "cuDevice", "cuCtxPush")
            assert name.startswith(free) or self.contexts, f"{name} with no current context"
            self.calls[name] += 1
            result = self.failing[name] if name in self.failing else method(*args)
            if isinstance(result, real.CUresult):
                return result, None
            return (0, *result) if isinstance(result, tuple) else (0, result)

        setattr(self, name, function)
        return function

    def check_signature(self, name, args):
        """The real binding converts its arguments, and only then finds that it has no driver."""
        if name not in self.checked and not HAS_DRIVER:
            self.checked.add(name)
            try:
                getattr(real, name)(*args)
            except RuntimeError:
                return
            raise AssertionError(f"{name} ran with no driver")

    @property
    def contexts(self):
        return self.local.__dict__.setdefault("contexts", [])

    def make(self, thing):
        self.live[handle := next(self.numbers)] = thing
        return handle

    def destroy(self, handle):
        del self.live[handle]

    def stream(self, handle):
        return self.legacy if handle == cuda.LEGACY_STREAM else self.live[handle]

    def enqueue(self, stream, task):
        if not self.idle:
            self.stream(stream).put(task)

    def allocate(self, size, ordinal=0):
        """An `ordinal` of None is pinned host memory."""
        block = np.full(size, 0 if self.idle else 0xAB, np.uint8)
        self.memory[block.ctypes.data] = block, ordinal
        return block.ctypes.data

    @property
    def used(self):
        return sum(block.size for block, _ in list(self.memory.values()))

    def out_of_memory(self, size):
        return self.used + size > self.capacity and real.CUresult.CUDA_ERROR_OUT_OF_MEMORY

    def copy(self, target, source, size, stream):
        for address in () if self.idle else (target, source):
            if found := self.find(address):
                assert address + size <= found[0].ctypes.data + found[0].size, "copy overruns"
        self.enqueue(stream, lambda: ctypes.memmove(target, source, size))

    def find(self, address):
        blocks = list(self.memory.items())
        return next((b for start, b in blocks if start <= address < start + b[0].size), None)

    _EventDestroy = _GraphDestroy = _GraphExecDestroy = _ModuleUnload = destroy
    _MemcpyHtoDAsync = _MemcpyDtoHAsync = _MemcpyDtoDAsync = copy

    def _Init(self, flags):
        return None if self.gpus else real.CUresult.CUDA_ERROR_NO_DEVICE

    def _DeviceGetCount(self):
        return self.gpus

    def _DeviceGet(self, ordinal):
        return ordinal

    def _DeviceGetName(self, length, device):
        return b"Double\0junk"

    def _DeviceGetAttribute(self, attribute, device):
        return 8 if attribute.name.endswith("MAJOR") else 6

    def _DevicePrimaryCtxRetain(self, device):
        self.make(("context", device))
        return device + 1

    def _DevicePrimaryCtxRelease(self, device):
        self.destroy(next(k for k, v in list(self.live.items()) if v == ("context", device)))

    def _CtxPushCurrent(self, context):
        self.contexts.append(context)

    def _CtxPopCurrent(self):
        return self.contexts.pop()

    def _MemAlloc(self, size):
        return self.out_of_memory(size) or self.allocate(size, self.contexts[-1] - 1)

    def _MemHostAlloc(self, size, flags):
        return self.out_of_memory(size) or self.allocate(size, ordinal=None)

    def _MemFree(self, address):
        del self.memory[address]

    _MemFreeHost = _MemFree

    def _MemGetInfo(self):
        return self.capacity - self.used, self.capacity

    def _PointerGetAttribute(self, attribute, address):
        if (found := self.find(address)) is None:
            return real.CUresult.CUDA_ERROR_INVALID_VALUE
        if attribute.name.endswith("DEVICE_ORDINAL"):
            return found[1]
        kinds = real.CUmemorytype
        return int(kinds.CU_MEMORYTYPE_HOST if found[1] is None else kinds.CU_MEMORYTYPE_DEVICE)

    def _MemsetD8Async(self, address, value, size, stream):
        self.enqueue(stream, lambda: ctypes.memset(address, value, size))

    def _StreamCreate(self, flags):
        return self.make(Stream(self.delay))

    def _StreamDestroy(self, stream):
        self.live.pop(stream).tasks.put(None)

    def _StreamSynchronize(self, stream):
        if self.stream(stream).capturing is not None:
            self.stream(stream).spoilt = True
            return real.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
        assert self.stream(stream).mark().wait(60)

    def _EventCreate(self, flags):
        return self.make(None)

    def _EventRecord(self, event, stream):
        self.live[event] = None if self.idle else self.stream(stream).mark()

    def _EventSynchronize(self, event):
        assert self.live[event] is None or self.live[event].wait(60)

    def _StreamWaitEvent(self, stream, event, flags):
        if reached := self.live[event]:
            self.stream(stream).put(reached.wait)

    def _StreamBeginCapture(self, stream, mode):
        self.stream(stream).capturing, self.stream(stream).spoilt = [], False

    def _StreamEndCapture(self, stream):
        tasks, self.stream(stream).capturing = self.stream(stream).capturing, None
        if self.stream(stream).spoilt:
            return real.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
        return self.make(tasks)

    def _GraphInstantiate(self, graph, flags):
        return self.make(self.live[graph])

    def _GraphLaunch(self, graph, stream):
        self.replays += 1
        for task in self.live[graph]:
            self.stream(stream).put(task)

    def _ModuleLoadData(self, image):
        assert image.startswith(b"\x7fELF")  # NVRTC really compiled it
        return self.make("module")

    def _ModuleGetFunction(self, module, name):
        return ctypes.cast(getattr(host_kernels(), name.decode()), ctypes.c_void_p).value

    def _LaunchKernel(self, kernel, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra):
        arguments = (
            ctypes.c_void_p(kernel),
            gx * bx,
            gy * by,
            (ctypes.c_longlong * 10)(*parameters[0]),
        )
        self.enqueue(stream, lambda: host_kernels().launch(*arguments))


class DoubleEngine(DeviceEngine):
    description = "a double"

    def __init__(self, driver, network, size, ordinal=0):
        self.driver, self.network, self.size = driver, network, size
        self.device = cuda.Device(ordinal)

    def bind(self, batch, images, logits):
        source = view(images, (batch, *self.size, 3))
        target = view(logits, (batch, 1, *self.size), np.float32)
        compute = self.device.compute
        return lambda: self.driver.enqueue(compute, lambda: np.copyto(target, self.network(source)))


class GpuArray:
    """A caller's array in the double's memory, offered as PyCUDA and CuPy offer theirs."""

    def __init__(self, driver, shape, ordinal=0, stream=None):
        self.host = view(driver.allocate(int(np.prod(shape)), ordinal), shape)
        self.stream = stream

    @property
    def __cuda_array_interface__(self):
        return self.host.__array_interface__ | {"stream": self.stream, "version": 3}


class DlpackArray:
    """The same through DLPack: NumPy's capsule, relabelled as CUDA memory."""

    def __init__(self, array):
        self.array, self.streams = array, []

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None, **options):
        self.streams.append(stream)
        capsule = self.array.host.__dlpack__()
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_int32.from_address(tensor + 8).value = 2
        return capsule
