"""Rendering a picture and its mask as the frame that an encoder takes."""

from dataclasses import dataclass
from typing import Protocol

import cv2
import numpy as np
from av import VideoFrame
from av.video.reformatter import VideoReformatter

from mfnet.media.images import Pixels, Size
from mfnet.media.render import TINT, Render, paint_of, render, tint_plane
from mfnet.media.video.planes import copy_colour_tags, planes_of
from mfnet.media.video.source import Picture

Box = tuple[int, int, int, int]
_LIMITED, _FULL, _BT709, _UNSPECIFIED = 1, 2, 1, 2
# The colour matrices that an overlay keeps, by the number that a frame is tagged with.
_MATRICES = {_BT709: "itu709", _UNSPECIFIED: "itu601", 5: "itu601", 6: "itu601", 9: "bt2020"}
_TILE = 64  # even, for chroma; smaller tiles cost more in calls than they save in pixels
_UNSEEN = 2  # a mask this faint would move a pixel by one level at most
# From this side up, the colour planes alone have more rows than a network's output. So an
# overlay's mask is enlarged only to their size, which is a quarter of the work.
_COARSE_FROM_PIXELS = 1000


class Mask(Protocol):
    """A mask that is enlarged on demand, to any shape or to a window of it."""

    def box(self, shape: Size) -> Box | None: ...

    def mask(self, shape: Size, box: Box | None = None) -> Pixels: ...


@dataclass(frozen=True)
class ColourTags:
    colorspace: int = _BT709
    color_range: int = _LIMITED
    color_primaries: int = _UNSPECIFIED
    color_trc: int = _UNSPECIFIED


def _is_yuv(frame: VideoFrame) -> bool:
    return not frame.format.is_rgb and len(frame.format.components) >= 3


def _tags_for(first: Picture, kind: Render) -> ColourTags:
    if kind == "mask":  # which keeps all 256 levels
        return ColourTags(color_range=_FULL)
    frame = _frame_of(first.pixels)
    if kind == "cutout" or not _is_yuv(frame) or frame.colorspace not in _MATRICES:
        return ColourTags()
    level = frame.color_range or _LIMITED  # another matrix would cost a trip through RGB
    return ColourTags(frame.colorspace, level, frame.color_primaries, frame.color_trc)


def _frame_of(pixels: VideoFrame | Pixels) -> VideoFrame:
    if isinstance(pixels, VideoFrame):
        return pixels
    layout = "rgba" if pixels.shape[2] == 4 else "rgb24"
    frame = VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels), layout)
    frame.color_range = _FULL
    return frame


def _occupied(mask: Pixels) -> list[Box]:
    """Each run of tiles, along a row of them, in which the mask would show."""
    height, width = mask.shape
    columns = np.array([mask[top : top + _TILE].max(axis=0) for top in range(0, height, _TILE)])
    used = np.maximum.reduceat(columns, range(0, width, _TILE), axis=1) > _UNSEEN
    rows, edges = np.diff(used, prepend=False, append=False).nonzero()
    tops, lefts, rights = rows[::2], edges[::2], edges[1::2]
    runs = _TILE * np.column_stack([lefts, tops, rights, tops + 1])
    return np.minimum(runs, (width, height, width, height)).tolist()


class Painter:
    """Renders every picture at the size of the `first`, since an output has one size."""

    def __init__(self, first: Picture, kind: Render) -> None:
        self.shape, self.tags, self._kind = first.shape, _tags_for(first, kind), kind
        self._to_rgb, self._to_output = VideoReformatter(), VideoReformatter()
        swatch = self._converted(_frame_of(np.full((2, 2, 3), TINT, np.uint8)), "yuv444p")
        self._tint = [int(plane[0, 0]) for plane in planes_of(swatch)]

    def _converted(self, frame: VideoFrame, format: str) -> VideoFrame:
        height, width = self.shape
        tags = self.tags
        given = frame.format.name, frame.colorspace, frame.color_range or _LIMITED
        same = given == (format, tags.colorspace, tags.color_range)
        if same and (frame.height, frame.width) == self.shape:
            return frame
        kept = frame.colorspace == tags.colorspace and _is_yuv(frame)
        return self._to_output.reformat(
            frame,
            width,
            height,
            format,
            dst_colorspace=None if kept else _MATRICES[tags.colorspace],
            dst_color_range=tags.color_range,
            threads=1,
        )

    def array(self, picture: Picture, mask: Mask) -> Pixels:
        """RGB for an overlay, grey for a mask, RGBA for a cut-out."""
        alpha = mask.mask(self.shape)
        if self._kind == "mask":
            return alpha
        height, width = self.shape
        rgb = self._to_rgb.reformat(_frame_of(picture.pixels), width, height, "rgb24", threads=1)
        return render(rgb.to_ndarray().view(np.uint8), alpha, self._kind)

    def _mask_frame(self, mask: Mask, format: str) -> VideoFrame:
        frame = VideoFrame(self.shape[1], self.shape[0], format)
        luma, blue, red = planes_of(frame)
        luma[:], blue[:], red[:] = 0, 128, 128
        if box := mask.box(self.shape):
            left, top, right, bottom = box
            luma[top:bottom, left:right] = mask.mask(self.shape, box)
        return frame

    def _overlay_frame(self, picture: Picture, mask: Mask, format: str) -> VideoFrame:
        frame = self._converted(_frame_of(picture.pixels), format)
        height, width = self.shape
        coarse = format == "yuv420p" and min(self.shape) >= _COARSE_FROM_PIXELS
        alpha = mask.mask((height // 2, width // 2) if coarse else self.shape)
        if not (windows := _occupied(alpha)):
            return frame
        lefts, tops, rights, bottoms = zip(*windows, strict=True)
        used = np.s_[
            max(min(tops) - 1, 0) : max(bottoms) + 1, max(min(lefts) - 1, 0) : max(rights) + 1
        ]
        alpha[used] = paint_of(alpha[used], min(alpha.shape))
        frame.make_writable()  # the decoder may still predict later frames from this one
        for plane, level in zip(planes_of(frame), self._tint, strict=True):
            for left, top, right, bottom in windows:
                edges = (side * len(plane) // len(alpha) for side in (left, top, right, bottom))
                x0, y0, x1, y1 = edges
                part = alpha[top:bottom, left:right]
                if part.shape != (y1 - y0, x1 - x0):
                    part = cv2.resize(part, (x1 - x0, y1 - y0))
                tint_plane(plane[y0:y1, x0:x1], part, level)
        return frame

    def frame(self, picture: Picture, mask: Mask, format: str) -> VideoFrame:
        """An overlay may be drawn on the picture's own frame. It and a mask take 8-bit planar
        YUV, 4:2:0 or 4:4:4."""
        if self._kind == "cutout":
            return self._converted(_frame_of(self.array(picture, mask)), format)
        if self._kind == "mask":
            frame = self._mask_frame(mask, format)
        else:
            frame = self._overlay_frame(picture, mask, format)
        copy_colour_tags(self.tags, frame)
        return frame
