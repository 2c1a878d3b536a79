"""Showing a mask: over its picture, alone, or as the picture's alpha."""

from typing import Literal

import cv2
import numpy as np

from mfnet.media.images import Pixels

Render = Literal["overlay", "mask", "cutout"]
TINT, _OPACITY = (255, 48, 160), 0.55


def tint_plane(plane: Pixels, mask: Pixels, level: int) -> None:
    """plane += alpha (level - plane), in place, in 8-bit SIMD passes."""
    kept = cv2.subtract(plane, cv2.multiply(plane, mask, scale=_OPACITY / 255))
    cv2.add(kept, cv2.convertScaleAbs(mask, alpha=_OPACITY * level / 255), dst=plane)


def render(rgb: Pixels, mask: Pixels, kind: Render) -> Pixels:
    """RGB for an overlay, grey for a mask, RGBA for a cut-out."""
    if kind == "mask":
        return mask
    if kind == "cutout":
        return np.asarray(
            cv2.mixChannels([mask], [cv2.cvtColor(rgb, cv2.COLOR_RGB2RGBA)], [0, 3])[0]
        )
    planes = cv2.split(rgb)
    for plane, level in zip(planes, TINT, strict=True):
        tint_plane(plane, mask, level)
    return np.asarray(cv2.merge(planes))
