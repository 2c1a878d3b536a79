"""The search's choices, over candidates whose errors are a known function of the attempt."""

import math
from dataclasses import dataclass

import pytest

from mfnet import ParityError
from mfnet.export.search import FALLBACKS, Attempt, BackOff, search
from mfnet.parity.budget import Budget
from mfnet.parity.measures import Overlap
from mfnet.parity.verdict import Comparison, Verdict

BUDGET = Budget.default("int8")
BACK_OFF = BackOff(aim=0.018, int8=True, slim=True)


@dataclass
class Candidate:
    attempt: Attempt
    slimming_drift: float

    @property
    def label(self):
        return f"fallback {self.attempt.fallback}"


def verdict(drift):
    return Verdict([Comparison("a", drift, Overlap(1, 0.2), 0.2)], BUDGET)


def run(tuning, validation=None, back_off=BACK_OFF):
    """The chosen attempt, all that were made, and those that reached the validation samples."""
    made, validated = [], []

    def make(attempt):
        made.append(attempt)
        return Candidate(attempt, attempt.slimming_aim)

    def validate(candidate):
        validated.append(candidate.attempt)
        return verdict((validation or tuning)(candidate.attempt))

    chosen = search(back_off, make, lambda c: verdict(tuning(c.attempt)), validate)
    assert validated[-1] == chosen.attempt  # so its files and verdict are the ones in the bundle
    return chosen.attempt, made, validated


def with_rounding(noise):
    return lambda a: math.hypot(a.slimming_aim, noise * math.sqrt(1 - a.fallback))


def test_a_first_candidate_with_margin_is_taken():
    chosen, made, _ = run(with_rounding(0.005))
    assert made == [chosen] and chosen.slimming_aim > 0 and chosen.fallback == 0


def test_rounding_is_backed_off_in_one_step_and_slimming_is_kept():
    chosen, made, validated = run(with_rounding(0.05))
    assert [attempt.fallback for attempt in made] == [0, 0.95]
    assert chosen.slimming_aim == made[0].slimming_aim
    assert validated == [chosen]


def test_a_miss_on_validation_backs_slimming_off():
    chosen, made, _ = run(with_rounding(0.002), lambda a: 0.03 if a.slimming_aim > 0.006 else 0.01)
    assert len(made) == 2 and 0 < chosen.slimming_aim < 0.006


def test_slimming_is_given_up_in_the_end():
    chosen, made, _ = run(lambda a: a.slimming_aim, lambda a: 1 if a.slimming_aim else 0)
    assert chosen.slimming_aim == 0 and len(made) == 4


def test_a_model_inside_the_budget_is_not_lost_to_later_misses():
    chosen, made, _ = run(
        lambda a: 0.03 if a.fallback else 0.02, back_off=BackOff(0.018, True, False)
    )
    assert chosen == made[0] and made[-1].fallback == FALLBACKS[-1]


def test_the_error_names_the_closest():
    with pytest.raises(ParityError, match=r"closest was fallback 0\.995: drift 0\.0302"):
        run(lambda a: 0.08 - 0.05 * a.fallback, back_off=BackOff(0.018, True, False))


def test_sparse_masks_lower_the_aim():
    aims = [BackOff.within(BUDGET, cover, int8=True, slim=False).aim for cover in (0.5, 0.12, 0.03)]
    assert aims == pytest.approx([0.018, 0.018, 0.0045])
