"""The pipeline of a CPU engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import cykooz_resizer as simd
import numpy as np
from PIL import Image

from mfnet.engines.base import HostEngine
from mfnet.media.images import Floats, Pixels, resize_like_authors
from mfnet.runtime.counters import Counters
from mfnet.runtime.frames import LUMA, Format, Frame, rgb_from_yuv_matrix
from mfnet.runtime.pipeline import Pipeline, non_finite


def rgb_from_nv12(planes: Pixels, format: Format) -> Pixels:
    height, width = len(planes) * 2 // 3, planes.shape[1]
    chroma = planes[height:].reshape(height // 2, width // 2, 2)
    enlarged = cv2.resize(chroma, (width, height), interpolation=cv2.INTER_NEAREST)
    yuv = cv2.merge([planes[:height], *cv2.split(enlarged)])
    return np.asarray(cv2.transform(yuv, rgb_from_yuv_matrix(format)))


def _filtered() -> simd.ResizeOptions:
    return simd.ResizeOptions(resize_alg=simd.ResizeAlg.convolution(simd.FilterType.bilinear))


def _to_height(pixels: Pixels, height: int) -> Pixels:
    """A new array. Seen as one grey picture, three times as wide, a frame is read in place."""
    source = Image.fromarray(pixels.reshape(len(pixels), -1))
    target = Image.new("L", (source.width, height))
    simd.Resizer().resize_pil(source, target, _filtered())
    return np.asarray(target).reshape(height, -1, 3)


def shrink(pixels: Pixels, size: int) -> Pixels:
    """Pillow's antialiased bilinear filter to within one level, several times as fast."""
    rows = pixels if len(pixels) == size else _to_height(pixels, size)
    source = simd.ImageData(rows.shape[1], size, simd.PixelType.U8x3, rows.tobytes())
    target = simd.ImageData(size, size, simd.PixelType.U8x3)
    simd.Resizer().resize(source, target, _filtered())
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(size, size, 3)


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
    pixels: Pixels  # our own copy, perhaps of another height


class HostPipeline(Pipeline):
    """`exact` resizes with Pillow itself, for FP32's budget."""

    def __init__(self, engine: HostEngine, size: int, max_batch: int, *, exact: bool) -> None:
        self._engine, self._size, self._exact = engine, size, exact
        self.description, self.streams = engine.description, engine.streams
        self.max_batch, self.counters = min(max_batch, engine.max_batch), Counters()

    def stage(self, frame: Frame, stream: int | None) -> _Staged:
        pixels = np.asarray(frame.pixels)
        with self.counters.timing("copy"):
            if self._exact or frame.format in LUMA:
                return _Staged(frame, pixels.copy())
            return _Staged(frame, _to_height(pixels, self._size))  # hardly slower than a copy

    def _network_input(self, staged: _Staged) -> Pixels:
        format = staged.frame.format
        pixels = rgb_from_nv12(staged.pixels, format) if format in LUMA else staged.pixels
        small = (resize_like_authors if self._exact else shrink)(pixels, self._size)
        return small[..., ::-1] if format == "bgr" else small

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

    def close(self) -> None:
        del self._engine
