"""The parity verdict: how far a candidate's masks are from the reference's, against a budget."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from mfnet.errors import InputError
from mfnet.media.images import Pixels
from mfnet.metrics.scores import Doubles, Scores, summarise

LABELS = {"s_measure": "S", "e_measure": "E", "weighted_f": "weighted F", "mae": "MAE"}
# The reference has found something in an image when this share of it is foreground.
_OBJECT_AREA = 0.001


@dataclass(frozen=True)
class Budget:
    """What the mean over images may lose."""

    score: float  # in each of S, E and weighted F
    mae: float
    drift: float

    def __post_init__(self) -> None:
        if not all(limit >= 0 for limit in dataclasses.astuple(self)):
            raise InputError(f"a budget's limits must be 0 or more, not {self}")

    @classmethod
    def default(cls, precision: str, *, slimmed: bool = False) -> "Budget":
        if slimmed or precision == "int8":
            return cls(0.005, 0.003, 0.025)
        return cls(0.002, 0.001, 0.008) if precision == "fp16" else cls(0.0005, 0.0002, 0.001)

    def limit(self, name: str) -> float:
        return {"drift": self.drift, "mae": self.mae}.get(name, self.score)


def drift(a: Pixels, b: Pixels) -> float:
    """The mean absolute difference of two probability maps, unstretched."""
    return cv2.norm(a, b, cv2.NORM_L1) / (255 * a.size)


@dataclass(frozen=True)
class Comparison:
    """One image. Without a label it has no scores."""

    name: str
    drift: float
    area: float  # the share of the image that the reference calls foreground
    reference: Scores | None = None
    candidate: Scores | None = None


@dataclass(frozen=True)
class Verdict:
    comparisons: Sequence[Comparison]
    budget: Budget

    def scores(self, side: str) -> list[Scores]:
        """Of the 'reference' or the 'candidate'; empty without labels."""
        return [getattr(c, side) for c in self.comparisons if c.reference]

    def changes(self) -> dict[str, Doubles]:
        """Each image's drift and, with labels, candidate less reference for each score."""
        changes = {"drift": np.array([c.drift for c in self.comparisons])}
        if pairs := list(zip(self.scores("candidate"), self.scores("reference"), strict=True)):
            for name in LABELS:
                changes[name] = np.array([getattr(a, name) - getattr(b, name) for a, b in pairs])
        return changes

    @property
    def drift(self) -> float:
        return float(np.mean([c.drift for c in self.comparisons]))

    @property
    def misses(self) -> list[str]:
        found = []
        for name, values in self.changes().items():
            loss = values.mean() * (1 if name in ("drift", "mae") else -1)
            if not loss <= (limit := self.budget.limit(name)):
                label = f"{LABELS[name]} worse by" if name in LABELS else name
                found.append(f"{label} {loss:.4f} (budget {limit:g})")
        return found

    @property
    def status(self) -> str:
        """'fail'; else 'inconclusive' where the reference finds next to nothing; else 'pass'."""
        with_object = np.mean([c.area >= _OBJECT_AREA for c in self.comparisons])
        return "fail" if self.misses else "pass" if with_object >= 0.1 else "inconclusive"

    def intervals(self) -> dict[str, list[float]]:
        """95% intervals of the mean changes, by a paired bootstrap over images."""
        rng, found = np.random.default_rng(0), {}
        for name, values in self.changes().items():
            means = [rng.choice(values, len(values)).mean() for _ in range(1000)]
            found[name] = np.quantile(means, [0.025, 0.975]).tolist()
        return found

    def record(self) -> dict[str, Any]:
        """As manifests and reports store it."""
        sides = [side for side in ("reference", "candidate") if self.scores(side)]
        return {
            "status": self.status,
            "images": len(self.comparisons),
            "budget": dataclasses.asdict(self.budget),
            "change": {name: float(values.mean()) for name, values in self.changes().items()},
            "interval": self.intervals(),
            "misses": self.misses,
        } | {side: summarise(self.scores(side)) for side in sides}


def describe(record: dict[str, Any]) -> str:
    """A verdict's record in one line."""
    change = record["change"]
    parts = [f"drift {change['drift']:.4f} (budget {record['budget']['drift']:g})"]
    parts += [f"{label} {change[name]:+.4f}" for name, label in LABELS.items() if name in change]
    text = f"{record['status']} on {record['images']} images: {', '.join(parts)}"
    if record["status"] == "inconclusive":
        text += "; the checkpoint finds next to nothing in them, so they prove nothing"
    return text
