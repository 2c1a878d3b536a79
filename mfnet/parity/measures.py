"""How alike two 8-bit probability maps are. Neither measure needs a label."""

from dataclasses import dataclass

import cv2
import numpy as np

from mfnet.media.images import Pixels

# Pixels near 0.5 cross it under any rounding, so a dispute needs probabilities 0.25 apart.
DISPUTE_LEVELS = 64


@dataclass(frozen=True)
class Overlap:
    share: float  # from 0 to 1
    area: float  # of the region that `share` is a share of, as a part of the image


def drift(a: Pixels, b: Pixels) -> float:
    """The mean absolute difference of the probabilities, unstretched."""
    return cv2.norm(a, b, cv2.NORM_L1) / (255 * a.size)


def overlap(a: Pixels, b: Pixels, levels: int = DISPUTE_LEVELS) -> Overlap:
    """Intersection over union at 0.5, forgiving pixels that only just crossed it.

    It is of the object, or of the background if that is smaller, so that an all-white mask
    scores nothing beside a huge object, as an all-black one does beside a tiny one.
    """
    in_a, in_b = a > 127, b > 127
    disputed = np.count_nonzero((in_a != in_b) & (cv2.absdiff(a, b) >= levels))
    either, both = int(np.count_nonzero(in_a | in_b)), int(np.count_nonzero(in_a & in_b))
    union = min(either, a.size - both)
    return Overlap(1 - int(disputed) / max(union, 1), union / a.size)
