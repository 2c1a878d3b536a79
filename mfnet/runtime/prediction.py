"""The network's answer for one frame, and the mask that it gives at any size."""

import math
from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np

from mfnet.errors import InputError
from mfnet.media.images import Floats, Pixels, Size, check_size

Box = tuple[int, int, int, int]  # left, top, right, bottom; the last two are exclusive
_ZERO_BELOW = -6.24  # a lower logit's probability x 255 rounds to 0
_STRIP_PIXELS = 2**18  # as floats, a strip of the mask then stays in the processor's cache


def _reach(hot: Any, length: int) -> tuple[int, int]:
    """The pixels of a line, resized to `length`, that its `hot` ones have a share in."""
    where, scale = np.flatnonzero(hot), length / len(hot)
    if not len(where):
        return 0, 0
    start, stop = (where[0] - 0.5) * scale - 0.5, (where[-1] + 1.5) * scale + 0.5
    return max(0, math.floor(start)), min(length, math.ceil(stop))


def _window(logits: Floats, shape: Size, box: Box) -> Pixels:
    """Resize, then sigmoid x 255, as 127.5 (1 + tanh(x / 2)). What must be 0 is not computed."""
    (height, width), (left, top, right, bottom) = shape, box
    mask = np.zeros((bottom - top, right - left), np.uint8)
    wide = cv2.resize(logits * np.float32(0.5), (width, len(logits)))
    first, last = _reach(logits.max(axis=0) > _ZERO_BELOW, width)
    first, last, step = max(first, left), min(last, right), max(1, _STRIP_PIXELS // height)
    for start in range(first, last, step):
        stop = min(start + step, last)
        strip = wide[:, start:stop]
        upper, lower = _reach(strip.max(axis=1) > _ZERO_BELOW / 2, height)
        upper, lower = max(upper, top), min(lower, bottom)
        if upper < lower:
            halves = cv2.resize(strip, (stop - start, height))[upper:lower]
            place = mask[upper - top : lower - top, start - left : stop - left]
            cv2.convertScaleAbs(np.tanh(halves, out=halves), place, 127.5, 127.5)
    return mask


@dataclass(frozen=True, eq=False)
class Prediction:
    """A frame's logits, at the network's size. Nothing is enlarged until `mask` is called."""

    logits: Floats = field(repr=False)  # read them only: frames of a still scene share theirs
    shape: Size  # the frame's height and width

    def box(self, shape: Size | None = None) -> Box | None:
        """A box outside which the mask of that shape is 0; None if all of it is."""
        height, width = shape or self.shape
        hot = self.logits > _ZERO_BELOW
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
        return _window(self.logits, (height, width), box)
