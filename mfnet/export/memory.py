"""Keeping a long export's memory down."""

import ctypes
import platform

import psutil

_SMALL_BYTES = 3.5e9  # a smaller process keeps its holes, since new pages take time to fault in


def release_freed_memory() -> None:
    """The holes that one batch leaves in glibc's heap are the wrong sizes for the next, so they
    would add up to gigabytes."""
    if platform.libc_ver()[0] == "glibc" and psutil.Process().memory_info().rss > _SMALL_BYTES:
        ctypes.CDLL(None).malloc_trim(0)
