import av
import numpy as np
import pytest

from mfnet import Prediction
from mfnet.media.render import TINT, render, tint_plane
from mfnet.media.video.drawing import Painter
from mfnet.media.video.source import Picture
from tests.support.clips import picture


def test_an_overlay_is_a_tint_with_a_solid_outline():
    rgb, mask = picture(1), np.full((48, 64), 60, np.uint8)
    mask[10:30, 20:] = 230
    assert np.array_equal(render(rgb, mask, "cutout"), np.dstack([rgb, mask]))
    alpha = 0.55 * mask[..., None] / 255
    alpha[[10, 29], 20:] = alpha[10:30, 20] = 1  # and none along the picture's own edge
    assert np.abs(render(rgb, mask, "overlay") - (rgb * (1 - alpha) + alpha * TINT)).max() <= 1.5


@pytest.mark.parametrize(
    ("shape", "given", "written"),
    [
        ((1080, 1922), "yuv420p", "yuv420p"),
        ((202, 330), "nv12", "yuv420p"),
        ((201, 331), "yuv444p", "yuv444p"),
    ],
)
@pytest.mark.parametrize(("matrix", "level"), [("itu709", 1), ("itu601", 2), ("bt2020", 1)])
def test_an_overlay_in_yuv_is_the_one_in_rgb(shape, given, written, matrix, level):
    logits = np.full((64, 64), -9, np.float32)
    logits[5:20, 3:9] = logits[12:, 50:] = 6
    prediction = Prediction(logits, shape)
    small = av.VideoFrame.from_ndarray(picture(0) // 2 + 64)
    frame = small.reformat(*shape[::-1], given, dst_colorspace=matrix, dst_color_range=level)
    rgb, first = frame.to_ndarray(format="rgb24").copy(), Picture(frame, 0, 1)
    drawn = Painter(first, "overlay").frame(first, prediction, written)
    error = np.abs(
        drawn.to_ndarray(format="rgb24") - render(rgb, prediction.mask(), "overlay").astype(int)
    )
    assert (drawn.colorspace, drawn.color_range) == (frame.colorspace, level)
    assert error[prediction.mask() > 250].mean() < 2 and np.percentile(error, 98) < 8


@pytest.mark.parametrize("level", [0, 48, 255])
def test_every_level_under_every_paint(level):
    paint, before = np.indices((256, 256), np.uint8)
    tint_plane(plane := before.copy(), paint, level)
    assert np.abs(plane - (before + paint / 255 * (level - before.astype(int)))).max() <= 1
    assert np.array_equal(plane[0], before[0]) and (plane[255] == level).all()
