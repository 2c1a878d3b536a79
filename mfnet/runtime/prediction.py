"""The network's answer for one frame, and what it gives: a mask of any size, or objects."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from mfnet.errors import InputError
from mfnet.media.images import Floats, Pixels, Size, check_size
from mfnet.metrics.objects import LEAST_AREA
from mfnet.runtime.enlarging import ZERO_BELOW, Box, enlarge
from mfnet.runtime.records import Record, detections
from mfnet.runtime.regions import Region, regions_of_logits

if TYPE_CHECKING:
    import supervision

# Small tiles give logits so fine that an animal can be a speck's share of the picture.
_LARGEST_SPECK_LOGITS = 100


def _reach(hot: Any, length: int) -> tuple[int, int]:
    """The pixels of a line, resized to `length`, that its `hot` ones have a share in."""
    where, scale = np.flatnonzero(hot), length / len(hot)
    if not len(where):
        return 0, 0
    start, stop = (where[0] - 0.5) * scale - 0.5, (where[-1] + 1.5) * scale + 0.5
    return max(0, math.floor(start)), min(length, math.ceil(stop))


@dataclass(frozen=True, eq=False)
class Prediction:
    """A frame's logits, at the network's size or, from tiles, a larger one. Nothing is enlarged
    until `mask` is called."""

    logits: Floats = field(repr=False)  # read them only: frames of a still scene share theirs
    shape: Size  # the frame's height and width

    def box(self, shape: Size | None = None) -> Box | None:
        """A box outside which the mask of that shape is 0; None if all of it is."""
        height, width = shape or self.shape
        hot = self.logits > ZERO_BELOW
        (left, right), (top, bottom) = _reach(hot.any(0), width), _reach(hot.any(1), height)
        return (left, top, right, bottom) if left < right else None

    def mask(self, shape: Size | None = None, box: Box | None = None) -> Pixels:
        """Probability x 255 at the frame's size or at `shape`; with `box`, just that part."""
        height, width = shape or self.shape
        check_size(width, height)
        left, top, right, bottom = box = box or (0, 0, width, height)
        if not (0 <= left <= right <= width and 0 <= top <= bottom <= height):
            raise InputError(
                f"the box is {box}; it must be left, top, right and bottom "
                f"inside {width} x {height}"
            )
        return enlarge(self.logits, (height, width), box)

    def regions(
        self, *, threshold: float = 0.5, min_area_pixels: int | None = None, min_score: float = 0
    ) -> list[Region]:
        """What `find_regions` would find in the mask, from the logits alone, largest first.

        Args:
            threshold: the probability above which a pixel belongs to an object.
            min_area_pixels: by default, specks under 0.01% of the frame are left out.
            min_score: the least `confidence`, which is a region's mean probability.
        """
        speck = min(LEAST_AREA, _LARGEST_SPECK_LOGITS / self.logits.size) * math.prod(self.shape)
        least = speck if min_area_pixels is None else min_area_pixels
        found = regions_of_logits(self.logits, self.shape, threshold, least)
        return [region for region in found if region.confidence >= min_score]

    def record(
        self,
        source: str = "",
        *,
        mask: str | None = None,
        min_area_pixels: int | None = None,
        min_score: float = 0,
    ) -> Record:
        """A still picture's line of a detections file, ready for `json.dumps`."""
        regions = self.regions(min_area_pixels=min_area_pixels, min_score=min_score)
        return Record(source=source, frame=0, time=0.0, mask=mask, objects=detections(regions))

    def to_supervision(
        self, *, threshold: float = 0.5, min_area_pixels: int | None = None, min_score: float = 0
    ) -> "supervision.Detections":
        """The `regions`, with their masks, as class 0. It needs the package `supervision`."""
        import supervision

        found = self.regions(
            threshold=threshold, min_area_pixels=min_area_pixels, min_score=min_score
        )
        boxes = np.array([region.box for region in found], np.int32).reshape(-1, 4)
        crops = [region.mask() for region in found]
        return supervision.Detections(
            xyxy=boxes.astype(np.float32),
            mask=supervision.CompactMask.from_crops(crops, boxes[:, :2], self.shape),
            confidence=np.array([region.confidence for region in found], np.float32),
            class_id=np.zeros(len(found), int),
        )
