"""Small objects in a large picture: overlapping tiles, added to the pass over the whole frame.

The picture is shrunk once, to a mosaic in which a tile has the network's size. The tiles' logits
are blended at that size, and give a Prediction like any other.
"""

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
from mfnet.runtime.merging import merged
from mfnet.runtime.prediction import Prediction

# An object of 0.06 to 0.4% of the picture then covers 2 to 14% of a tile, as it does in training.
_TILES_A_SIDE = 6
_LEAST_GAIN = 1.5  # in a mosaic's side over the network's; below it, the whole frame sees as much
MAX_MOSAIC_PIXELS = 16_000_000  # merging takes about 40 bytes for each


def mosaic_size(shape: Size, size: Size, tile: bool | int) -> Size | None:
    """What a picture of `shape` is shrunk to for a network of `size`. None if tiles add nothing."""
    pixels, network_side = math.prod(shape), math.sqrt(math.prod(size))
    smallest = network_side * math.sqrt(pixels / MAX_MOSAIC_PIXELS)
    side = max(math.sqrt(pixels) / _TILES_A_SIDE, smallest) if tile is True else tile
    side = max(side, network_side)  # enlarged pixels show nothing new
    if side < smallest:
        raise InputError(
            f"tiles of {tile} pixels are too many for a picture of {shape[1]} x {shape[0]}; "
            f"the least is {math.ceil(smallest)}"
        )
    scaled = (round(length * network_side / side) for length in shape)
    height, width = map(max, scaled, size)
    return (height, width) if max(height / size[0], width / size[1]) >= _LEAST_GAIN else None


def _shares(length: int, side: int) -> dict[int, Floats]:
    """Along one axis, each tile's start, and its share in each of its pixels.

    Tiles overlap by half or more. A share falls to nothing at the tile's edge, so no seam shows,
    but is broad, so a false alarm in one tile is outvoted by its neighbours.
    """
    count = math.ceil(2 * (length - side) / side) + 1
    starts = [round(start) for start in np.linspace(0, length - side, count)]
    weight = np.sin(np.pi * (np.arange(side) + 0.5) / side).astype(np.float32)
    total = np.zeros(length, np.float32)
    for start in starts:
        total[start : start + side] += weight
    return {start: weight / total[start : start + side] for start in starts}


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
    height, width = feed.batcher.pipeline.size
    down, across = _shares(mosaic.shape[0], height), _shares(mosaic.shape[1], width)
    corners = [(top, left) for top in down for left in across]
    tiles = (mosaic[top : top + height, left : left + width] for top, left in corners)
    blend = np.zeros(mosaic.shape[:2], np.float32)
    for (top, left), logits in zip(corners, _logits(feed, tiles), strict=True):
        if logits.shape != (height, width):
            logits = cv2.resize(logits, (width, height))
        blend[top : top + height, left : left + width] += logits * down[top][:, None] * across[left]
    return blend


def _tiled(feed: Feed, frame: Frame, tile: bool | int) -> Prediction:
    from mfnet.runtime.shrinking import shrunk  # the GPU path does without the CPU's resizer

    network = feed.batcher.pipeline.size
    size = mosaic_size(frame.shape[::-1] if frame.turns % 2 else frame.shape, network, tile)
    whole = feed.queue(replace(frame, out=None, result=None, lazy=True))
    if size is None:
        return whole.result()
    fine = _blended(feed, shrunk(frame, size, rows_first=True))
    logits = merged(np.rot90(whole.result().logits, frame.turns), fine, network)
    return Prediction(np.ascontiguousarray(np.rot90(logits, -frame.turns)), frame.shape)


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
