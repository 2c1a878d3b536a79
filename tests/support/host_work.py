"""A benchmark: the host's work for a 1080p frame on the GPU path, with an idle device double.

python -m tests.support.host_work
"""

import time

import numpy as np

import mfnet
from mfnet.runtime.gpu import GpuPipeline
from tests.support.device_double import DoubleEngine, Driver

COUNT = 24


def milliseconds(segmenter, empty, distinct):
    """Processor time a frame, over all threads, cycling through `distinct` frames."""
    frames, outs = empty((distinct, 1080, 1920, 3)), empty((COUNT, 1080, 1920))
    frames[...], outs[...] = np.random.default_rng(0).integers(0, 256, (1920, 3)), 0
    rounds = []
    for _ in range(40):
        start = time.process_time()
        for future in [segmenter.submit(frames[n % distinct], out=outs[n]) for n in range(COUNT)]:
            future.result()
        rounds.append((time.process_time() - start) / COUNT)
    return 1000 * np.median(rounds)


if __name__ == "__main__":
    driver = Driver(delay=0, idle=True)
    driver.install(setattr)
    with mfnet.Segmenter.over(
        GpuPipeline(DoubleEngine(driver, None, (416, 416)), (416, 416), 8)
    ) as segmenter:
        for label, empty, distinct in (
            ("arrays from Segmenter.empty", segmenter.empty, COUNT),
            ("ordinary arrays, one frame buffer", lambda shape: np.empty(shape, np.uint8), 1),
            ("ordinary arrays, 24 frame buffers", lambda shape: np.empty(shape, np.uint8), COUNT),
        ):
            print(f"{milliseconds(segmenter, empty, distinct):.2f} ms a frame: {label}")
