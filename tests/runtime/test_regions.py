import json
from dataclasses import asdict

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mfnet
from mfnet.runtime import prediction as predictions
from tests.support.properties import seeded


def discs(seed, shape):
    """A few, well apart, of which some cross the frame's edge."""
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[:40, :60]
    centres = rng.uniform(-3, 3, (4, 2)) + np.array([(2, 3), (20, 30), (37, 8), (20, 58)])
    fields = [rng.uniform(4, 9) - np.hypot(y - cy, x - cx) for cy, cx in centres]
    return mfnet.Prediction(np.max(fields, axis=0).astype(np.float32), shape)


def test_regions_of_a_mask():
    mask = np.zeros((20, 30), np.uint8)
    mask[2:4, 1:4], mask[10:15, 20:30], mask[18, 0] = 255, 204, 100
    large, small = mfnet.find_regions(mask)
    assert large == mfnet.Region((20, 10, 30, 15), 50, (24.5, 12.0), 0.8)
    assert (small.box.left, small.box.bottom, small.area_pixels) == (1, 4, 6)
    assert large.outline().tolist() == [[20, 10], [20, 14], [29, 14], [29, 10]]
    assert json.loads(json.dumps(asdict(small)))["box"] == [1, 2, 4, 4]
    assert mfnet.find_regions(mask, min_area_pixels=7) == [large]
    assert mfnet.find_regions(mask * 0) == []


@seeded
@given(
    st.integers(0, 999), st.integers(200, 900), st.integers(200, 900), st.sampled_from([0.3, 0.5])
)
def test_the_logits_give_the_regions_of_the_mask(seed, height, width, threshold):
    prediction = discs(seed, (height, width))
    exact = mfnet.find_regions(prediction.mask(), threshold=threshold)
    quick = prediction.regions(threshold=threshold, min_area_pixels=1)
    assert len(quick) == len(exact) == 4
    for one in exact:
        other = min(quick, key=lambda region: np.abs(np.subtract(region.box, one.box)).sum())
        assert other.box == pytest.approx(one.box, abs=1)
        assert other.area_pixels == pytest.approx(one.area_pixels, rel=0.02)
        assert other.centre == pytest.approx(one.centre, abs=1.5)
        assert other.confidence == pytest.approx(one.confidence, abs=0.01)
        areas = [cv2.contourArea(region.outline()) for region in (one, other)]
        assert areas[1] == pytest.approx(areas[0], rel=0.03)


def test_a_region_does_not_count_another_inside_its_box():
    logits = np.full((20, 20), -5, np.float32)
    logits[2:18, 2:18], logits[4:16, 4:16], logits[8:12, 8:12] = 5, -5, 5
    ring, island = mfnet.Prediction(logits, (200, 200)).regions()
    assert (ring.box, island.box) == ((20, 20, 180, 180), (80, 80, 120, 120))
    assert ring.area_pixels == pytest.approx(160**2 - 120**2, rel=0.03)
    assert ring.mask()[5, 80] and not ring.mask()[80, 80]


def test_a_record_leaves_out_specks_and_enlarges_nothing(monkeypatch):
    monkeypatch.delattr(predictions, "enlarge")
    logits = np.full((300, 400), -2, np.float32)
    logits[10:30, 10:50], logits[100:110, 100:110], logits[200, 200] = 2, 1, 2
    prediction = mfnet.Prediction(logits, (3000, 4000))
    record = json.loads(json.dumps(prediction.record("a.jpg")))
    sure, faint = record.pop("objects")
    assert record == {"source": "a.jpg", "frame": 0, "time": 0.0, "mask": None}
    assert (sure["id"], sure["box"], faint["id"]) == (1, [100, 100, 500, 300], 2)
    assert sure["area"] == pytest.approx(80_000, rel=0.01) and 0.86 < sure["score"] < 0.89
    assert prediction.record(min_score=0.8)["objects"] == [sure]
    assert len(prediction.regions(min_area_pixels=1)) == 3
    assert prediction.regions(threshold=1) == []


def test_supervision_gets_boxes_scores_and_masks():
    import supervision

    prediction = discs(0, (120, 180))
    found, inside = prediction.to_supervision(), prediction.mask() > 127
    assert found.xyxy.tolist() == [list(region.box) for region in prediction.regions()]
    assert (np.asarray(found.mask).any(axis=0) != inside).sum() < 0.02 * inside.sum()
    drawn = supervision.MaskAnnotator().annotate(np.zeros((120, 180, 3), np.uint8), found)
    assert drawn.any(axis=2).sum() == found.area.sum()
    assert len(prediction.to_supervision(min_score=1)) == 0
