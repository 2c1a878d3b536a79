import numpy as np
import pytest

from mfnet.metrics.objects import Match, match, picture_score, summarise_matches


def drawn(*boxes):
    """Each box is left, top, right, bottom and a level."""
    mask = np.zeros((400, 500), np.uint8)
    for left, top, right, bottom, level in boxes:
        mask[top:bottom, left:right] = level
    return mask


def test_an_object_is_found_by_half_of_it():
    truth = drawn((0, 0, 100, 100, 1), (200, 0, 300, 100, 1), (400, 300, 410, 310, 1)) > 0
    mask = drawn((0, 0, 50, 100, 204), (200, 0, 249, 100, 255), (400, 300, 410, 310, 153))
    found = match(mask, truth)
    assert found.objects == pytest.approx([0.8, 0, 0.6]) and found.alarm is None
    assert found.iou == pytest.approx(10_000 / 20_100)
    assert found.dice == pytest.approx(20_000 / 30_100)


def test_a_blob_over_everything_finds_nothing():
    assert match(drawn((0, 0, 500, 400, 255)), drawn((0, 0, 100, 100, 1)) > 0).objects == [0]


def test_a_twig_does_not_make_two_objects_nor_a_stray_pixel_one():
    truth = drawn((0, 0, 100, 100, 1), (103, 0, 150, 100, 1), (300, 300, 301, 301, 1)) > 0
    assert match(truth * np.uint8(255), truth).objects == [1]


def test_faint_maps_are_not_stretched_and_specks_raise_no_alarm():
    empty = drawn() > 0
    assert match(drawn((0, 0, 99, 99, 127)), empty) == Match(1, [], 0)
    assert match(drawn((0, 0, 4, 4, 255)), empty).alarm == 0
    assert match(mask := drawn((0, 0, 20, 20, 153)), empty).alarm == pytest.approx(0.6)
    assert picture_score(mask, least_area=0.005) == 0


def test_the_threshold_lies_in_the_gap_between_objects_and_alarms():
    objects = [Match(0.5, [0.9, 0.95], None), Match(0.25, [0, 0.65], None)]
    alarms = [Match(0, [], 0.7), Match(0, [], 0.795), Match(1, [], 0)]
    assert summarise_matches(objects + alarms) == {
        "iou": 0.375,
        "dice": pytest.approx((2 / 3 + 0.4) / 2),
        "objects": 4,
        "found": 3,
        "empty_pictures": 3,
        "false_alarms": 2,
        "best": {"threshold": 0.85, "found": 2, "false_alarms": 0},
    }
    assert summarise_matches(objects + alarms[2:])["best"]["threshold"] == 0.5
    assert summarise_matches(objects)["best"] is None
    assert summarise_matches(alarms)["iou"] is None
