"""The network's answer for one frame, and the mask that it gives at any size."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mfnet.errors import InputError
from mfnet.media.images import Floats, Pixels, Size, check_size
from mfnet.runtime.enlarging import ZERO_BELOW, Box, enlarge


def _reach(hot: Any, length: int) -> tuple[int, int]:
    """The pixels of a line, resized to `length`, that its `hot` ones have a share in."""
    where, scale = np.flatnonzero(hot), length / len(hot)
    if not len(where):
        return 0, 0
    start, stop = (where[0] - 0.5) * scale - 0.5, (where[-1] + 1.5) * scale + 0.5
    return max(0, math.floor(start)), min(length, math.ceil(stop))


@dataclass(frozen=True, eq=False)
class Prediction:
    """A frame's logits, at the network's size. Nothing is enlarged until `mask` is called."""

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
