"""An engine's answers to a few generated scenes, which a bundle keeps to check other engines by.

The scenes are generated, so that no picture of the user's travels with a bundle. The answers are
logits, which say something even where a model finds no object.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from mfnet.media.images import Floats, Pixels, Size, resize_like_authors
from mfnet.media.scenes import camouflage_scene
from mfnet.parity.budget import Budget
from mfnet.parity.verdict import Comparison, Verdict

Infer = Callable[[Pixels], Floats]  # N x H x W x 3 at the network's size, to N x 1 x H x W
SCENES, SCENE_SHAPE = 3, (192, 256)
# Three scenes cannot hold an engine to its budget, and two sound INT8 engines round differently.
_LEAST_DRIFT_LIMIT, _OVERLAP_LIMIT = 0.02, 0.75
# A model is unsure of generated scenes, and a faint blob comes and goes between sound engines. So
# a dispute needs probabilities 0.5 apart, as a blank or inverted mask has beside any clear object.
_DISPUTE_LEVELS = 128
# Logits that vary less than this are flat: BF16 itself rounds a logit of -10 by 0.03.
_LEAST_SPREAD = 0.25


def mask_of(logits: Floats) -> Pixels:
    return np.asarray(127.5 * (1 + np.tanh(logits / 2))).round().astype(np.uint8)


def _levelled(logits: Floats, reference: Floats) -> Pixels:
    """A mask of where `logits` are above the middle of `reference`, which is never blank."""
    spread = max(float(reference.std()), _LEAST_SPREAD)
    return mask_of((logits - np.float32(np.median(reference))) * np.float32(2 / spread))


def scene_logits(infer: Infer, scenes: Pixels, size: Size, batch: int = 1) -> list[Floats]:
    """The logits of the scenes in turn, each of its scene's shape. Whole batches are run, so the
    scenes come round again where they do not fill one."""
    inputs = np.stack([resize_like_authors(scene, size) for scene in scenes])
    found: list[Floats] = []
    while len(found) < len(scenes):
        chosen = np.arange(len(found), len(found) + batch) % len(scenes)
        for logits in infer(inputs[chosen]):
            found.append(np.asarray(cv2.resize(logits[0], scenes.shape[2:0:-1])))
    return found


@dataclass(frozen=True)
class Answers:
    scenes: Pixels
    masks: Pixels
    logits: Floats | None  # format 1 stored only the masks

    @classmethod
    def of(cls, infer: Infer, size: Size, scenes: Pixels | None = None) -> "Answers":
        if scenes is None:
            scenes = np.stack([camouflage_scene(seed, SCENE_SHAPE)[0] for seed in range(SCENES)])
        logits = np.stack(scene_logits(infer, scenes, size))
        return cls(scenes, mask_of(logits), logits)

    @classmethod
    def read(cls, path: Path) -> "Answers":
        with np.load(path) as stored:
            return cls(stored["images"], stored["masks"], stored.get("logits"))

    def write(self, path: Path) -> None:
        assert self.logits is not None
        np.savez_compressed(path, images=self.scenes, masks=self.masks, logits=self.logits)

    def verdict(self, masks: Sequence[Pixels], budget: Budget, first: int = 0) -> Verdict:
        """On masks of the scenes in turn, from scene `first` on."""
        drift = max(_LEAST_DRIFT_LIMIT, 2 * budget.drift)
        limits = Budget(0, 0, drift, min(_OVERLAP_LIMIT, budget.overlap))
        pairs = zip(np.roll(self.masks, -first, axis=0), masks, strict=False)
        return Verdict([Comparison.of("scene", a, b, _DISPUTE_LEVELS) for a, b in pairs], limits)

    def misses(self, found: Sequence[Floats], budget: Budget) -> list[str]:
        """What is wrong with `scene_logits`. They are judged a round of scenes at a time, so that
        one bad place in a large batch is not averaged away."""
        if not np.isfinite(found).all():
            return ["NaN or infinity"]
        count, misses = len(self.scenes), []
        for start in (*range(0, len(found) - count, count), len(found) - count):
            logits = found[start : start + count]
            misses += self.verdict(list(map(mask_of, logits)), budget, start).misses
            if self.logits is not None:
                levelled = [
                    Comparison.of("scene", _levelled(stored, stored), _levelled(own, stored))
                    for stored, own in zip(np.roll(self.logits, -start, 0), logits, strict=True)
                ]
                verdict = Verdict(levelled, Budget(0, 0, 1, _OVERLAP_LIMIT))
                misses += [f"logits' {miss}" for miss in verdict.misses]
        return misses
