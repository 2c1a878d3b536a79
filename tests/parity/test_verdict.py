import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mfnet import InputError
from mfnet.metrics.scores import Scorer
from mfnet.parity.budget import Budget
from mfnet.parity.verdict import Comparison, Verdict
from tests.support.properties import seeded

LOOSEST = Budget.default("int8")


def square(side, inverted=False, haze=0):
    mask = np.full((200, 200), haze, np.uint8)
    mask[20 : 20 + side, 20 : 20 + side] = 255
    return 255 - mask if inverted else mask


def verdict(*pairs, budget=LOOSEST):
    return Verdict([Comparison.of("a", *pair) for pair in pairs], budget)


@seeded
@given(side=st.integers(1, 170), inverted=st.booleans(), haze=st.integers(0, 60))
def test_no_blank_shifted_or_inverted_mask_passes_at_any_object_size(side, inverted, haze):
    reference = square(side, inverted, haze)
    shifted = np.roll(reference, max(1, side // 12), axis=1)
    for wrong in (reference * 0, reference * 0 + 255, 255 - reference, shifted):
        assert verdict((reference, wrong)).status == "fail"
    assert not verdict((reference, reference)).misses


def test_large_objects_do_not_hide_lost_small_ones():
    large, small = square(100), square(8)
    found = verdict(*[(large, large)] * 8, *[(small, small * 0)] * 2)
    assert found.misses == ["overlap 0.800 (at least 0.925)"]


def test_rounding_near_the_threshold_is_forgiven():
    above, below = square(20) // 255 * 135, square(20) // 255 * 120
    assert verdict((above, below)).status == "pass"


def test_a_loose_drift_budget_still_stops_a_black_mask():
    loose = Budget.default("int8", drift=1)
    assert verdict((square(20), square(0)), budget=loose).status == "fail"


@pytest.mark.parametrize("inverted", [False, True])
def test_blank_references_prove_nothing_but_a_false_object_fails(inverted):
    blank = square(0, inverted)
    assert verdict((blank, blank)).status == "inconclusive"
    assert verdict((blank, square(10, inverted))).status == "fail"


def test_drift_fails_where_overlap_is_whole():
    found = verdict((square(50), square(50, haze=20)))
    assert found.overlap == 1 and found.misses == ["drift 0.0735 (budget 0.025)"]


def test_a_lost_score_fails_and_a_gained_one_does_not():
    truth = square(100) > 0
    good, bad = (Scorer(truth)(np.roll(square(100), n, 0)) for n in (0, 20))

    def scored(reference, candidate):
        same = Comparison.of("a", square(100), square(100))
        scores = {"reference": reference, "candidate": candidate}
        return Verdict([dataclasses.replace(same, **scores)], LOOSEST)

    assert len(scored(good, bad).misses) == 4
    assert scored(bad, good).status == "pass"


@pytest.mark.parametrize("limits", [{"drift": -1}, {"overlap": 2}, {"mae": float("nan")}])
def test_impossible_limits_are_refused(limits):
    with pytest.raises(InputError):
        Budget.default("fp16", **limits)
