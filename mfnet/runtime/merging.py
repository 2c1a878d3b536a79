"""Joining what the tiles found with what the whole frame found."""

from typing import Any

import cv2
import numpy as np

from mfnet.media.images import Floats, Truth

# A network that was trained on close-ups finds something in most tiles, but doubtfully.
_SURE = 0.75  # the least mean probability of a region that only tiles find
# A larger object is cut by most of the tiles that see it, and they cannot be trusted to fill it.
_LARGE = 0.25  # of a tile's area
_FALL = 0.5  # in logits a pixel, from a kept region's edge


class _Regions:
    def __init__(self, logits: Floats) -> None:
        self._logits, self.inside = logits, logits > 0
        self._count, self._labels = cv2.connectedComponents(self.inside.view(np.uint8))
        self._own = self._labels[self.inside]
        self.areas = np.bincount(self._own, minlength=self._count)

    def means(self, values: Any) -> Any:
        """Of each region, from the `values` at the pixels that are `inside`."""
        return np.bincount(self._own, values, self._count) / np.maximum(self.areas, 1)

    def pixels(self, chosen: Any) -> Truth:
        return np.asarray(chosen[self._labels] & self.inside)


def _only(logits: Floats, kept: Truth) -> Floats:
    """The logits fall away outside the `kept` regions, with no step at any edge."""
    distance = cv2.distanceTransform((~kept).view(np.uint8), cv2.DIST_L2, 3)
    outside = -np.abs(logits) - _FALL * (distance - 1).clip(0, 100)
    return np.where(kept, logits, outside)


def merged(whole: Floats, fine: Floats, tile_pixels: int) -> Floats:
    """At the size of `fine`, the tiles' logits.

    The tiles add the regions that they are sure of, and redraw the small ones of `whole` that they
    find too. The other regions of `whole` stay as they are, so tiles lose no object.
    """
    tiles = _Regions(fine)
    probabilities = 0.5 + 0.5 * np.tanh(fine[tiles.inside] / 2)
    sure = tiles.pixels(tiles.means(probabilities) >= _SURE)
    coarse = np.asarray(cv2.resize(whole, fine.shape[::-1]))
    frame = _Regions(coarse)
    redrawn = (frame.areas < _LARGE * tile_pixels) & (frame.means(sure[frame.inside]) > 0.1)
    return np.maximum(_only(fine, sure), _only(coarse, frame.pixels(~redrawn)))
