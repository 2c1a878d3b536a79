"""Ids that follow objects from frame to frame.

Boxes are widened before their overlap is measured, which suits small and irregular movers.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

GAP_SECONDS = 1.0  # how long an object may be missing and keep its id
_MARGIN = 0.5  # of a box's own size, on every side, so that it may move by more than its size
_LEAST_OVERLAP = 0.05  # which keeps a speck from taking a large object's id
_INERTIA_SECONDS = 0.2  # a mask's edges jitter, so speed is averaged over about this long


@dataclass
class _Track:
    id: int
    box: Any
    seen: float
    speed: Any = field(default_factory=lambda: np.zeros(2))  # pixels a second, x and y
    missing_since: float | None = None

    def expected(self, time: float) -> Any:
        return self.box + np.tile(self.speed * min(time - self.seen, GAP_SECONDS), 2)

    def update(self, box: Any, time: float) -> None:
        seconds, moved = time - self.seen, box - self.box
        shift = (moved[:2] + moved[2:]) / 2
        self.speed = (self.speed * _INERTIA_SECONDS + shift) / (_INERTIA_SECONDS + seconds)
        self.box, self.seen, self.missing_since = box, time, None

    def is_lost(self, time: float) -> bool:
        """A long wait between two frames is no gap, so it counts from the first miss."""
        return self.missing_since is not None and time - self.missing_since > GAP_SECONDS


def _widened(boxes: Any) -> tuple[Any, Any]:
    margin = _MARGIN * (boxes[..., 2:] - boxes[..., :2])
    return boxes[..., :2] - margin, boxes[..., 2:] + margin


def _overlaps(first: Any, second: Any) -> Any:
    """The intersection over union of each of the `first` boxes with each of the `second`."""
    (start, stop), (other_start, other_stop) = _widened(first[:, None]), _widened(second)
    shared = (np.minimum(stop, other_stop) - np.maximum(start, other_start)).clip(0).prod(-1)
    return shared / ((stop - start).prod(-1) + (other_stop - other_start).prod(-1) - shared)


class Tracker:
    """An id is never used twice."""

    def __init__(self) -> None:
        self._tracks: list[_Track] = []
        self._ids = itertools.count(1)

    @property
    def is_following(self) -> bool:
        return bool(self._tracks)

    def forget(self) -> None:
        self._tracks = []

    def _matches(self, boxes: Any, time: float) -> dict[int, _Track]:
        """By the index of its box. The best overlaps are paired first."""
        if not (self._tracks and len(boxes)):
            return {}
        overlaps = _overlaps(np.array([track.expected(time) for track in self._tracks]), boxes)
        near = overlaps > _LEAST_OVERLAP
        matches: dict[int, _Track] = {}
        free = dict(enumerate(self._tracks))
        for track, box in np.argwhere(near)[np.argsort(-overlaps[near], kind="stable")].tolist():
            if track in free and box not in matches:
                matches[box] = free.pop(track)
        return matches

    def ids(self, boxes: Sequence[Sequence[int]], time: float) -> list[int]:
        """Call it for every frame, in order, with its time in seconds."""
        self._tracks = [track for track in self._tracks if not track.is_lost(time)]
        found = np.array(boxes, float)
        matches = self._matches(found, time)
        for track in self._tracks:
            if track.missing_since is None:
                track.missing_since = time
        for index, box in enumerate(found):
            if index in matches:
                matches[index].update(box, time)
            else:
                matches[index] = _Track(next(self._ids), box, time)
                self._tracks.append(matches[index])
        return [matches[index].id for index in range(len(found))]
