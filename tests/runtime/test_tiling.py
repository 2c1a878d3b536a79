import asyncio

import av
import cv2
import numpy as np
import pytest

import mfnet
from mfnet.runtime.tiling import mosaic_size
from tests.support import clips, toy

RED = 255, 128, 0  # which the toy network is sure of
SMALL, LARGE = np.s_[100:112, 500:512], np.s_[220:460, 60:360]


def near_sighted(images):
    """It misses what is under 3 pixels wide, and sees no object in a view that is all object."""
    logits = toy.network(images)
    for one in logits[:, 0]:
        one[:] = -6 if one.min() > 0 else cv2.morphologyEx(one, cv2.MORPH_OPEN, np.ones((3, 3)))
    return logits


def picture():
    rgb = np.full((480, 640, 3), (0, 0, 180), np.uint8)
    rgb[SMALL] = rgb[LARGE] = RED
    return rgb


def test_tiles_find_a_small_object_and_leave_a_large_one_whole(open_segmenter):
    segmenter = open_segmenter(near_sighted)
    assert len(segmenter.predict(picture(), lazy=True).regions()) == 1
    prediction = segmenter.predict(picture(), lazy=True, tile=True)
    large, small = prediction.regions()
    assert small.box == pytest.approx((500, 100, 512, 112), abs=1)
    assert large.box == pytest.approx((60, 220, 360, 460), abs=4)
    assert prediction.mask()[LARGE][8:-8, 8:-8].min() > 240
    assert segmenter.stats.frames > 100 and segmenter.stats.batches < segmenter.stats.frames


def test_tiles_that_disagree_leave_no_seam(open_segmenter):
    def moody(images):  # each tile's answer is flat, and differs from its neighbours'
        level = 1 + images.mean(axis=(1, 2, 3), dtype=np.float32) / 60
        return np.broadcast_to(level[:, None, None, None], (len(images), 1, *toy.SIZE)).copy()

    ramp = np.broadcast_to(np.arange(256, dtype=np.uint8)[None, :, None], (128, 256, 3))
    logits = open_segmenter(moody).predict(ramp, lazy=True, tile=64).logits
    assert np.ptp(logits) > 1.4 and np.abs(np.diff(logits)).max() < 0.05  # tiles differ by 0.5


def test_what_only_tiles_find_must_be_sure(open_segmenter):
    rgb = picture()
    rgb[SMALL] = 100, 0, 0  # a probability of 0.62
    assert open_segmenter(near_sighted).predict(rgb, tile=True)[SMALL].max() == 0


def test_every_kind_of_host_frame_gives_the_same_objects(open_segmenter):
    segmenter, rgb = open_segmenter(near_sighted, exact=False), picture()
    mask, out = segmenter.predict(rgb, tile=200), np.empty((480, 640), np.uint8)
    assert segmenter.predict(rgb[..., ::-1], format="bgr", out=out, tile=200) is out
    video = av.VideoFrame.from_ndarray(rgb).reformat(format="yuv420p")
    for other in (out, asyncio.run(segmenter.predict_async(video, tile=200))):
        assert other[SMALL].mean() > 150 and np.abs(other - mask.astype(int)).mean() < 1


def test_a_rotated_video_frame_has_its_objects_over_the_stored_pixels(
    open_segmenter, tmp_path, monkeypatch
):
    monkeypatch.setattr(clips, "picture", lambda *_: picture())
    with av.open(clips.write_clip(tmp_path / "in.mp4", [0], shape=(480, 640), rotation=90)) as clip:
        frame = next(clip.decode(video=0))
    _, small = open_segmenter(near_sighted).predict(frame, lazy=True, tile=200).regions()
    assert small.box == pytest.approx((500, 100, 512, 112), abs=3)


def test_a_small_picture_gets_no_tiles(open_segmenter):
    segmenter, rgb = open_segmenter(), toy.frame(0)
    assert np.array_equal(segmenter.predict(rgb, tile=True), segmenter.predict(rgb))
    assert segmenter.stats.frames == 2
    with pytest.raises(mfnet.InputError, match="a tile's side"):
        segmenter.predict(rgb, tile=0.5)


def test_the_mosaic_is_bounded():
    assert mosaic_size((3000, 4000), (288, 288), True) == (1496, 1995)
    assert mosaic_size((7500, 10000), (288, 288), True) == (1496, 1995)
    assert mosaic_size((10, 4000), (288, 288), True) == (288, 4000)
    with pytest.raises(mfnet.InputError, match="the least is 624"):
        mosaic_size((7500, 10000), (288, 288), 300)
