"""Small objects in a large picture: overlapping tiles, added to the pass over the whole frame."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import cv2
import numpy as np

from mfnet.errors import InputError
from mfnet.media.images import Floats, Pixels, Size
from mfnet.runtime.feed import Feed
from mfnet.runtime.frames import DeviceArray, Frame
from mfnet.runtime.futures import MaskFuture
from mfnet.runtime.prediction import Prediction

_TILES_A_SIDE = 5
_LEAST_GAIN = 1.25


def mosaic_size(shape: Size, size: Size, tile: bool | int) -> Size | None:
    """The size that a picture of `shape` is shrunk to, so that each tile has the network's `size`.
    None if that shows hardly more than the whole frame does."""
    side = math.sqrt(math.prod(shape)) / _TILES_A_SIDE if tile is True else tile
    scale = min(1, math.sqrt(math.prod(size)) / side)  # enlarged pixels show nothing new
    height, width = (max(least, round(n * scale)) for n, least in zip(shape, size, strict=True))
    return (height, width) if height * width > _LEAST_GAIN**2 * math.prod(size) else None


def _starts(length: int, side: int) -> list[int]:
    """Evenly spaced from edge to edge, so that each tile overlaps the next by about half."""
    count = math.ceil(2 * (length - side) / side) + 1
    return [round(start) for start in np.linspace(0, length - side, count)]


def _logits(feed: Feed, tiles: Iterable[Pixels]) -> Iterator[Floats]:
    """In order, with enough of them in flight to fill the batches."""
    pipeline = feed.batcher.pipeline
    flying: deque[MaskFuture] = deque()
    for pixels in tiles:
        flying.append(feed.queue(Frame(pixels, "rgb", pipeline.size, lazy=True)))
        if len(flying) > (pipeline.workers + 1) * pipeline.max_batch:
            yield flying.popleft().result().logits
    for future in flying:
        yield future.result().logits


def _blended(feed: Feed, mosaic: Pixels) -> Floats:
    height, width = size = feed.batcher.pipeline.size
    windows = [
        np.s_[top : top + height, left : left + width]
        for top in _starts(mosaic.shape[0], height)
        for left in _starts(mosaic.shape[1], width)
    ]
    weight = np.outer(*(np.hanning(side + 2)[1:-1] for side in size)).astype(np.float32)
    sums, weights = np.zeros((2, *mosaic.shape[:2]), np.float32)
    for window, logits in zip(windows, _logits(feed, (mosaic[w] for w in windows)), strict=True):
        sums[window] += weight * logits
        weights[window] += weight
    return sums / weights


def _tiled(feed: Feed, frame: Frame, tile: bool | int) -> Prediction:
    from mfnet.runtime.shrinking import shrunk  # the GPU path does without the CPU's resizer

    whole = feed.queue(replace(frame, out=None, result=None, lazy=True))
    upright = frame.shape[::-1] if frame.turns % 2 else frame.shape
    size = mosaic_size(upright, feed.batcher.pipeline.size, tile)
    if size is None:
        return whole.result()
    fine = np.rot90(_blended(feed, shrunk(frame, size, rows_first=True)), -frame.turns)
    return Prediction(
        np.maximum(fine, cv2.resize(whole.result().logits, fine.shape[::-1])), frame.shape
    )


def predict_tiled(feed: Feed, source: Any, out: Any, tile: bool | int) -> Any:
    """What `feed` would give for `source`, with tiles of that side or, if True, the default."""
    if not isinstance(tile, int | np.integer) or tile < 1:
        raise InputError(f"tile is {tile!r}; it is True, or a tile's side in pixels")
    feed = replace(feed, droppable=False)
    feed.batcher.check_open()
    frame = feed.checked(source, out)
    if isinstance(frame.pixels, DeviceArray) or isinstance(frame.out, DeviceArray):
        raise InputError("tiles are cut and joined on the host; give a frame and `out` there")
    prediction = _tiled(feed, frame, tile)
    if frame.lazy:
        return prediction
    if frame.out is None:
        return prediction.mask()
    np.copyto(frame.out, prediction.mask())
    return frame.result
