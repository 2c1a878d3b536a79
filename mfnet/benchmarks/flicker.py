"""How much masks change from frame to frame, beyond what the picture's own motion explains."""

from collections.abc import Sequence
from itertools import pairwise

import cv2
import numpy as np

from mfnet.media.images import Pixels
from mfnet.parity.measures import drift
from mfnet.runtime.temporal.motion import warp

_LONGER_SIDE = 480


class Flicker:
    """The mean drift between a mask and the one before it, warped along optical flow.

    The flow is Farneback's, which the runtime does not use, so that it cannot mark its own work.
    """

    def __init__(self, frames: Sequence[Pixels]) -> None:
        height, width = frames[0].shape[:2]
        scale = min(1, _LONGER_SIDE / max(height, width))
        self._size = max(1, round(width * scale)), max(1, round(height * scale))
        greys = [self._small(np.asarray(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY))) for rgb in frames]
        self._flows = [
            cv2.calcOpticalFlowFarneback(after, before, None, 0.5, 4, 15, 3, 5, 1.2, 0)
            for before, after in pairwise(greys)
        ]

    def _small(self, grey: Pixels) -> Pixels:
        return np.asarray(cv2.resize(grey, self._size, interpolation=cv2.INTER_AREA))

    def __call__(self, masks: Sequence[Pixels]) -> float:
        steps = zip(pairwise(map(self._small, masks)), self._flows, strict=True)
        return float(np.mean([drift(warp(before, flow), after) for (before, after), flow in steps]))
