"""From a mask to boxes and areas."""

from dataclasses import dataclass

import cv2
import numpy as np

from mfnet.errors import InputError
from mfnet.media.images import Pixels


@dataclass(frozen=True)
class Region:
    box: tuple[int, int, int, int]  # left, top, right, bottom; the last two are exclusive
    area_pixels: int
    centre: tuple[float, float]  # x, y
    confidence: float  # the mean probability inside


def find_regions(mask: Pixels, *, threshold: float = 0.5, min_area_pixels: int = 1) -> list[Region]:
    """The 8-connected regions whose probability is above `threshold`, largest first."""
    if not isinstance(mask, np.ndarray) or mask.ndim != 2 or mask.dtype != np.uint8:
        raise InputError("a mask must be an HxW uint8 array on the host")
    if not 0 <= threshold <= 1:
        raise InputError(f"the threshold is {threshold}; it is a probability, from 0 to 1")
    inside = mask > threshold * 255
    _, labels, boxes, centres = cv2.connectedComponentsWithStats(inside.astype(np.uint8))
    sums = np.bincount(labels[inside], mask[inside])[1:]
    regions = [
        Region((left, top, left + wide, top + tall), area, tuple(centre), total / area / 255)
        for (left, top, wide, tall, area), centre, total in zip(
            boxes[1:].tolist(), centres[1:].tolist(), sums.tolist(), strict=True
        )
        if area >= min_area_pixels
    ]
    return sorted(regions, key=lambda region: -region.area_pixels)
