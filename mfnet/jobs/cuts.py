"""Where a video goes from one shot to the next."""

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from mfnet.media.images import Pixels
from mfnet.media.video.planes import planes_of
from mfnet.media.video.source import Picture
from mfnet.runtime.temporal.motion import OpticalFlow

_WIDTH, _HEIGHT = 160, 90
_PLAIN_LUMA = "yuv420p", "yuvj420p"  # most video, which is read several times as quickly in place
# Optical flow decides, but takes a good part of a small network's time. So it is asked only when
# the picture changes by this much more than it lately has, and by a grey level.
_SURPRISE = 1.2
_FADING = 0.97  # a frame, so that repeated frames do not make the others a surprise


class Cuts:
    def __init__(self) -> None:
        self._flow, self._reformatter = OpticalFlow(), VideoReformatter()
        self._before: Pixels | None = None
        self._shape = 0, 0
        self._usual = 0.0  # the mean change between frames, in grey levels

    def _thumbnail(self, pixels: av.VideoFrame | Pixels) -> Pixels:
        """From four points a pixel, since a true average would read the whole frame."""
        sides = 2 * _WIDTH, 2 * _HEIGHT
        if not isinstance(pixels, av.VideoFrame):
            points = cv2.resize(pixels, sides, interpolation=cv2.INTER_NEAREST)
            grey = cv2.cvtColor(points, cv2.COLOR_RGB2GRAY)
        elif pixels.format.name in _PLAIN_LUMA:
            grey = cv2.resize(planes_of(pixels)[0], sides, interpolation=cv2.INTER_NEAREST)
        else:
            small = self._reformatter.reformat(
                pixels, *sides, "gray", interpolation="POINT", threads=1
            )
            grey = small.to_ndarray()
        return np.asarray(cv2.resize(grey, (_WIDTH, _HEIGHT), interpolation=cv2.INTER_AREA))

    def skip(self) -> None:
        """For a picture that is not shown to `is_cut`."""
        self._before = None

    def is_cut(self, picture: Picture) -> bool:
        """Whether `picture` starts a shot. A change of size does."""
        before, after = self._before, self._thumbnail(picture.pixels)
        resized = picture.shape != self._shape
        self._before, self._shape = after, picture.shape
        if before is None or resized:
            return True
        change, cut = cv2.norm(before, after, cv2.NORM_L1) / after.size, False
        if change > _SURPRISE * self._usual + 1:
            pair = [cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB) for grey in (before, after)]
            cut = self._flow(*pair).is_cut
        self._usual = 0 if cut else max(change, _FADING * self._usual)
        return cut
