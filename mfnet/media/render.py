"""Showing a mask: over its picture, alone, or as the picture's alpha."""

from typing import Literal

import cv2
import numpy as np

from mfnet.media.images import Pixels

Render = Literal["overlay", "mask", "cutout"]
TINT, _OPACITY = (255, 48, 160), 0.55
# Of the shorter side, so that an outline shows when the picture fills a screen.
_LINE_SHARE = 1 / 300


def paint_of(mask: Pixels, side: int) -> Pixels:
    """The tint's opacity x 255: the mask's, thinned, and a solid line inside each object's edge.

    `mask` may be a window, with a margin of zeros, of one whose shorter side is `side`.
    """
    reach = 2 * max(1, round(side * _LINE_SHARE)) + 1
    _, inside = cv2.threshold(mask, 127, 255, cv2.THRESH_BINARY)
    line = cv2.subtract(inside, cv2.erode(inside, np.ones((reach, reach), np.uint8)))
    return np.asarray(cv2.max(cv2.convertScaleAbs(mask, alpha=_OPACITY), line))


def tint_plane(plane: Pixels, paint: Pixels, level: int) -> None:
    """plane += paint (level - plane), in place, in 8-bit SIMD passes."""
    kept = cv2.multiply(plane, cv2.bitwise_not(paint), scale=1 / 255)
    cv2.addWeighted(kept, 1, paint, level / 255, 0, dst=plane)


def render(rgb: Pixels, mask: Pixels, kind: Render) -> Pixels:
    """RGB for an overlay, grey for a mask, RGBA for a cut-out."""
    if kind == "mask":
        return mask
    if kind == "cutout":
        return np.asarray(
            cv2.mixChannels([mask], [cv2.cvtColor(rgb, cv2.COLOR_RGB2RGBA)], [0, 3])[0]
        )
    planes, paint = cv2.split(rgb), paint_of(mask, min(mask.shape))
    for plane, level in zip(planes, TINT, strict=True):
        tint_plane(plane, paint, level)
    return np.asarray(cv2.merge(planes))
