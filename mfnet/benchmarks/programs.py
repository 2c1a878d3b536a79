"""Timing a whole program, start-up included."""

import subprocess
import sys
import time

from mfnet.errors import EngineError


def python_seconds(*arguments: object) -> float:
    """How long a new Python takes to run with these arguments."""
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise EngineError(f"the program that is timed fails: {last_line}")
    return time.perf_counter() - start
