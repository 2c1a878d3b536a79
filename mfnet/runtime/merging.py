"""Joining what the tiles found with what the whole frame found."""

from typing import Any

import cv2
import numpy as np

from mfnet.media.images import Floats, Size, Truth

# A network that was trained on close-ups finds something in most tiles, but doubtfully.
_SURE = 0.75  # the least mean probability of a region that only tiles find
_SAME = 0.1  # the least share of a whole-frame region, often a loose blob, that tiles must find
_FALL = 0.5  # in logits a pixel, from a kept region's edge


class _Regions:
    def __init__(self, logits: Floats) -> None:
        self.inside = logits > 0
        _, self._labels, boxes, _ = cv2.connectedComponentsWithStats(self.inside.view(np.uint8))
        self._own = self._labels[self.inside]
        self.widths, self.heights, self._areas = boxes.T[2:]

    def means(self, values: Any) -> Any:
        """Of each region, from the `values` at the pixels that are `inside`."""
        return np.bincount(self._own, values, len(self._areas)) / np.maximum(self._areas, 1)

    def pixels(self, chosen: Any) -> Truth:
        return np.asarray(chosen[self._labels] & self.inside)


def _only(logits: Floats, kept: Truth) -> Floats:
    """The logits fall away outside the `kept` regions, with no step at any edge."""
    distance = cv2.distanceTransform((~kept).view(np.uint8), cv2.DIST_L2, 3)
    outside = -np.abs(logits) - _FALL * (distance - 1).clip(0, 100)
    return np.where(kept, logits, outside)


def merged(whole: Floats, fine: Floats, tile: Size) -> Floats:
    """At the size of `fine`, the tiles' logits.

    The tiles add the regions that they are sure of, and redraw those of `whole` that fit in a
    `tile` and that they find too. The others stay as they are: no tile sees all of a large object,
    so tiles would leave holes in it.
    """
    tiles = _Regions(fine)
    probabilities = 0.5 + 0.5 * np.tanh(fine[tiles.inside] / 2)
    sure = tiles.pixels(tiles.means(probabilities) >= _SURE)
    coarse = np.asarray(cv2.resize(whole, fine.shape[::-1]))
    frame = _Regions(coarse)
    fits = (frame.heights <= tile[0]) & (frame.widths <= tile[1])
    redrawn = fits & (frame.means(sure[frame.inside]) > _SAME)
    return np.maximum(_only(fine, sure), _only(coarse, frame.pixels(~redrawn)))
