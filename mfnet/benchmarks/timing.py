"""What is timed of a segmenter, and the figures that come of it."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from mfnet.media.images import Pixels, Size, resize_like_authors
from mfnet.runtime.segmenter import Segmenter
from mfnet.timing import Trial, latencies


def _rate(run: Callable[[], object], batch: int, threads: int, seconds: float) -> list[float]:
    """Images a second with `threads` callers, from the first start to the last finish."""
    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        runs = sum(pool.map(lambda _: len(latencies(run, seconds)), range(threads)))
        return [runs * batch / (time.perf_counter() - start)]


def stream_rate(segmenter: Segmenter, frames: Sequence[Pixels], seconds: float) -> list[float]:
    """Frames a second from host arrays to host masks, filling and draining included."""
    start = time.perf_counter()
    source = itertools.takewhile(
        lambda _: time.perf_counter() < start + seconds, itertools.cycle(frames)
    )
    count = sum(1 for _ in segmenter.stream(itertools.chain(frames[:1], source)))
    return [count / (time.perf_counter() - start)]


def trials_of(
    segmenter: Segmenter, frames: Sequence[Pixels], size: Size, batches: Sequence[int]
) -> dict[str | tuple[int, int], Trial]:
    """Named trials, and one of the engine alone for each (batch size, number of callers)."""
    pipeline, cycle = segmenter.pipeline, itertools.cycle(frames)
    small = np.stack([resize_like_authors(next(cycle), size) for _ in range(max(batches))])
    trials: dict[str | tuple[int, int], Trial] = {
        "engine": partial(latencies, pipeline.engine_only(small[:1])),
        "predict": partial(latencies, lambda: segmenter.predict(next(cycle))),
        "stream": partial(stream_rate, segmenter, frames),
    }
    for batch, callers in itertools.product(batches, {1, pipeline.streams}):
        run = pipeline.engine_only(small[:batch], alone=callers == 1)
        trials[batch, callers] = partial(_rate, run, batch, callers)
    return trials


def engine_trial(segmenter: Segmenter, frames: Sequence[Pixels]) -> Trial:
    """The engine alone, kept as busy as the runtime can keep it."""
    pipeline = segmenter.pipeline
    trials = trials_of(segmenter, frames, pipeline.size, [pipeline.max_batch])
    return trials[pipeline.max_batch, pipeline.streams]


def figures(samples: Mapping[Any, list[float]]) -> dict[str, Any]:
    """One contender's samples, summarised as the report stores them."""

    def percentiles(name: str) -> dict[str, float]:
        values = {f"p{q}": 1000 * float(np.percentile(samples[name], q)) for q in (50, 95, 99)}
        return values | {"samples": len(samples[name])}

    by_batch: dict[str, float] = defaultdict(float)
    for key, rates in samples.items():
        if isinstance(key, tuple):
            by_batch[str(key[0])] = max(by_batch[str(key[0])], float(np.median(rates)))
    return {
        "latency_ms": percentiles("engine"),
        "throughput_by_batch": dict(by_batch),
        "throughput": max(by_batch.values()),
        "end_to_end_latency_ms": percentiles("predict"),
        "end_to_end_throughput": float(np.median(samples["stream"])),
    }
