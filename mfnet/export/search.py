"""The search for the fastest model inside the parity budget.

It tries the fastest first. After a miss it backs off whichever caused it, slimming or INT8, by as
much as the miss suggests, and ends at the unslimmed model with next to no INT8. Candidates are
chosen on the tuning samples; the validation samples only accept or reject the choice.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from mfnet.errors import ParityError
from mfnet.parity.budget import Budget
from mfnet.parity.verdict import Verdict
from mfnet.progress import log

# The share of the drift budget that the search spends; the rest is for images it has not seen.
MARGIN = 0.72
# Scores suffer more from the same drift where masks are sparser than this, so the aim shrinks.
_TYPICAL_COVER = 0.12
# Of the aim, at first. It is under half because slimming's errors move whole regions, which
# costs the scores more than the same drift from rounding. At 0.7, MFNet lost 0.005 of S.
_SLIMMING_SHARE = 0.42
# The shares of INT8's rounding noise that float fallback is asked to remove, in turn.
FALLBACKS = (0.0, 0.5, 0.8, 0.95, 0.995)
_MOST_SLIMMINGS = 3  # each takes minutes


@dataclass(frozen=True)
class Attempt:
    slimming_aim: float = 0.0  # the drift allowed to slimming; 0 for none
    fallback: float = 0.0
    slimmings: int = 0  # how many aims have been tried, with this one


class Tried(Protocol):
    @property
    def label(self) -> str: ...

    @property
    def slimming_drift(self) -> float: ...


@dataclass(frozen=True)
class BackOff:
    aim: float  # the drift of a candidate that leaves a margin
    int8: bool
    slim: bool

    @classmethod
    def within(cls, budget: Budget, cover: float, *, int8: bool, slim: bool) -> "BackOff":
        """`cover` is the mean probability in the eager model's masks."""
        return cls(MARGIN * budget.drift * min(1, cover / _TYPICAL_COVER), int8, slim)

    def first(self) -> Attempt:
        return Attempt(_SLIMMING_SHARE * self.aim, slimmings=1) if self.slim else Attempt()

    def after(
        self, last: Attempt, slimming_drift: float, drift: float, *, missed: bool
    ) -> Attempt | None:
        """Both drifts are on the tuning samples, before and after rounding. Slimming's error and
        rounding's add in quadrature."""
        rounding = math.sqrt(max(0.0, drift**2 - slimming_drift**2))
        further = [share for share in FALLBACKS if share > last.fallback] if self.int8 else []
        if further and (not last.slimming_aim or rounding > 0.75 * self.aim):
            allowed = (0.65 if last.slimming_aim else 0.95) * self.aim
            needed = 1 - (1 - last.fallback) * (allowed / max(rounding, 1e-9)) ** 2
            fallback = next((share for share in further if share >= needed), further[-1])
            return Attempt(last.slimming_aim, fallback, last.slimmings)
        if not last.slimming_aim:
            return None
        room = 0.95 * math.sqrt(max(0.0, self.aim**2 - rounding**2))
        aim = min(room, (0.7 if missed else 0.9) * slimming_drift)
        spent = last.slimmings >= _MOST_SLIMMINGS
        return Attempt(0.0 if spent else aim, last.fallback, last.slimmings + 1)


def nothing_written(label: str, verdict: Verdict) -> ParityError:
    return ParityError(
        f"nothing was written, as no model met the budget; the closest was {label}: "
        f"{', '.join(verdict.misses)}"
    )


def search[Candidate: Tried](
    back_off: BackOff,
    make: Callable[[Attempt], Candidate],
    tune: Callable[[Candidate], Verdict],
    validate: Callable[[Candidate], Verdict],
) -> Candidate:
    """The first candidate that leaves a margin and is validated; failing that, the most accurate
    one that is. It is the last that `validate` was given."""
    rejected: list[tuple[str, Verdict]] = []
    reserve: tuple[tuple[bool, float], Candidate] | None = None
    attempt: Attempt | None = back_off.first()
    while attempt:
        candidate = make(attempt)
        tuning = verdict = tune(candidate)
        rank = bool(tuning.misses), tuning.drift
        if rank <= (False, back_off.aim):
            if not (verdict := validate(candidate)).misses:
                return candidate
            rejected.append((candidate.label, verdict))
        elif reserve is None or rank < reserve[0]:
            reserve = rank, candidate
        missed = bool(verdict.misses)
        attempt = back_off.after(attempt, candidate.slimming_drift, tuning.drift, missed=missed)
        if attempt:
            log.info("  backing off, to leave a margin (drift %.4f or less)", back_off.aim)
    if reserve:
        candidate = reserve[1]
        if not (verdict := validate(candidate)).misses:
            return candidate
        rejected.append((candidate.label, verdict))
    raise nothing_written(*min(rejected, key=lambda entry: entry[1].drift))
