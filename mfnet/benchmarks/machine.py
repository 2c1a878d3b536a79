"""The hardware and versions that a report's figures belong to."""

import platform
from contextlib import suppress
from importlib import metadata
from typing import Any

from mfnet.engines import cuda
from mfnet.engines.base import Placement
from mfnet.engines.host import processor
from mfnet.processors import usable_cores

_PACKAGES = (
    "mfnet-deploy",
    "torch",
    "openvino",
    "nncf",
    "onnxruntime",
    "onnxruntime-gpu",
    "tensorrt-cu13",
    "tensorrt-rtx-cu13",
)


def machine(placement: Placement) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return {
        "cpu": processor(),
        "threads": placement.threads or usable_cores(),
        "gpu": cuda.gpu_name(placement.device or 0) if cuda.gpu_count() else None,
        "system": platform.system(),
        "versions": versions,
    }
