"""The one verdict on a candidate's masks, for export, rebuilding, loading and benchmarks."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from mfnet.media.images import Pixels
from mfnet.metrics.scores import Doubles, Scores, summarise
from mfnet.parity.budget import Budget
from mfnet.parity.measures import DISPUTE_LEVELS, Overlap, drift, overlap

LABELS = {"s_measure": "S", "e_measure": "E", "weighted_f": "weighted F", "mae": "MAE"}
# A region under this share of an image is a speck: too little to show that an engine works.
_SPECK = 0.001
_FEWEST_WITH_OBJECT = 0.1  # the share of the images that a conclusive verdict needs
_BOOTSTRAP_DRAWS = 1000


@dataclass(frozen=True)
class Comparison:
    """One image. Without a label it has no scores."""

    name: str
    drift: float
    overlap: Overlap
    area: float  # the share of the image that the reference calls foreground
    reference: Scores | None = None
    candidate: Scores | None = None

    @classmethod
    def of(
        cls, name: str, reference: Pixels, candidate: Pixels, levels: int = DISPUTE_LEVELS
    ) -> "Comparison":
        area = float(np.mean(reference > 127))
        return cls(name, drift(reference, candidate), overlap(reference, candidate, levels), area)


@dataclass(frozen=True)
class Verdict:
    comparisons: Sequence[Comparison]
    budget: Budget
    faults: Sequence[str] = ()  # what other checks of the same engine found

    def scores(self, side: Literal["reference", "candidate"]) -> list[Scores]:
        """Empty without labels."""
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
    def overlap(self) -> float:
        """The mean over the images in which either side finds something. A small object counts
        as much as a large one, and only specks count for less."""
        shares = [c.overlap.share for c in self.comparisons]
        weights = [min(1.0, c.overlap.area / _SPECK) for c in self.comparisons]
        return float(np.average(shares, weights=weights)) if any(weights) else 1.0

    @property
    def misses(self) -> list[str]:
        budget, found = self.budget, list(self.faults)
        if not self.drift <= budget.drift:
            found.append(f"drift {self.drift:.4f} (budget {budget.drift:g})")
        if not self.overlap >= budget.overlap:
            found.append(f"overlap {self.overlap:.3f} (at least {budget.overlap:g})")
        changes = self.changes()
        for name in [name for name in LABELS if name in changes]:
            change = changes[name].mean()
            loss, limit = (change, budget.mae) if name == "mae" else (-change, budget.score)
            if not loss <= limit:
                found.append(f"{LABELS[name]} worse by {loss:.4f} (budget {limit:g})")
        return found

    @property
    def status(self) -> Literal["pass", "fail", "inconclusive"]:
        """Inconclusive where nothing is missed, but the reference's masks are all but blank."""
        if self.misses:
            return "fail"
        with_object = np.mean([_SPECK <= c.area <= 1 - _SPECK for c in self.comparisons])
        return "pass" if with_object >= _FEWEST_WITH_OBJECT else "inconclusive"

    def intervals(self) -> dict[str, list[float]]:
        """95% intervals of the mean changes, by a paired bootstrap over images."""
        rng, found = np.random.default_rng(0), {}
        for name, values in self.changes().items():
            means = [rng.choice(values, len(values)).mean() for _ in range(_BOOTSTRAP_DRAWS)]
            found[name] = np.quantile(means, [0.025, 0.975]).tolist()
        return found

    def record(self) -> dict[str, Any]:
        """As manifests and reports store it."""
        record = {
            "status": self.status,
            "images": len(self.comparisons),
            "budget": dataclasses.asdict(self.budget),
            "change": {name: float(values.mean()) for name, values in self.changes().items()},
            "overlap": self.overlap,
            "interval": self.intervals(),
            "misses": self.misses,
        }
        if self.scores("reference"):
            record["reference"] = summarise(self.scores("reference"))
            record["candidate"] = summarise(self.scores("candidate"))
        return record


def describe(record: dict[str, Any]) -> str:
    """A verdict's record in one line."""
    change, budget = record["change"], record["budget"]
    parts = [f"drift {change['drift']:.4f} (budget {budget['drift']:g})"]
    if "overlap" in record:  # format 1 has none
        parts.append(f"overlap {record['overlap']:.3f} (at least {budget['overlap']:g})")
    parts += [f"{label} {change[name]:+.4f}" for name, label in LABELS.items() if name in change]
    text = f"{record['status']} on {record['images']} images: {', '.join(parts)}"
    if record["status"] == "inconclusive":
        text += "; the model finds next to nothing in them, so they prove little"
    return text
