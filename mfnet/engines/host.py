"""What the CPU backends share: the processor's name, a thread count, and a safe first call."""

import functools
import os
import platform
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import psutil

from mfnet.processors import usable_cores

# The instruction sets that change how a library rounds, as Linux names them.
_SETS = (
    *("avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "avx512_fp16", "amx_int8"),
    *("asimddp", "i8mm", "sve"),
)


@functools.cache
def processor() -> str:
    """Its name and instruction sets. In a virtual machine the name alone says little."""
    facts = {}
    with suppress(OSError), Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
        pairs = (line.partition(":") for line in takewhile(str.strip, lines))
        facts = {key.strip(): value.strip() for key, _, value in pairs}
    name = facts.get("model name") or platform.processor() or platform.machine()
    flags = facts.get("flags", facts.get("Features", "")).split()
    sets = " ".join(known for known in _SETS if known in flags)
    return f"{name} ({sets})" if sets else name


def thread_count(asked: int | None) -> int:
    """0 lets the library choose, which it does well unless part of the machine is denied to us."""
    if asked:
        return asked
    if (usable := usable_cores()) >= (os.cpu_count() or 1):
        return 0
    return min(usable, psutil.cpu_count(logical=False) or usable)


def once[T](start: Callable[[], T]) -> Callable[[], T]:
    """For a function that imports a library and passes it a first array.

    pybind11 sets NumPy up on that first use, and a second thread that arrives meanwhile can
    deadlock against the GIL. Here it waits on a lock, which releases the GIL.
    """
    cached, lock = functools.cache(start), threading.Lock()

    @functools.wraps(start)
    def started() -> T:
        if cached.cache_info().currsize:  # so a forked child never meets a held lock
            return cached()
        with lock:
            return cached()

    return started
