"""A forked process has none of its parent's threads, so whatever waits for them would hang."""

import ctypes
import os
import sys

from mfnet.engines import openvino_cpu
from mfnet.errors import EngineError

_REMEDY = (
    "open Segmenters only in the workers, after the fork (no --preload for gunicorn), "
    "or use multiprocessing's 'spawn' start method"
)
_pool_owners: set[int] = set()  # the processes that have started OpenVINO's threads, or CUDA


def check_not_inherited(opened_by: int) -> None:
    if opened_by != os.getpid():
        raise EngineError(f"this Segmenter was opened before the process forked; {_REMEDY}")


def note_engine(*, on_gpu: bool) -> None:
    """OpenVINO and CUDA keep threads for the whole process, even after an engine is closed."""
    if _pool_owners or not (on_gpu or sys.modules.get("openvino")):
        return
    _pool_owners.add(os.getpid())
    if not on_gpu and hasattr(os, "register_at_fork"):
        # Freeing OpenVINO's core waits for its threads, so a child would hang as it exits.
        core = ctypes.py_object(openvino_cpu.core())
        os.register_at_fork(after_in_child=lambda: ctypes.pythonapi.Py_IncRef(core))


def check_engine_can_start() -> None:
    if _pool_owners - {os.getpid()}:
        raise EngineError(
            f"this process was forked from one that had run an engine, so it cannot; {_REMEDY}"
        )
