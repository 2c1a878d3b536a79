"""From a frame on the host to the network's input."""

from typing import Any

import cv2
import cykooz_resizer as simd
import numpy as np
from PIL import Image

from mfnet.media.images import Pixels, Size
from mfnet.runtime.frames import Frame
from mfnet.runtime.yuv import Planes

_BILINEAR = simd.ResizeOptions(resize_alg=simd.ResizeAlg.convolution(simd.FilterType.bilinear))
_CACHED_BYTES = 10_000_000  # a 4K frame's luma; more would have left the cache before its turn


def _resize(rows: Pixels, mode: str, height: int, width: int) -> Pixels:
    """Pillow's antialiased bilinear filter, several times as fast, between dense arrays."""
    resized = np.empty((height, width, *rows.shape[2:]), np.uint8)
    source, target = (  # views, not copies
        Image.frombuffer(mode, (array.shape[1], len(array)), array, "raw", mode, 0, 1)
        for array in (rows, resized)
    )
    simd.Resizer().resize_pil(source, target, _BILINEAR)
    return resized


def _fetched(pixels: Pixels) -> Pixels:
    """Dense, and in the processor's cache. The resizer reads several rows at once, which the
    processor does not foresee: a decoder's plane takes a third as long after one pass in order."""
    if pixels.flags.c_contiguous and pixels.size <= _CACHED_BYTES:
        pixels.max()
    return np.ascontiguousarray(pixels)


def _shorten(pixels: Pixels, height: int) -> Pixels:
    """Mixes rows, which needs no knowledge of what is in them."""
    rows = pixels.reshape(len(pixels), -1)
    return _resize(rows, "L", height, rows.shape[1]).reshape(height, *pixels.shape[1:])


def _narrow(pixels: Pixels, width: int) -> Pixels:
    """One or three channels."""
    if pixels.ndim == 2:
        turned: Any = cv2.transpose(pixels)  # rows of single bytes are slow to mix along
        return np.asarray(cv2.transpose(_shorten(turned, width)))
    wide: Any = cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA)
    narrow = _resize(wide, "CMYK", len(pixels), width)  # since the fourth byte is no alpha
    return np.asarray(cv2.cvtColor(narrow, cv2.COLOR_RGBA2RGB))


def shrink(pixels: Pixels, size: Size, *, rows_first: bool) -> Pixels:
    """A new array, within a level or two of Pillow's.

    Pillow mixes the columns first. Rows first is faster for a large frame, but a sixth of the
    bytes then differ, not a thirtieth, which moves a mask by up to half of FP16's budget.
    """
    if pixels.shape[:2] == size:
        return pixels.copy()
    if rows_first:
        return _narrow(_shorten(_fetched(pixels), size[0]), size[1])
    return _shorten(_narrow(pixels, size[1]), size[0])


def _shrink_planes(planes: Planes, size: Size) -> Pixels:
    """Colour conversion is linear, so it can wait until the picture is small."""
    luma, *chroma = (_shorten(_fetched(plane), size[0]) for plane in planes.arrays)
    channels: list[Any] = [luma, *(chroma if len(chroma) == 2 else cv2.split(chroma[0]))]
    return planes.rgb([_narrow(channel, size[1]) for channel in channels])


def shrunk(frame: Frame, size: Size, *, rows_first: bool) -> Pixels:
    """The frame as upright RGB of `size`, in an array of its own."""
    stored = size[::-1] if frame.turns % 2 else size
    if planes := frame.planes():
        small = _shrink_planes(planes, stored)
    else:
        small = shrink(np.asarray(frame.pixels), stored, rows_first=rows_first)
    if frame.format == "bgr":
        small = np.asarray(cv2.cvtColor(small, cv2.COLOR_BGR2RGB))
    return np.ascontiguousarray(np.rot90(small, frame.turns))
