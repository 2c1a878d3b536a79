"""From logits to a mask: a bilinear resize and a sigmoid, computed only where it is not 0.

Most of a mask is 0, so it is cut into tiles. Each of the others is a patch of logits between two
small matrices of weights.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mfnet.media.images import Floats, Pixels, Size

Box = tuple[int, int, int, int]  # left, top, right, bottom; the last two are exclusive
ZERO_BELOW = -6.24  # a lower logit's probability x 255 rounds to 0
_TILE = 64
_TILES_AT_ONCE = 32  # which stay in the processor's cache
_WORTH_TILING = 0.5  # a pixel costs twice as much in a tile as in one resize of everything


@dataclass(frozen=True)
class _Axis:
    starts: Any  # each tile's first pixel; the last tile overlaps its neighbour
    firsts: Any  # the first logit of each tile's patch
    weights: Floats  # tiles x pixels x logits


@lru_cache(maxsize=32)
def _axis(logits: int, pixels: int, start: int, stop: int) -> _Axis:
    """For the pixels from `start` to `stop` of a line of `logits` resized to `pixels`."""
    side = min(_TILE, stop - start)
    starts = np.minimum(np.arange(0, stop - start, side), stop - start - side)
    centres = start + starts[:, None] + np.arange(side) + 0.5
    places = (centres * logits / pixels - 0.5).clip(0, logits - 1)
    reach = min(logits, int(np.ceil((side - 1) * logits / pixels)) + 2)
    firsts = np.minimum(places[:, 0].astype(int), logits - reach)
    distances = np.abs((places - firsts[:, None])[..., None] - np.arange(reach))
    return _Axis(starts, firsts, np.maximum(1 - distances, 0).astype(np.float32))


def _levels(halves: Any) -> Pixels:
    """255 sigmoid(x) is 127.5 (1 + tanh(x / 2)). This takes x / 2, and writes over it."""
    rows = np.tanh(halves, out=halves).reshape(-1, halves.shape[-1])
    return np.asarray(cv2.convertScaleAbs(rows, alpha=127.5, beta=127.5)).reshape(halves.shape)


def enlarge(logits: Floats, shape: Size, box: Box) -> Pixels:
    """The part inside `box` of the mask of `shape`, as probability x 255."""
    left, top, right, bottom = box
    size = bottom - top, right - left
    if not all(size):
        return np.zeros(size, np.uint8)
    down = _axis(logits.shape[0], shape[0], top, bottom)
    across = _axis(logits.shape[1], shape[1], left, right)
    (height, tall), (width, wide) = down.weights.shape[1:], across.weights.shape[1:]
    hot = (logits > ZERO_BELOW).view(np.uint8)
    near = cv2.dilate(hot, np.ones((tall, wide), np.uint8), anchor=(0, 0))
    rows, columns = np.nonzero(near[np.ix_(down.firsts, across.firsts)])
    if size == shape and len(rows) * height * width > _WORTH_TILING * shape[0] * shape[1]:
        return _levels(cv2.resize(logits * np.float32(0.5), shape[::-1]))

    mask = np.zeros(size, np.uint8)
    patches = sliding_window_view(logits, (tall, wide))
    tiles = sliding_window_view(mask, (height, width), writeable=True)
    halving = np.ascontiguousarray(across.weights.transpose(0, 2, 1)) * np.float32(0.5)
    for first in range(0, len(rows), _TILES_AT_ONCE):
        y, x = rows[first : first + _TILES_AT_ONCE], columns[first : first + _TILES_AT_ONCE]
        halves = down.weights[y] @ patches[down.firsts[y], across.firsts[x]] @ halving[x]
        tiles[down.starts[y], across.starts[x]] = _levels(halves)
    return mask
