"""Scores of the answer at probability 0.5, unstretched: overlap, objects found and false alarms.

A detection is a connected region above 0.5 that is not a speck, and its score is its mean
probability. An object is found if detections cover at least half of it, not counting those that are
nearly all background. A false alarm is an empty picture with a detection.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from mfnet.media.images import Pixels, Truth

# The share of a picture under which a region is a speck: 8 pixels of a 288 x 288 network's answer.
LEAST_AREA = 0.0001
# Leaves and twigs cut an animal's label into pieces. Those closer than this share of the picture's
# longer side are one object.
_GAP = 0.01
# The share of a detection that must lie on objects. A blob over the whole scene finds nothing,
# while a generous outline of something thin does.
_LEAST_PRECISION = 0.1
_THRESHOLDS = np.arange(50, 101) / 100


@dataclass(frozen=True)
class Match:
    """One picture against its label."""

    iou: float  # 1 if both are empty
    objects: list[float]  # the score at which each is still found, or 0 if it is missed
    alarm: float | None  # of an empty picture, its best detection's score or 0; else None

    @property
    def dice(self) -> float:
        return 2 * self.iou / (1 + self.iou)


def _detections(mask: Pixels, least_area: float) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
    """Each pixel's region, and each region's score, which is 0 for the background and specks."""
    inside = mask > 127
    count, labels = cv2.connectedComponents(inside.view(np.uint8))
    areas = np.bincount(labels[inside], minlength=count)
    scores = np.bincount(labels[inside], mask[inside], count) / np.maximum(areas, 1) / 255
    return labels, np.where(areas >= least_area * mask.size, scores, 0)


def picture_score(mask: Pixels, least_area: float = LEAST_AREA) -> float:
    """The score of the best detection, or 0 if there is none."""
    return float(_detections(mask, least_area)[1].max())


def _object_of_each_pixel(truth: Truth) -> NDArray[np.int32]:
    side = int(_GAP * max(truth.shape)) | 1
    joined = cv2.dilate(truth.astype(np.uint8), np.ones((side, side), np.uint8))
    return np.asarray(cv2.connectedComponents(joined)[1][truth])


def match(mask: Pixels, truth: Truth) -> Match:
    inside = mask > 127
    union = np.count_nonzero(inside | truth)
    iou = float(np.count_nonzero(inside & truth) / union) if union else 1.0
    if not truth.any():
        return Match(iou, [], picture_score(mask))
    labels, scores = _detections(mask, LEAST_AREA)
    on_objects = np.bincount(labels[truth], minlength=len(scores))
    scores[on_objects < _LEAST_PRECISION * np.bincount(labels[inside], minlength=len(scores))] = 0
    owners, covering = _object_of_each_pixel(truth), scores[labels[truth]]
    areas = np.bincount(owners)
    # Half of an object is covered down to the median of the scores that lie over it.
    medians = (areas.cumsum() - (areas + 1) // 2)[areas >= LEAST_AREA * mask.size]
    return Match(iou, covering[np.lexsort((covering, owners))][medians].tolist(), None)


def summarise_matches(matches: Sequence[Match]) -> dict[str, Any]:
    """A dataset's figures, as reports store them. IoU and Dice are means over the pictures that
    have an object. `best` needs both objects and empty pictures."""
    labelled = [m for m in matches if m.alarm is None]
    objects = np.array([score for m in labelled for score in m.objects])
    alarms = np.array([m.alarm for m in matches if m.alarm is not None])
    found, false = ((scores[:, None] >= _THRESHOLDS).sum(axis=0) for scores in (objects, alarms))
    best = None
    if len(objects) and len(alarms):
        gain = found * len(alarms) - false * len(objects)  # Youden's J, in whole numbers
        at = int(gain.argmax())
        if at:  # the middle of the gap, where new pictures are least likely to cross it
            alike = np.flatnonzero((found == found[at]) & (false == false[at]))
            at = alike[len(alike) // 2]
        best = {
            "threshold": float(_THRESHOLDS[at]),
            "found": int(found[at]),
            "false_alarms": int(false[at]),
        }
    return {
        "iou": float(np.mean([m.iou for m in labelled])) if labelled else None,
        "dice": float(np.mean([m.dice for m in labelled])) if labelled else None,
        "objects": len(objects),
        "found": int(found[0]),
        "empty_pictures": len(alarms),
        "false_alarms": int(false[0]),
        "best": best,
    }
