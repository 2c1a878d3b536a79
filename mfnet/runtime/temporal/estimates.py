"""Logits with an uncertainty at each pixel, carried along motion and merged: a Kalman filter."""

from dataclasses import dataclass

import cv2
import numpy as np

from mfnet.media.images import Floats, Size
from mfnet.runtime.temporal.motion import Motion, warp

# Variances are in units of one run of the network. This much is added by every frame, so that
# where the flow is perfect a new frame counts for about a quarter.
_AGEING = 0.1
# A pixel that the flow gets wrong by so many grey levels has lost as much as one run is worth.
_ERROR_LEVELS = 14


@dataclass(frozen=True)
class Estimate:
    logits: Floats  # at the network's size. Carrying probabilities instead would blur the edges.
    variance: Floats  # at the thumbnail's size

    @classmethod
    def of_network(cls, logits: Floats, thumbnail: Size) -> "Estimate":
        return cls(logits, np.ones(thumbnail, np.float32))

    def carried(self, motion: Motion | None) -> "Estimate":
        """One frame further on. With no `motion`, the scene was still."""
        if motion is None:
            return Estimate(self.logits, self.variance + _AGEING)
        added = _AGEING + np.square(motion.error / _ERROR_LEVELS)
        return Estimate(warp(self.logits, motion.flow), warp(self.variance, motion.flow) + added)

    def merged(self, other: "Estimate") -> "Estimate":
        """At each pixel, the surer of the two counts for more."""
        share = self.variance / (self.variance + other.variance)
        logits = other.logits - self.logits
        logits *= cv2.resize(share, logits.shape[::-1])
        logits += self.logits
        return Estimate(logits, share * other.variance)
