"""MFNet from a PyTorch checkpoint to production engines, with accuracy parity proven."""

import importlib
import os
from typing import TYPE_CHECKING

from mfnet.errors import (
    BackendUnavailableError,
    BundleError,
    CheckpointError,
    ClosedError,
    EngineError,
    InputError,
    MfnetError,
    ParityError,
)

if TYPE_CHECKING:
    from mfnet.export.api import export_engine
    from mfnet.models.checkpoint import load_model
    from mfnet.runtime.prediction import Prediction
    from mfnet.runtime.regions import Region, find_regions
    from mfnet.runtime.segmenter import Segmenter

# These libraries report usage unless told otherwise before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
# The hub's HTTP client overflows on a timeout of 25 days or more, which is set to mean "never".
if len(os.environ.get("HF_HUB_ETAG_TIMEOUT", "")) > 6:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "999999"

__version__ = "0.5.0"
__all__ = [
    "BackendUnavailableError",
    "BundleError",
    "CheckpointError",
    "ClosedError",
    "EngineError",
    "InputError",
    "MfnetError",
    "ParityError",
    "Prediction",
    "Region",
    "Segmenter",
    "export_engine",
    "find_regions",
    "load_model",
]

_LAZY = {
    "export_engine": "mfnet.export.api",
    "load_model": "mfnet.models.checkpoint",
    "Segmenter": "mfnet.runtime.segmenter",
    "Prediction": "mfnet.runtime.prediction",
    "Region": "mfnet.runtime.regions",
    "find_regions": "mfnet.runtime.regions",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'mfnet' has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)
