"""Logits with an uncertainty at each pixel, carried along motion and merged: a Kalman filter."""

from dataclasses import dataclass

import cv2
import numpy as np

from mfnet.media.images import Floats, Size
from mfnet.runtime.temporal.motion import Motion, warp

# Deviations are in units of one run of the network. A frame adds to the deviation, not to the
# variance, since the flow's mistakes are alike from one frame to the next.
_AGEING = 0.06  # so that where the flow is perfect, a new frame counts for about a fifth
# Where the flow is wrong by so many grey levels, the deviation rises by 1. It goes with the cube,
# so that noise and blur count for little and an occlusion for a lot.
_ERROR_LEVELS = 23
# In logits. A background can be far surer than a small newcomer, and must not outvote it.
_MOST_DISSENT = 4


@dataclass(frozen=True)
class Estimate:
    logits: Floats  # at the network's size. Carrying probabilities instead would blur the edges.
    deviation: Floats  # at the thumbnail's size

    @classmethod
    def of_network(cls, logits: Floats, thumbnail: Size) -> "Estimate":
        return cls(logits, np.ones(thumbnail, np.float32))

    def carried(self, motion: Motion | None) -> "Estimate":
        """One frame further on. With no `motion`, the scene was still."""
        if motion is None:
            return Estimate(self.logits, self.deviation + _AGEING)
        added = _AGEING + cv2.pow(motion.error / _ERROR_LEVELS, 3)
        return Estimate(warp(self.logits, motion.flow), warp(self.deviation, motion.flow) + added)

    def merged(self, other: "Estimate") -> "Estimate":
        """At each pixel, the surer of the two counts for more."""
        ours, theirs = np.square(self.deviation), np.square(other.deviation)
        share = ours / (ours + theirs)
        logits = other.logits - self.logits
        logits *= cv2.resize(share, logits.shape[::-1])
        logits += self.logits
        return Estimate(logits, np.sqrt(share * theirs))

    def updated(self, key: "Estimate") -> "Estimate":
        """Merged with the network's own answer to this frame, from which it never strays far."""
        dissent = np.clip(self.logits - key.logits, -_MOST_DISSENT, _MOST_DISSENT)
        return Estimate(key.logits + dissent, self.deviation).merged(key)
