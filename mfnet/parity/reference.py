"""The eager model's masks for a set of samples, worked out once, and verdicts against them."""

import dataclasses
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np

from mfnet.media.folders import find_samples
from mfnet.media.images import Pixels, Truth
from mfnet.media.scenes import camouflage_scene
from mfnet.metrics.scores import Scorer, Scores
from mfnet.parity.budget import Budget
from mfnet.parity.verdict import Comparison, Verdict
from mfnet.progress import progress

GENERATED = 16


@dataclass(frozen=True)
class ValidationSample:
    """A picture to check parity on, and its label if it has one."""

    name: str
    read: Callable[[], tuple[Pixels, Truth | None]]


def samples_from_folder(folder: Path) -> list[ValidationSample]:
    samples = find_samples(folder, split="val")
    return [ValidationSample(sample.image.name, sample.read) for sample in samples]


def generated_samples(count: int = GENERATED) -> list[ValidationSample]:
    def read(seed: int) -> tuple[Pixels, None]:
        return camouflage_scene(seed)[0], None

    return [ValidationSample(f"scene {n}", partial(read, n)) for n in range(100, 100 + count)]


class Segments(Protocol):
    def predict(self, frame: Pixels) -> Pixels: ...

    def stream(self, frames: Iterable[Pixels]) -> Iterable[Pixels]: ...


@dataclass(frozen=True)
class _Packed:
    """Masks compress well, and a large set of large ones would otherwise fill the memory."""

    shape: tuple[int, ...]
    content: bytes

    @classmethod
    def of(cls, array: Pixels | Truth) -> "_Packed":
        return cls(array.shape, zlib.compress(array.tobytes(), 1))

    def array(self) -> Pixels:
        return np.frombuffer(zlib.decompress(self.content), np.uint8).reshape(self.shape)


class EagerReference:
    """`eager` gives the FP32 model's mask of a picture."""

    def __init__(
        self, eager: Callable[[Pixels], Pixels], samples: Sequence[ValidationSample]
    ) -> None:
        self.samples = samples
        self._answers: list[tuple[_Packed, _Packed | None, Scores | None]] = []
        means = []
        for sample in progress(samples, "eager reference"):
            rgb, truth = sample.read()
            mask = eager(rgb)
            means.append(mask.mean() / 255)
            # The scores stretch a map, which in an empty scene makes a picture of its rounding.
            if truth is None or not truth.any():
                self._answers.append((_Packed.of(mask), None, None))
            else:
                self._answers.append((_Packed.of(mask), _Packed.of(truth), Scorer(truth)(mask)))
        self.mean_probability = float(np.mean(means))

    def mask(self, index: int) -> Pixels:
        return self._answers[index][0].array()

    def pictures(self) -> Iterator[Pixels]:
        return (sample.read()[0] for sample in self.samples)

    def compare(self, masks: Iterable[Pixels], budget: Budget) -> Verdict:
        found = []
        rows = zip(self.samples, self._answers, masks, strict=True)
        for sample, (packed, truth, scores), mask in progress(rows, "parity", len(self.samples)):
            own = Scorer(truth.array().view(bool))(mask) if truth else None
            comparison = Comparison.of(sample.name, packed.array(), mask)
            found.append(dataclasses.replace(comparison, reference=scores, candidate=own))
        return Verdict(found, budget)

    def finds_objects(self) -> bool:
        """Whether a verdict on these samples can be conclusive."""
        own = map(self.mask, range(len(self.samples)))
        return self.compare(own, Budget.default("fp32")).status == "pass"

    def verdict(self, segmenter: Segments, budget: Budget) -> Verdict:
        """Through the runtime. The first picture goes alone, the others in batches."""

        def masks() -> Iterator[Pixels]:
            pictures = self.pictures()
            yield segmenter.predict(next(pictures))
            yield from segmenter.stream(pictures)

        return self.compare(masks(), budget)
