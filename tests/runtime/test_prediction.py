import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mfnet
from mfnet.media.images import resize_like_authors
from mfnet.runtime.host import HostPipeline
from tests.support import toy
from tests.support.properties import seeded
from tests.support.toy import assert_mask_of, frame

sides = st.integers(1, 1300)


def blobs(seed):
    rng = np.random.default_rng(seed)
    logits = cv2.resize(rng.normal(-18, 6, (5, 6)).astype(np.float32), (40, 24))
    logits[tuple(rng.integers((24, 40)))] = 30
    return logits


@seeded
@given(st.integers(0, 999), sides, sides)
def test_skipping_what_is_zero_changes_nothing(seed, height, width):
    prediction = mfnet.Prediction(blobs(seed), (height, width))
    whole = torch.nn.functional.interpolate(
        torch.tensor(prediction.logits)[None, None], (height, width), mode="bilinear"
    )
    mask = prediction.mask()
    assert np.abs(mask - 255 * whole[0, 0].sigmoid().numpy()).max() < 0.55
    left, top, right, bottom = box = prediction.box()
    assert mask[top:bottom, left:right].sum() == mask.sum()
    assert cv2.absdiff(prediction.mask(box=box), mask[top:bottom, left:right]).max() <= 1
    corner = width // 3, height // 2, width, height
    assert cv2.absdiff(prediction.mask(box=corner), mask[height // 2 :, width // 3 :]).max() <= 1


def test_an_empty_prediction_has_no_box_and_a_box_must_fit():
    empty = mfnet.Prediction(np.full((4, 4), -9, np.float32), (20, 30))
    assert empty.box() is None
    assert np.array_equal(empty.mask((7, 9)), np.zeros((7, 9)))
    with pytest.raises(mfnet.InputError, match="inside 30 x 20"):
        empty.mask(box=(0, 0, 20, 30))


def test_lazy_results_give_the_same_masks(open_segmenter):
    segmenter, frames = open_segmenter(), [frame(n, (30 + n, 80)) for n in range(20)]
    for found, rgb in zip(list(segmenter.stream(frames, lazy=True)), frames, strict=True):
        assert found.logits.shape == toy.SIZE
        assert_mask_of(found.mask(), rgb)
    with pytest.raises(mfnet.InputError, match="leave out"):
        segmenter.predict(frames[0], lazy=True, out=np.zeros((30, 80), np.uint8))


@pytest.mark.parametrize("exact", [True, False])
def test_the_networks_input_may_be_rectangular(exact):
    rgb, size = frame(0, (90, 70)), (32, 96)
    with mfnet.Segmenter.over(HostPipeline(toy.ToyEngine(), size, 2, exact=exact)) as segmenter:
        found, mask = segmenter.predict(rgb, lazy=True), segmenter.predict(rgb)
    expected = toy.network(resize_like_authors(rgb, size)[None])[0, 0]
    np.testing.assert_allclose(found.logits, expected, atol=0.07)
    assert mask.shape == (90, 70) and np.array_equal(mask, found.mask())
