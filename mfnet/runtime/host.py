"""The pipeline of a CPU engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import cykooz_resizer as simd
import numpy as np
from PIL import Image

from mfnet.engines.base import HostEngine
from mfnet.media.images import Floats, Pixels, Size, resize_like_authors
from mfnet.runtime.counters import Counters
from mfnet.runtime.frames import LUMA, Format, Frame, rgb_from_yuv_matrix
from mfnet.runtime.pipeline import Pipeline, non_finite


def rgb_from_nv12(planes: Pixels, format: Format) -> Pixels:
    height, width = len(planes) * 2 // 3, planes.shape[1]
    chroma = planes[height:].reshape(height // 2, width // 2, 2)
    enlarged = cv2.resize(chroma, (width, height), interpolation=cv2.INTER_NEAREST)
    yuv = cv2.merge([planes[:height], *cv2.split(enlarged)])
    return np.asarray(cv2.transform(yuv, rgb_from_yuv_matrix(format)))


def widened(pixels: Pixels, format: Format = "rgb") -> Pixels:
    """A new array with four bytes a pixel, RGB first, which the resizer reads in place."""
    order = cv2.COLOR_BGR2RGBA if format == "bgr" else cv2.COLOR_RGB2RGBA
    return np.asarray(cv2.cvtColor(pixels, order))


def shrink(wide: Pixels, size: Size) -> Pixels:
    """Pillow's antialiased bilinear resize of a `widened` picture, several times as fast.

    Like Pillow, it resizes the rows and rounds before it resizes the columns. The other order
    changes a fifth of the bytes by one level, which is enough to move a mask.
    """
    options = simd.ResizeOptions(resize_alg=simd.ResizeAlg.convolution(simd.FilterType.bilinear))
    # As CMYK, since the fourth byte is no alpha.
    picture = Image.frombuffer("CMYK", wide.shape[1::-1], wide, "raw", "CMYK", 0, 1)
    for height in (picture.height, size[0]):
        source, picture = picture, Image.new("CMYK", (size[1], height))
        simd.Resizer().resize_pil(source, picture, options)
    return np.asarray(cv2.cvtColor(np.asarray(picture), cv2.COLOR_RGBA2RGB))


def mask_from_logits(logits: Floats, shape: tuple[int, int], out: Any = None) -> Pixels:
    """Resize, then sigmoid x 255, as 127.5 (1 + tanh(x / 2))."""
    large = cv2.resize(logits * np.float32(0.5), shape[::-1], interpolation=cv2.INTER_LINEAR)
    mask = np.asarray(cv2.convertScaleAbs(np.tanh(large, out=large), alpha=127.5, beta=127.5))
    if out is not None:
        out[...] = mask
    return mask


@dataclass(frozen=True)
class _Staged:
    frame: Frame
    pixels: Pixels  # our own copy: NV12, or `widened`


class HostPipeline(Pipeline):
    """`exact` resizes with Pillow itself, for FP32's budget."""

    def __init__(self, engine: HostEngine, size: Size, max_batch: int, *, exact: bool) -> None:
        self._engine, self._size, self._exact = engine, size, exact
        self.description, self.streams = engine.description, engine.streams
        self.max_batch, self.counters = min(max_batch, engine.max_batch), Counters()

    def stage(self, frame: Frame, stream: int | None) -> _Staged:
        pixels = np.asarray(frame.pixels)
        with self.counters.timing("copy"):
            own = pixels.copy() if frame.format in LUMA else widened(pixels, frame.format)
        return _Staged(frame, own)

    def _network_input(self, staged: _Staged) -> Pixels:
        format, pixels = staged.frame.format, staged.pixels
        wide = widened(rgb_from_nv12(pixels, format)) if format in LUMA else pixels
        if self._exact:
            return resize_like_authors(cv2.cvtColor(wide, cv2.COLOR_RGBA2RGB), self._size)
        return shrink(wide, self._size)

    def _mask(self, logits: Floats, frame: Frame) -> Any:
        if not np.isfinite(logits).all():
            return non_finite()
        mask = mask_from_logits(logits[0], frame.shape, frame.out)
        return mask if frame.result is None else frame.result

    def run(self, staged: Sequence[_Staged], *, alone: bool) -> list[Any]:
        with self.counters.timing("resize"):
            images = np.ascontiguousarray([self._network_input(one) for one in staged])
        with self.counters.timing("engine"):
            logits = self._engine.run(images, alone=alone)
        with self.counters.timing("mask"):
            return [self._mask(x, one.frame) for x, one in zip(logits, staged, strict=True)]

    def engine_only(self, images: Pixels, *, alone: bool = True) -> Callable[[], object]:
        return lambda: self._engine.run(images, alone=alone)

    def logits(self, images: Pixels) -> Floats:
        return self._engine.run(images)

    def close(self) -> None:
        del self._engine
