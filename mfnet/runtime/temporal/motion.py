"""What changed between two frames: nothing, what optical flow explains, or everything."""

import math
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import cv2
import numpy as np

from mfnet.media.images import Floats, Pixels, Size
from mfnet.runtime.shrinking import shrink
from mfnet.timing import latencies

_THUMBNAIL_PIXELS = 160 * 90  # finer flow takes longer, and scores about the same
# In grey levels. Noise peaks at about six times its mean, and codecs add a few levels of their own.
_NOISE_FLOOR, _NOISE_PEAK, _NOISE_CEILING = 4, 6, 12
# Ordinary motion leaves a fifth of the pictures' own detail unexplained, a jump within one scene
# two fifths, and a new scene more. The grey levels are so that noise on a blank wall is no cut.
_CUT_SHARE, _CUT_LEVELS = 0.3, 2
_TIMING_SECONDS = 0.015  # about five flows


def thumbnail(rgb: Pixels, shape: Size) -> Pixels:
    """What motion is judged on, in the proportions of `shape`."""
    scale = math.sqrt(_THUMBNAIL_PIXELS / math.prod(shape))
    height, width = (min(max(round(side * scale), 32), 450) for side in shape)
    return shrink(rgb, (height, width), rows_first=True)


def is_still(before: Pixels, after: Pixels) -> bool:
    """Whether two thumbnails differ nowhere by more than sensor noise would."""
    difference: Any = cv2.blur(cv2.subtract(after, before, dtype=cv2.CV_32F), (3, 3))
    mean, peak = cv2.norm(difference, cv2.NORM_L1) / after.size, cv2.norm(difference, cv2.NORM_INF)
    return bool(peak <= min(_NOISE_FLOOR + _NOISE_PEAK * mean, _NOISE_CEILING))


@lru_cache(maxsize=8)
def _positions(height: int, width: int) -> Any:
    return np.dstack(np.meshgrid(np.arange(width), np.arange(height))).astype(np.float32)


def warp(image: Any, flow: Floats) -> Any:
    """Give each pixel the value found at its offset in `flow`, which may be of another size."""
    height, width = image.shape[:2]
    if flow.shape[:2] == (height, width):
        places = flow + _positions(height, width)
    else:
        scale = np.diag([width / flow.shape[1], height / flow.shape[0]])
        places = cv2.resize(cv2.transform(flow, scale), (width, height))
        places += _positions(height, width)
    return cv2.remap(image, places, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


@dataclass(frozen=True)
class Motion:
    """From one thumbnail to the next, on the pixels of the second."""

    flow: Floats  # the x and y offset to where each pixel came from
    error: Floats  # in grey levels: what the flow leaves unexplained
    is_cut: bool

    def reversed(self) -> "Motion":
        """One step of fixed-point iteration scores as well as computing the flow again."""
        back = -warp(self.flow, -self.flow)
        return Motion(back, warp(self.error, back), self.is_cut)

    def unexplained(self) -> float:
        """The error where it is large, which tends to be on whatever moves by itself."""
        sample = self.error[::2, ::2].ravel()
        rank = len(sample) * 98 // 100
        return float(np.partition(sample, rank)[rank])


def _difference(first: Any, second: Any) -> Floats:
    """At each pixel, in the colour that differs most."""
    red, green, blue = cv2.split(cv2.absdiff(first, second))
    return np.asarray(cv2.max(cv2.max(red, green), blue), np.float32)


def _detail(rgb: Pixels) -> float:
    """The error that a flow three pixels out would leave."""
    return float(cv2.mean(_difference(rgb[3:, 3:], rgb[:-3, :-3]))[0])


class OpticalFlow:
    """Dense inverse search (Kroeger et al., ECCV 2016). One thread at a time may call it."""

    def __init__(self) -> None:
        self._search = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._search.setFinestScale(0)
        # Small patches, matched on brightness too, keep an object apart from its background.
        self._search.setPatchSize(4)
        self._search.setPatchStride(3)
        self._search.setUseMeanNormalization(False)

    def __call__(self, before: Pixels, after: Pixels) -> Motion:
        greys = [cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY) for rgb in (after, before)]
        flow = self._search.calc(*greys, None)
        error = _difference(warp(before, flow), after)
        excess = cv2.mean(error)[0] - _CUT_LEVELS
        is_cut = excess > _CUT_SHARE * min(_detail(before), _detail(after))
        return Motion(flow, cv2.blur(error, (3, 3)), bool(is_cut))


@cache
def flow_seconds() -> float:
    """How long one pair of frames takes on this machine."""
    flow, noise = OpticalFlow(), np.random.default_rng(0).integers(0, 256, (20, 36, 3), np.uint8)
    before, after = thumbnail(noise[1:], (9, 16)), thumbnail(noise[:-1], (9, 16))
    return min(latencies(lambda: flow(before, after), _TIMING_SECONDS))
