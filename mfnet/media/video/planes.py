"""A PyAV frame's planes as arrays, and turning a frame as a player would."""

from typing import Any

import cv2
import numpy as np
from av import VideoFrame

from mfnet.media.images import Pixels

_SUBSAMPLED = ("yuv420p", "yuvj420p")


def planes_of(frame: VideoFrame) -> list[Pixels]:
    """Views of an 8-bit planar frame, without each row's padding."""
    planes: Any = frame.planes
    return [np.ndarray((p.height, p.width), np.uint8, p, strides=(p.line_size, 1)) for p in planes]


def copy_colour_tags(source: object, target: object) -> None:
    """Between frames and codec contexts."""
    for tag in ("colorspace", "color_range", "color_primaries", "color_trc"):
        setattr(target, tag, getattr(source, tag))


def orientation(frame: VideoFrame) -> tuple[bool, bool, bool]:
    """Whether to transpose, then mirror left and right, then mirror top and bottom.

    The display matrix shows the pixel (x, y) at (a x + c y, b x + d y).
    """
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, False, False
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return (True, c < 0, b < 0) if abs(b) > abs(a) else (False, a < 0, d < 0)


def upright(frame: VideoFrame) -> VideoFrame:
    """The frame itself, or a turned copy that has no display matrix."""
    transpose, mirror, flip = turn = orientation(frame)
    if not any(turn):
        return frame
    if frame.format.name not in _SUBSAMPLED:
        wide = "yuv420p" if frame.format.chroma_height(2) == 1 else "yuv444p"
        frame = frame.reformat(format="gbrp" if frame.format.is_rgb else wide)
    sides = (frame.height, frame.width) if transpose else (frame.width, frame.height)
    turned = VideoFrame(*sides, frame.format.name)
    copy_colour_tags(frame, turned)
    for plane, target in zip(planes_of(frame), planes_of(turned), strict=True):
        if transpose:
            plane = cv2.transpose(plane, target)
        if mirror or flip:
            cv2.flip(plane, -1 if mirror and flip else int(mirror), target)
    return turned
