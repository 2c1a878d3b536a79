"""Start-up time and peak memory, measured in a new process so that nothing is shared."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from mfnet.errors import EngineError


def footprint(
    kind: str,
    path: str,
    device: int | None,
    threads: int | None,
    model: str | None = None,
    weights: str | None = None,
) -> dict[str, Any]:
    """Of the 'bundle' at `path`, or of its model run 'eager' on the CPU or as 'eager-gpu'."""
    arguments = kind, path, device, threads, model, weights
    command = [sys.executable, "-m", __name__, json.dumps(arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise EngineError(f"{path} fails in a new process: {done.stderr.strip()[-200:]}")
    return dict(json.loads(done.stdout.splitlines()[-1]))


def _peak_host_bytes() -> int:
    if sys.platform == "linux":  # getrusage would give the parent's peak
        with open("/proc/self/status") as status:  # noqa: PTH123
            return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
    return int(psutil.Process().memory_info().rss)


def _measure(
    kind: str,
    path: str,
    device: int | None,
    threads: int | None,
    model: str | None = None,
    weights: str | None = None,
) -> dict[str, Any]:
    start = time.perf_counter()
    import numpy as np

    import mfnet
    from mfnet.engines import cuda

    frame = np.full((1080, 1920, 3), 128, np.uint8)
    if kind == "bundle":
        segmenter = mfnet.Segmenter(str(path), device=device, threads=threads)
        segmenter.predict(frame)
        seconds, on_gpu = time.perf_counter() - start, segmenter.pipeline.upload_stream is not None
        for _ in segmenter.stream([frame] * 2 * segmenter.max_pending):
            pass
    else:
        from mfnet.benchmarks.eager import eager_model
        from mfnet.bundle import Bundle

        on_gpu = kind == "eager-gpu"
        predictor = eager_model(Bundle.open(path), model, Path(weights) if weights else None)
        predictor.to(f"cuda:{device or 0}" if on_gpu else "cpu").mask(frame)
        seconds = time.perf_counter() - start
    return {
        "startup_seconds": seconds,
        "peak_host_mb": _peak_host_bytes() / 2**20,
        "device_used_bytes": cuda.used_bytes(device) if on_gpu else None,
    }


if __name__ == "__main__":
    figures = _measure(*json.loads(sys.argv[1]))
    sys.stdout.write(f"\n{json.dumps(figures)}")  # on a line of its own, whatever a model prints
