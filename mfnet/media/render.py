"""Showing a mask: over its picture, alone, or as the picture's alpha."""

from typing import Literal

import cv2
import numpy as np

from mfnet.media.images import Pixels

Render = Literal["overlay", "mask", "cutout"]
_TINT, _OPACITY = (255, 48, 160), 0.55


def render(rgb: Pixels, mask: Pixels, kind: Render) -> Pixels:
    """RGB for an overlay, grey for a mask, RGBA for a cut-out."""
    if kind == "mask":
        return mask
    if kind == "cutout":
        return np.asarray(
            cv2.mixChannels([mask], [cv2.cvtColor(rgb, cv2.COLOR_RGB2RGBA)], [0, 3])[0]
        )
    # rgb + alpha (tint - rgb), in 8-bit SIMD passes over strips that stay in the cache.
    shown = np.empty_like(rgb, order="C")
    for top in range(0, len(rgb), 64):
        strip = np.s_[top : top + 64]
        alpha = cv2.cvtColor(mask[strip], cv2.COLOR_GRAY2RGB)
        kept = cv2.subtract(rgb[strip], cv2.multiply(rgb[strip], alpha, scale=_OPACITY / 255))
        tint = cv2.merge(
            [cv2.convertScaleAbs(mask[strip], alpha=_OPACITY * c / 255) for c in _TINT]
        )
        cv2.add(kept, tint, dst=shown[strip])
    return shown
