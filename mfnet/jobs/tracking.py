"""Ids that follow objects from frame to frame.

Boxes are widened before their overlap is measured, which suits small and irregular movers.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

GAP_SECONDS = 1.0  # how long an object may be missing and keep its id
_MARGIN = 0.5  # of a box's own size, on every side, so that it may move by more than its size
_LEAST_OVERLAP = 0.05  # which keeps a speck from taking a large object's id
_INERTIA_SECONDS = 0.2  # a mask's edges jitter, so speed is averaged over about this long


Box = Sequence[float]  # left, top, right, bottom


def _centre(box: Box) -> complex:
    return complex(box[0] + box[2], box[1] + box[3]) / 2


def _widened(box: Box, shift: complex = 0) -> Box:
    left, top, right, bottom = box
    across, down = _MARGIN * (right - left), _MARGIN * (bottom - top)
    x, y = shift.real, shift.imag
    return left - across + x, top - down + y, right + across + x, bottom + down + y


@dataclass
class _Track:
    id: int
    box: Box
    seen: float
    speed: complex = 0  # pixels a second, as x + iy
    missing_since: float | None = None

    def reach(self, time: float) -> Box:
        return _widened(self.box, self.speed * min(time - self.seen, GAP_SECONDS))

    def update(self, box: Box, time: float) -> None:
        seconds, shift = time - self.seen, _centre(box) - _centre(self.box)
        self.speed = (self.speed * _INERTIA_SECONDS + shift) / (_INERTIA_SECONDS + seconds)
        self.box, self.seen, self.missing_since = box, time, None

    def is_lost(self, time: float) -> bool:
        """A long wait between two frames is no gap, so it counts from the first miss."""
        return self.missing_since is not None and time - self.missing_since > GAP_SECONDS


def _overlaps(first: Sequence[Box], second: Sequence[Box]) -> Any:
    """The intersection over union of each of the `first` boxes with each of the `second`."""
    ours, theirs = np.array(first)[:, None], np.array(second)
    sides = np.minimum(ours[..., 2:], theirs[:, 2:]) - np.maximum(ours[..., :2], theirs[:, :2])
    shared = np.maximum(sides, 0).prod(-1)
    areas = [(boxes[..., 2:] - boxes[..., :2]).prod(-1) for boxes in (ours, theirs)]
    return shared / (areas[0] + areas[1] - shared)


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

    def _matches(self, boxes: Sequence[Box], time: float) -> dict[int, _Track]:
        """By the index of its box. The best overlaps are paired first."""
        if not (self._tracks and boxes):
            return {}
        overlaps = _overlaps(
            [track.reach(time) for track in self._tracks], list(map(_widened, boxes))
        )
        near = overlaps > _LEAST_OVERLAP
        matches: dict[int, _Track] = {}
        free = dict(enumerate(self._tracks))
        for track, box in np.argwhere(near)[np.argsort(-overlaps[near], kind="stable")].tolist():
            if track in free and box not in matches:
                matches[box] = free.pop(track)
        return matches

    def ids(self, boxes: Sequence[Box], time: float) -> list[int]:
        """Call it for every frame, in order, with its time in seconds."""
        self._tracks = [track for track in self._tracks if not track.is_lost(time)]
        matches = self._matches(boxes, time)
        for track in self._tracks:
            if track.missing_since is None:
                track.missing_since = time
        for index, box in enumerate(boxes):
            if index in matches:
                matches[index].update(box, time)
            else:
                matches[index] = _Track(next(self._ids), box, time)
                self._tracks.append(matches[index])
        return [matches[index].id for index in range(len(boxes))]
