"""Many frames from many threads: does each mask belong to its frame, and does memory stay level?"""

import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from mfnet.engines import cuda
from mfnet.media.scenes import camouflage_scene
from mfnet.parity.measures import drift
from mfnet.runtime.segmenter import Segmenter


def soak(
    segmenter: Segmenter, frames: int, threads: int, shape: tuple[int, int] = (240, 320)
) -> dict[str, Any]:
    """Each thread reads its masks late and slowly. Memory is noted after every tenth."""
    scenes = [camouflage_scene(seed, shape)[0] for seed in range(12)]
    expected = [segmenter.predict(scene) for scene in scenes]
    # Batch sizes may round differently, so "its own" is "far nearer than any other scene's".
    nearest = min(drift(a, b) for index, a in enumerate(expected) for b in expected[:index])
    each = -(-frames // (10 * threads))

    def feed(thread: int) -> int:
        wrong, ahead = 0, deque[tuple[int, Any]]()
        for number in range(each):
            index = (thread * 5 + number * 7) % len(scenes)
            ahead.append((index, segmenter.submit(scenes[index])))
            while len(ahead) > (4 if number + 1 < each else 0):
                time.sleep(0.002)
                index, future = ahead.popleft()
                wrong += not drift(future.result(), expected[index]) < nearest / 2
        return wrong

    wrong, host, device = 0, [], []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(10):
            wrong += sum(pool.map(feed, range(threads)))
            host.append(round(psutil.Process().memory_info().rss / 2**20, 1))  # pinned included
            if segmenter.pipeline.upload_stream is not None:
                device.append(round(cuda.used_bytes(None) / 2**20, 1))
    level = all(max(series[2:]) - series[1] < 32 for series in (host, device) if series)
    return {
        "frames": 10 * threads * each,
        "wrong": wrong,
        "level": level,
        "host_mb": host,
        "device_mb": device,
    }
