"""From logits to a mask: a bilinear resize and a sigmoid, computed only where it is not 0.

Most of a mask is 0, so it is cut into tiles. Each of the others is a patch of logits between two
small matrices of weights.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import cv2
import numpy as np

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
    reads: Any  # tiles x logits: all those of each patch
    weights: Floats  # tiles x pixels x logits
    halving: Floats  # half of the weights, as tiles x logits x pixels


@lru_cache(maxsize=32)
def _axis(logits: int, pixels: int, start: int, stop: int) -> _Axis:
    """For the pixels from `start` to `stop` of a line of `logits` resized to `pixels`."""
    side = min(_TILE, stop - start)
    starts = np.minimum(np.arange(0, stop - start, side), stop - start - side)
    centres = start + starts[:, None] + np.arange(side) + 0.5
    places = (centres * logits / pixels - 0.5).clip(0, logits - 1)
    reach = min(logits, int(np.ceil((side - 1) * logits / pixels)) + 2)
    firsts = np.minimum(places[:, 0].astype(int), logits - reach)
    reads = firsts[:, None] + np.arange(reach)
    weights = np.maximum(1 - np.abs(places[:, :, None] - reads[:, None]), 0).astype(np.float32)
    return _Axis(starts, firsts, reads, weights, np.ascontiguousarray(weights.mT / 2))


def _windows(dense: Any, height: int, width: int) -> Any:
    """NumPy's `sliding_window_view` without its checks, which take a tenth of a mask's time."""
    places = len(dense) - height + 1, dense.shape[1] - width + 1
    return np.ndarray((*places, height, width), dense.dtype, dense, strides=dense.strides * 2)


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
    hot_bands = (logits > ZERO_BELOW)[down.reads].any(axis=1)
    rows, columns = hot_bands[:, across.reads].any(axis=2).nonzero()
    if size == shape and len(rows) * height * width > _WORTH_TILING * shape[0] * shape[1]:
        return _levels(cv2.resize(logits * np.float32(0.5), shape[::-1]))

    mask = np.zeros(size, np.uint8)
    patches = _windows(np.ascontiguousarray(logits), tall, wide)
    tiles = _windows(mask, height, width)
    for first in range(0, len(rows), _TILES_AT_ONCE):
        y, x = rows[first : first + _TILES_AT_ONCE], columns[first : first + _TILES_AT_ONCE]
        halves = down.weights[y] @ patches[down.firsts[y], across.firsts[x]] @ across.halving[x]
        tiles[down.starts[y], across.starts[x]] = _levels(halves)
    return mask
