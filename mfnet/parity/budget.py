"""How far a compiled model's masks may be from the eager model's."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from mfnet.errors import InputError

_DEFAULTS = {
    "fp32": {"score": 0.0005, "mae": 0.0002, "drift": 0.001},
    "fp16": {"score": 0.002, "mae": 0.001, "drift": 0.008},
    "int8": {"score": 0.005, "mae": 0.003, "drift": 0.025},
}
# An object that covers a third of the picture meets its drift and overlap limits together.
_OVERLAP_LOST_PER_DRIFT = 3
# However much drift is allowed, a mask must be more right than wrong.
_LOWEST_OVERLAP = 0.5


def given_limits(**limits: float | None) -> dict[str, float]:
    return {name: limit for name, limit in limits.items() if limit is not None}


@dataclass(frozen=True)
class Budget:
    """Limits on means over images."""

    score: float  # the most that each of S, E and weighted F may lose
    mae: float  # the most that it may rise
    drift: float  # at most
    overlap: float  # at least

    def __post_init__(self) -> None:
        if not all(limit >= 0 for limit in dataclasses.astuple(self)) or self.overlap > 1:
            raise InputError(f"a budget's limits must be 0 or more, and overlap 1 or less: {self}")

    @classmethod
    def of(cls, limits: Mapping[str, float]) -> "Budget":
        """Where no overlap is given, as in a format 1 manifest, it follows from the drift."""
        overlap = max(_LOWEST_OVERLAP, round(1 - _OVERLAP_LOST_PER_DRIFT * limits["drift"], 6))
        return cls(**{"overlap": overlap, **limits})

    @classmethod
    def default(cls, precision: str, *, slimmed: bool = False, **changes: float) -> "Budget":
        return cls.of(_DEFAULTS["int8" if slimmed else precision] | changes)
