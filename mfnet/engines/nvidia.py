"""The NVIDIA driver's version. It is asked directly, so that no package need be installed."""

import ctypes
import functools
import sys
from contextlib import suppress
from dataclasses import dataclass

# Every GPU extra is built for CUDA 13, which came with driver 580.
_CUDA_NEEDED, _RELEASE_NEEDED = 13_000, 580
_CUDA, _NVML = (
    ("nvcuda.dll", "nvml.dll") if sys.platform == "win32" else ("libcuda.so.1", "libnvidia-ml.so.1")
)


@dataclass(frozen=True)
class Driver:
    cuda: int  # the newest that it supports: 13_010 is 13.1
    release: str | None  # such as 580.65.06

    def __str__(self) -> str:
        cuda = f"CUDA {self.cuda // 1000}.{self.cuda % 1000 // 10}"
        return f"driver {self.release} for {cuda}" if self.release else f"a driver for {cuda}"

    @property
    def problem(self) -> str | None:
        if self.cuda >= _CUDA_NEEDED:
            return None
        return (
            f"this machine has {self}, which is too old; install NVIDIA driver "
            f"{_RELEASE_NEEDED} or later (nvidia.com/drivers) and restart"
        )


def _release() -> str | None:
    with suppress(OSError, AttributeError):
        nvml, text = ctypes.CDLL(_NVML), ctypes.create_string_buffer(80)
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlSystemGetDriverVersion(text, len(text))
            nvml.nvmlShutdown()
        return text.value.decode() or None
    return None


@functools.cache
def driver() -> Driver | None:
    version = ctypes.c_int()
    with suppress(OSError, AttributeError):
        ctypes.CDLL(_CUDA).cuDriverGetVersion(ctypes.byref(version))
    return Driver(version.value, _release()) if version.value else None
