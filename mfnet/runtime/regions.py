"""From a mask, or from logits, to boxes, areas and outlines."""

import math
from collections.abc import Iterator
from dataclasses import InitVar, dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from mfnet.errors import InputError
from mfnet.media.images import Floats, Pixels, Size, Truth

# A box is measured at this many points a side, or at each logit if it holds more. That puts a
# compact region's area within a percent of its mask's.
_SAMPLES = 48


class PixelBox(NamedTuple):
    """Pixels from the top left corner. `right` and `bottom` are the first ones outside, so
    `picture[top:bottom, left:right]` is the crop. Other libraries call this order xyxy."""

    left: int
    top: int
    right: int
    bottom: int


@dataclass(frozen=True)
class Region:
    """One connected object, in its frame's pixels."""

    box: PixelBox
    area_pixels: int
    centre: tuple[float, float]  # x, y
    confidence: float  # the mean probability inside
    samples: InitVar[Truth | None] = None  # which points of an even grid over the box are inside

    def __post_init__(self, samples: Truth | None) -> None:
        vars(self)["_samples"] = np.ones((1, 1), bool) if samples is None else samples

    def mask(self) -> Truth:
        """Which pixels of the box belong to the region, as a bool array of the box's size."""
        left, top, right, bottom = self.box
        levels = vars(self)["_samples"] * np.uint8(255)
        return np.asarray(cv2.resize(levels, (right - left, bottom - top)) > 127)

    def outline(self) -> NDArray[np.int32]:
        """The outer edge, as N x 2 pixels (x, y), which `cv2.polylines` takes. Holes are not
        traced."""
        inside, corner = self.mask().view(np.uint8), self.box[:2]
        edges, _ = cv2.findContours(
            inside, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=corner
        )
        return np.asarray(max(edges, key=cv2.contourArea)).reshape(-1, 2)


def _last_level_outside(threshold: float) -> int:
    if not 0 <= threshold <= 1:
        raise InputError(f"the threshold is {threshold}; it is a probability, from 0 to 1")
    return math.floor(threshold * 255)


def _components(inside: Truth) -> Iterator[tuple[PixelBox, Truth]]:
    """The box of each 8-connected part, and which of the box's points are its own. Tracing and
    filling is several times as quick as labelling every point."""
    levels = inside.view(np.uint8)
    edges, nesting = cv2.findContours(levels, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    for index in reversed(range(len(edges))):
        if nesting[0, index, 3] < 0:  # not the edge of a hole
            left, top, wide, tall = cv2.boundingRect(edges[index])
            x, y = edges[index][0, 0].tolist()
            part = levels[top : top + tall, left : left + wide].copy()
            cv2.floodFill(part, None, (x - left, y - top), 2, flags=8)
            yield PixelBox(left, top, left + wide, top + tall), part == 2


def _measured(box: PixelBox, samples: Truth, confidence: float) -> Region:
    across = (box.right - box.left) / samples.shape[1]
    down = (box.bottom - box.top) / samples.shape[0]
    sums = cv2.moments(samples.view(np.uint8))
    x = box.left + (sums["m10"] / sums["m00"] + 0.5) * across - 0.5
    y = box.top + (sums["m01"] / sums["m00"] + 0.5) * down - 0.5
    return Region(box, round(sums["m00"] * across * down), (x, y), confidence, samples)


def _largest_first(regions: list[Region], min_area_pixels: float) -> list[Region]:
    large = [region for region in regions if region.area_pixels >= min_area_pixels]
    return sorted(large, key=lambda region: -region.area_pixels)


def find_regions(mask: Pixels, *, threshold: float = 0.5, min_area_pixels: int = 1) -> list[Region]:
    """The 8-connected regions whose probability is above `threshold`, largest first."""
    if not isinstance(mask, np.ndarray) or mask.ndim != 2 or mask.dtype != np.uint8:
        raise InputError("a mask must be an HxW uint8 array on the host")
    regions = []
    for box, own in _components(mask > _last_level_outside(threshold)):
        if own.size >= min_area_pixels:
            levels = mask[box.top : box.bottom, box.left : box.right][own]
            regions.append(_measured(box, own, int(levels.sum()) / len(levels) / 255))
    return _largest_first(regions, min_area_pixels)


def _span(patch: Floats, own: Truth, start: int, logits: int, pixels: int) -> tuple[int, int]:
    """The columns of pixels that a region reaches, from where its logits, joined by straight
    lines, cross zero. `patch` is one logit larger than `own` on every side."""

    def overhang(edge: int, inner: int, outer: int) -> float:
        inside, beyond = patch[1:-1, inner][own[:, edge]], patch[1:-1, outer][own[:, edge]]
        return float((inside / (inside - beyond)).max())

    last, scale = start + own.shape[1] - 1, pixels / logits
    left = (start + 0.5 - overhang(0, 1, 0)) * scale if start else 0
    right = (last + 0.5 + overhang(-1, -2, -1)) * scale if last < logits - 1 else pixels
    return round(left), round(right)


def _patch(logits: Floats, cells: PixelBox) -> Any:
    """The logits in `cells` and next to them. The frame's edge is repeated."""
    (left, top, right, bottom), (rows, columns) = cells, logits.shape
    part = logits[max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1]
    missing = top == 0, bottom == rows, left == 0, right == columns
    return cv2.copyMakeBorder(part, *map(int, missing), cv2.BORDER_REPLICATE)


def _region_of(
    logits: Floats, level: float, cells: PixelBox, own: Truth, shape: Size
) -> Region | None:
    """None for one so faint that it falls between the frame's pixels."""
    (rows, columns), (height, width) = logits.shape, shape
    patch = _patch(logits, cells) - np.float32(level)
    left, right = _span(patch, own, cells.left, columns, width)
    top, bottom = _span(patch.T, own.T, cells.top, rows, height)
    if left == right or top == bottom:
        return None
    tall = min(bottom - top, max(_SAMPLES, own.shape[0]))
    wide = min(right - left, max(_SAMPLES, own.shape[1]))
    across, down = (right - left) / wide, (bottom - top) / tall  # pixels between samples
    to_patch = [
        [across * columns / width, 0, (left + across / 2) * columns / width + 0.5 - cells.left],
        [0, down * rows / height, (top + down / 2) * rows / height + 0.5 - cells.top],
    ]
    within = patch[1:-1, 1:-1]
    within[(within > 0) > own] *= -1  # another region that reaches into the box
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    values = cv2.warpAffine(patch, np.array(to_patch), (wide, tall), flags=flags)
    samples = values > 0
    if not len(inside := values[samples]):
        return None
    confidence = 0.5 + 0.5 * float(np.tanh((inside + level) / 2).sum()) / len(inside)
    return _measured(PixelBox(left, top, right, bottom), samples, confidence)


def regions_of_logits(
    logits: Floats, shape: Size, threshold: float, min_area_pixels: float
) -> list[Region]:
    """As `find_regions` on the mask of `shape`, in a time that does not grow with `shape`."""
    probability = (_last_level_outside(threshold) + 0.5) / 255
    if probability > 1:
        return []
    level, cell_pixels = math.log(probability / (1 - probability)), math.prod(shape) / logits.size
    regions = []
    for cells, own in _components(logits > np.float32(level)):
        most = (own.shape[0] + 1) * (own.shape[1] + 1) * cell_pixels
        if most >= min_area_pixels and (region := _region_of(logits, level, cells, own, shape)):
            regions.append(region)
    return _largest_first(regions, min_area_pixels)
