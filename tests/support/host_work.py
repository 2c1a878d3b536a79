"""A benchmark: the host's work for a 1080p frame on the GPU path, with an idle device double.

python -m tests.support.host_work
"""

import time

import numpy as np

import mfnet
from mfnet.engines import cuda
from mfnet.runtime.gpu import GpuPipeline
from tests.support.device_double import DoubleEngine, Driver

if __name__ == "__main__":
    driver = Driver(delay=0, idle=True)
    cuda.driver = lambda: driver
    frames = np.random.default_rng(0).integers(0, 256, (24, 1080, 1920, 3), np.uint8)
    outs = np.ones(frames.shape[:3], np.uint8)
    with mfnet.Segmenter.over(GpuPipeline(DoubleEngine(driver, None, 416), 416, 8)) as segmenter:
        rounds = []
        for _ in range(40):
            start = time.process_time()
            for future in [segmenter.submit(f, out=o) for f, o in zip(frames, outs, strict=True)]:
                future.result()
            rounds.append((time.process_time() - start) / len(frames))
    print(f"{1000 * np.median(rounds):.2f} ms of processor time a frame, over all threads")
