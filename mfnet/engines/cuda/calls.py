"""Calling the CUDA driver, and finding out which GPUs it offers."""

import importlib
from typing import Any

from mfnet.engines import nvidia
from mfnet.engines.extras import install_line
from mfnet.errors import EngineError, first_line

LEGACY_STREAM = 1
_ADVICE = {
    "CUDA_ERROR_OUT_OF_MEMORY": "close other programs on the GPU, or use a smaller batch or frames",
    "CUDA_ERROR_NO_DEVICE": "check nvidia-smi and CUDA_VISIBLE_DEVICES",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "the driver was updated, so restart the machine",
}


def _bindings() -> Any:
    return importlib.import_module("cuda.bindings.driver")


def driver() -> Any:
    """Loaded on first use, so that a machine with no GPU needs no bindings."""
    return _bindings()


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


def order(first: int, then: int, event: Any) -> None:
    """Make stream `then` wait for what is now on stream `first`."""
    call("cuEventRecord", event, first)
    call("cuStreamWaitEvent", then, event, 0)
