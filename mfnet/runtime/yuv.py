"""A decoder's YUV planes, read where they lie."""

import re
from dataclasses import dataclass
from typing import Any, Literal

import cv2
import numpy as np

from mfnet.media.images import Pixels

Luma = tuple[float, float]  # the shares of red and blue
Nv12 = Literal["nv12", "nv12-bt601"]
_BT709, _BT601, _BT2020 = (0.2126, 0.0722), (0.299, 0.114), (0.2627, 0.0593)
# NV12 arrays are taken to be of limited range, as decoders give them.
LUMA: dict[Nv12, Luma] = {"nv12": _BT709, "nv12-bt601": _BT601}
# By FFmpeg's AVColorSpace. It takes the unspecified one, 2, for BT.601.
_COLOUR_SPACES = {1: _BT709, 2: _BT601, 5: _BT601, 6: _BT601, 9: _BT2020}
_FULL_RANGE = 2  # AVCOL_RANGE_JPEG
_LAYOUTS = re.compile(r"yuvj?4(20|22|44)p(10le)?|nv12|p010le")


def rgb_from_yuv_matrix(luma: Luma, *, full_range: bool = False) -> np.ndarray[Any, Any]:
    """3 x 4, to be applied to (Y, U, V, 1)."""
    red, blue = luma
    green = 1 - red - blue
    u, v = 2 * (1 - blue), 2 * (1 - red)
    matrix = np.array([[1, 0, v], [1, -u * blue / green, -v * red / green], [1, u, 0]])
    if not full_range:
        matrix *= (255 / 219, 255 / 224, 255 / 224)
    return np.column_stack([matrix, -matrix @ (0 if full_range else 16, 128, 128)])


@dataclass(frozen=True)
class Planes:
    arrays: list[Pixels]  # Y, then U and V apart or as the two channels of one
    luma: Luma
    full_range: bool = False

    def rgb(self, channels: list[Any]) -> Pixels:
        """From this picture's Y, U and V, all brought to one size."""
        matrix = rgb_from_yuv_matrix(self.luma, full_range=self.full_range)
        return np.asarray(cv2.transform(cv2.merge(channels), matrix))

    def whole_rgb(self) -> Pixels:
        size = self.arrays[0].shape[::-1]
        whole = [cv2.resize(one, size, interpolation=cv2.INTER_NEAREST) for one in self.arrays]
        return self.rgb(whole)

    def as_nv12(self) -> tuple[Pixels, Nv12] | None:
        """One array and its format, if the picture is of a kind that NV12 arrays can hold."""
        y, *chroma = self.arrays
        formats = [name for name, luma in LUMA.items() if luma == self.luma]
        halved = y.shape == (2 * chroma[0].shape[0], 2 * chroma[0].shape[1])
        if self.full_range or not formats or not halved:
            return None
        return np.concatenate([y, cv2.merge(chroma).reshape(-1, y.shape[1])]), formats[0]


def planes_of_nv12(array: Pixels, luma: Luma) -> Planes:
    height, width = len(array) * 2 // 3, array.shape[1]
    y, chroma = array[:height], array[height:]
    return Planes([y.reshape(height, width), chroma.reshape(height // 2, width // 2, 2)], luma)


def _plane(plane: Any, channels: int, name: str) -> Pixels:
    ten_bits = name.endswith("10le")
    rows = np.frombuffer(plane, "<u2" if ten_bits else np.uint8).reshape(plane.height, -1)
    rows = rows[:, : plane.width * channels]
    if ten_bits:  # P010 keeps them at the top of its sixteen
        rows = cv2.convertScaleAbs(rows, alpha=1 / 256 if name == "p010le" else 1 / 4)
    return rows if channels == 1 else rows.reshape(plane.height, plane.width, channels)


def planes_of_video_frame(frame: Any) -> Planes | None:
    """None if a PyAV frame's layout or colour space is not among the usual ones."""
    name, planes = frame.format.name, frame.planes
    if not _LAYOUTS.fullmatch(name) or frame.colorspace not in _COLOUR_SPACES:
        return None
    if any(plane.line_size < 0 for plane in planes):  # stored bottom up
        return None
    channels = (1, 2) if len(planes) == 2 else (1, 1, 1)
    arrays = [_plane(plane, count, name) for plane, count in zip(planes, channels, strict=True)]
    full_range = frame.color_range == _FULL_RANGE or name.startswith("yuvj")
    return Planes(arrays, _COLOUR_SPACES[frame.colorspace], full_range)
