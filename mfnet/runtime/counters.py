"""What a segmenter has done so far."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mfnet.runtime.futures import Condition


@dataclass(frozen=True)
class Stats:
    frames: int
    failed: int
    dropped: int
    batches: int
    batch_fill: float  # the mean batch, as a share of the largest
    stage_seconds: dict[str, float]  # summed over threads, so they can pass the wall time


class Counters:
    def __init__(self) -> None:
        self._lock = Condition()
        self.reset()

    def reset(self) -> None:
        self._counts: Counter[str] = Counter()
        self._seconds: dict[str, float] = defaultdict(float)

    def count(self, **amounts: int) -> None:
        with self._lock:
            self._counts.update(amounts)

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        with self._lock:
            self._seconds[stage] += time.perf_counter() - start

    def snapshot(self, max_batch: int) -> Stats:
        with self._lock:
            n = self._counts
            fill = n["batched"] / max(1, n["batches"] * max_batch)
            totals = n["frames"], n["failed"], n["dropped"], n["batches"]
            return Stats(*totals, fill, dict(self._seconds))
