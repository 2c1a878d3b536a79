"""A decoder's frames give the masks of their RGB pictures, whatever their layout."""

import av
import cv2
import numpy as np
import pytest

from tests.support.toy import assert_mask_of, frame


def picture(shape=(120, 170)):
    return cv2.GaussianBlur(frame(3, shape), (0, 0), 6)


@pytest.mark.parametrize(
    ("layout", "space", "span", "shape"),
    [
        ("yuv420p", 1, "MPEG", (120, 170)),
        ("yuv420p", 6, "JPEG", (121, 171)),
        ("yuvj422p", 5, "JPEG", (120, 170)),
        ("yuv444p", 9, "MPEG", (120, 170)),
        ("nv12", 5, "MPEG", (120, 170)),
        ("yuv420p10le", 9, "MPEG", (120, 170)),
        ("p010le", 1, "MPEG", (120, 170)),
        ("yuyv422", 1, "MPEG", (120, 170)),
        ("yuv420p", 7, "MPEG", (120, 170)),
    ],
)
def test_layouts_colour_spaces_and_ranges(open_segmenter, layout, space, span, shape):
    coded = av.VideoFrame.from_ndarray(picture(shape)).reformat(
        format=layout, dst_colorspace=space, dst_color_range=span
    )
    coded.colorspace = space
    assert_mask_of(open_segmenter(exact=False).predict(coded), picture(shape), levels=10)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(
    ("degrees", "mirror", "top", "bottom"),
    [(90, False, np.s_[:, 90:], np.s_[:, :80]), (0, True, np.s_[:55], np.s_[65:])],
)
def test_the_network_sees_phone_video_upright(
    open_segmenter, tmp_path, exact, degrees, mirror, top, bottom
):
    with av.open(tmp_path / "turned.mp4", "w") as container:
        stream = container.add_stream("libx264", 30, width=170, height=120)
        stream.set_display_rotation(degrees, hflip=mirror)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(picture())) + stream.encode(None))
    with av.open(tmp_path / "turned.mp4") as container:
        turned = next(container.decode(video=0))

    def finds_the_top(images):
        logits = np.full((len(images), 1, *images.shape[1:3]), -20, np.float32)
        logits[:, :, :32] = 20
        return logits

    segmenter, out = open_segmenter(finds_the_top, exact=exact), np.zeros((120, 170), np.uint8)
    segmenter.predict(turned, out=out)
    lazy, smooth = (
        segmenter.predict(turned, lazy=True),
        segmenter.stream([turned] * 2, temporal="smooth"),
    )
    for mask in (out, segmenter.predict(turned), lazy.mask(), *smooth):
        assert mask.shape == (120, 170)
        assert mask[top].min() == 255 and mask[bottom].max() == 0
    mask = open_segmenter(exact=exact).predict(turned)
    assert_mask_of(mask, turned.to_ndarray(format="rgb24"), levels=8)
