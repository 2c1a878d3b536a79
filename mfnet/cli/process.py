"""What a command does to its process, and a library must not: logging, exits, the allocator."""

import atexit
import ctypes
import gc
import logging
import platform
import signal
import sys
import threading
from collections.abc import Callable

from mfnet.errors import MfnetError
from mfnet.progress import log

INTERRUPTED = 130  # the exit status
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """Stop glibc handing each large tensor back to the kernel, which halves PyTorch's speed."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_ARENA_MAX, 1)  # other threads' arenas would still give theirs back
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _on_termination(handler: Callable[..., object]) -> None:
    """kill, and a terminal that closes, unless nohup has said to ignore that."""
    signal.signal(signal.SIGTERM, handler)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, handler)


def stop_on_signals() -> threading.Event:
    """From now on an interrupt sets the event, so that the command can finish its file."""
    stop = threading.Event()
    signal.signal(signal.SIGINT, lambda *_: stop.set())
    _on_termination(lambda *_: stop.set())
    return stop


def _skip_last_collection() -> None:
    """It takes 0.15 s. PyTorch's compiler would list what is left uncollected as leaks."""
    if "torch" not in sys.modules:
        gc.freeze()


def run(app: Callable[[], object]) -> None:
    """Run a command. A failure that the user can mend is one line and exit status 1."""
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    _on_termination(signal.default_int_handler)
    atexit.register(_skip_last_collection)
    try:
        app()
    except (MfnetError, OSError) as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        extra = {"ray": "ray", "nncf": "peers", "av": "cpu"}.get(str(error.name), "export")
        sys.exit(f'error: {error.name} is not installed; in the checkout: pip install ".[{extra}]"')
