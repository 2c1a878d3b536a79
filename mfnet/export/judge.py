"""The eager model's masks for a set of pictures, worked out once, and verdicts against them."""

import dataclasses
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from mfnet.export.pictures import Case
from mfnet.media.images import Pixels, Size, Truth
from mfnet.metrics.scores import Scorer, Scores
from mfnet.models.blocks import Network
from mfnet.models.eager import eager_mask
from mfnet.parity.budget import Budget
from mfnet.parity.verdict import Comparison, Verdict
from mfnet.progress import progress
from mfnet.runtime.segmenter import Segmenter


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


class Judge:
    def __init__(self, model: Network, cases: Sequence[Case], size: Size) -> None:
        self.cases = cases
        self._answers: list[tuple[_Packed, _Packed | None, Scores | None]] = []
        means = []
        for case in progress(cases, "eager reference"):
            rgb, truth = case.read()
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                mask = eager_mask(model, rgb, size)
            means.append(mask.mean() / 255)
            if truth is None:
                self._answers.append((_Packed.of(mask), None, None))
            else:
                self._answers.append((_Packed.of(mask), _Packed.of(truth), Scorer(truth)(mask)))
        self.mean_probability = float(np.mean(means))

    def reference(self, index: int) -> Pixels:
        return self._answers[index][0].array()

    def pictures(self) -> Iterator[Pixels]:
        return (case.read()[0] for case in self.cases)

    def compare(self, masks: Iterable[Pixels], budget: Budget) -> Verdict:
        found = []
        rows = zip(self.cases, self._answers, masks, strict=True)
        for case, (packed, truth, scores), mask in progress(rows, "parity", len(self.cases)):
            reference = packed.array()
            own = Scorer(truth.array().view(bool))(mask) if truth else None
            found.append(
                dataclasses.replace(
                    Comparison.of(case.name, reference, mask), reference=scores, candidate=own
                )
            )
        return Verdict(found, budget)

    def verdict(self, segmenter: Segmenter, budget: Budget) -> Verdict:
        """Through the runtime. The first picture goes alone, the others in batches."""

        def masks() -> Iterator[Pixels]:
            pictures = self.pictures()
            yield segmenter.predict(next(pictures))
            yield from segmenter.stream(pictures)

        return self.compare(masks(), budget)
