"""Timing a function, and timing several against each other in turns."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from mfnet.progress import progress

ROUNDS = 5
Trial = Callable[[float], list[float]]  # runs for about so many seconds, and gives its samples


def latencies(
    run: Callable[[], object], seconds: float, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    samples: list[float] = []
    while not samples or sum(samples) < seconds:
        start = clock()
        run()
        samples.append(clock() - start)
    return samples


def in_turns(
    trials: Mapping[Any, Trial], seconds: float, rounds: int = ROUNDS
) -> dict[Any, list[float]]:
    """Each trial has a turn in every round, so a slow spell of the machine hits them alike."""
    samples: dict[Any, list[float]] = defaultdict(list)
    turns = list(itertools.product(range(rounds + 1), trials))
    for number, key in progress(turns, "timing"):
        found = trials[key](seconds / rounds)
        samples[key] += found if number else []  # the first round warms up
    return samples
