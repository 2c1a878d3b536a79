"""The CUDA layer that every GPU backend shares, on NVIDIA's cuda-bindings."""

from mfnet.engines.cuda.calls import (
    LEGACY_STREAM,
    call,
    compute_capability,
    driver,
    gpu_count,
    gpu_name,
    obstacle,
    order,
)
from mfnet.engines.cuda.device import Device, opening, pinned_array, used_bytes
from mfnet.engines.cuda.kernels import launch
from mfnet.engines.cuda.memory import Buffer, Memory, is_pinned

__all__ = [
    "LEGACY_STREAM",
    "Buffer",
    "Device",
    "Memory",
    "call",
    "compute_capability",
    "driver",
    "gpu_count",
    "gpu_name",
    "is_pinned",
    "launch",
    "obstacle",
    "opening",
    "order",
    "pinned_array",
    "used_bytes",
]
