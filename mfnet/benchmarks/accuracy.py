"""Contenders on a dataset: each against its eager model and, with labels, against the truth."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from mfnet.benchmarks.contenders import Contender
from mfnet.media.folders import Sample, find_samples
from mfnet.media.images import Pixels
from mfnet.metrics.objects import Match, match, summarise_matches
from mfnet.metrics.scores import Scores
from mfnet.parity.reference import EagerReference, ValidationSample, generated_samples
from mfnet.progress import log
from mfnet.runtime.segmenter import Segmenter

_WORST = 4


@dataclass(frozen=True)
class WorstCase:
    contender: str
    sample: ValidationSample
    caption: str
    engine: Pixels
    eager: Pixels | None = None  # None where the fault is against the truth
    drift: float = 0


@dataclass
class Dataset:
    name: str
    samples: list[ValidationSample]
    files: list[Sample] = field(default_factory=list)  # none for generated scenes
    scores: dict[str, list[Scores]] = field(default_factory=dict)  # by contender
    worst: list[WorstCase] = field(default_factory=list)

    @classmethod
    def at(cls, path: Path) -> "Dataset":
        files = find_samples(path, split="val")
        root = os.path.commonpath({file.image.absolute().parent for file in files})
        names = (file.image.absolute().relative_to(root).as_posix() for file in files)
        return cls(str(path), list(map(ValidationSample, names, (f.read for f in files))), files)

    @classmethod
    def generated(cls) -> "Dataset":
        return cls("generated scenes", generated_samples())


@dataclass
class _Matching:
    """A segmenter that matches its masks with the labels as they pass, so that it runs once."""

    segmenter: Segmenter
    files: Iterator[Sample]
    matches: list[Match] = field(default_factory=list)

    def note(self, mask: Pixels) -> Pixels:
        if (file := next(self.files, None)) and (truth := file.truth()) is not None:
            self.matches.append(match(mask, truth))
        return mask

    def predict(self, frame: Pixels) -> Pixels:
        return self.note(self.segmenter.predict(frame))

    def stream(self, frames: Iterable[Pixels]) -> Iterable[Pixels]:
        return map(self.note, self.segmenter.stream(frames))


def _mask(c: Contender, sample: ValidationSample) -> Pixels:
    return c.segmenter.predict(sample.read()[0])


def _record_parity(
    dataset: Dataset, c: Contender, reference: EagerReference, matching: _Matching
) -> None:
    log.info("parity of %s on %s", c.name, dataset.name)
    verdict = reference.verdict(matching, c.budget)
    dataset.scores[c.name] = verdict.scores("candidate")
    dataset.scores[c.facts["eager"]] = verdict.scores("reference")
    drifts = verdict.changes()["drift"]
    order = drifts.argsort()[::-1][:_WORST].tolist()
    worst = [{"image": dataset.samples[i].name, "drift": drifts[i]} for i in order]
    c.facts.setdefault("parity", {})[dataset.name] = verdict.record() | {"worst": worst}
    for i in order if c.kind == "bundle" else ():
        sample, caption = dataset.samples[i], f"drift {drifts[i]:.4f}"
        dataset.worst.append(
            WorstCase(c.name, sample, caption, _mask(c, sample), reference.mask(i), drifts[i])
        )


def _record_matches(dataset: Dataset, c: Contender, matches: list[Match]) -> None:
    pairs = list(zip(dataset.samples, matches, strict=True))
    poor = sorted(((s, m.iou) for s, m in pairs if m.alarm is None), key=lambda x: x[1])[:_WORST]
    false = sorted(((s, m.alarm) for s, m in pairs if m.alarm), key=lambda x: -x[1])[:_WORST]
    c.facts.setdefault("accuracy", {})[dataset.name] = summarise_matches(matches) | {
        "worst": [{"image": sample.name, "iou": iou} for sample, iou in poor],
        "worst_false_alarms": [{"image": sample.name, "score": score} for sample, score in false],
    }
    if c.kind == "bundle":
        cases = [(sample, f"IoU {iou:.2f}") for sample, iou in poor]
        cases += [(sample, f"a false alarm, score {score:.2f}") for sample, score in false]
        dataset.worst += [WorstCase(c.name, s, caption, _mask(c, s)) for s, caption in cases]


def judge(dataset: Dataset, reference: EagerReference, contenders: list[Contender]) -> None:
    """`contenders` share the model that `reference` ran."""
    for c in contenders:
        matching = _Matching(c.segmenter, iter(dataset.files))
        if c.kind == "eager":
            for index in range(len(dataset.files)):
                matching.note(reference.mask(index))
        else:
            _record_parity(dataset, c, reference, matching)
        if matching.matches:
            _record_matches(dataset, c, matching.matches)
