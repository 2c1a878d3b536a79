"""Keeping a long export's memory down."""

import ctypes
import platform


def release_freed_memory() -> None:
    """Between passes over the samples. The holes that one pass leaves in glibc's heap are the
    wrong sizes for the next, so they would add up to gigabytes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
