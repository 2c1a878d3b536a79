"""Compiling our own kernels with NVRTC, and launching them."""

import ctypes
import functools
import importlib
from typing import Any

from mfnet.engines.cuda.calls import call, checked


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


def launch(kernel: Any, width: int, height: int, stream: int, *args: int) -> None:
    """One thread a pixel. Every argument, pointers included, travels as 64 bits."""
    grid, block = (-(-width // 32), -(-height // 8), 1), (32, 8, 1)
    parameters = (args, (ctypes.c_longlong,) * len(args))
    call("cuLaunchKernel", kernel, *grid, *block, 0, stream, parameters, 0)
