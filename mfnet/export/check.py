"""The parity check of an export: each candidate is built, and run through the runtime."""

import copy
import dataclasses
from dataclasses import dataclass

import torch

from mfnet.bundle import REFERENCE
from mfnet.export.builder import BundleBuilder
from mfnet.export.candidates import Candidate
from mfnet.export.data import DataSplit
from mfnet.media.images import Floats, Pixels
from mfnet.models.eager import best_device, true_fp32
from mfnet.models.predictor import Predictor
from mfnet.parity.answers import Answers
from mfnet.parity.budget import Budget
from mfnet.parity.load_check import batch_misses
from mfnet.parity.reference import EagerReference
from mfnet.parity.verdict import Verdict, describe
from mfnet.progress import log


@dataclass(frozen=True)
class References:
    """All that an export needs of the eager model."""

    tuning: EagerReference | None
    validation: EagerReference
    answers: Answers
    description: str  # of the validation samples

    @classmethod
    def of(cls, predictor: Predictor, split: DataSplit) -> "References":
        if (device := best_device()).type != "cpu":
            predictor = copy.deepcopy(predictor).to(device)

        def logits(images: Pixels) -> Floats:
            return predictor(torch.from_numpy(images).to(device)).cpu().numpy()

        with torch.no_grad(), true_fp32():
            tuning = EagerReference(predictor.mask, split.tuning) if split.tuning else None
            validation = EagerReference(predictor.mask, split.validation)
            return cls(tuning, validation, Answers.of(logits, predictor.size), split.description)


class ParityCheck:
    def __init__(self, builder: BundleBuilder, references: References, budget: Budget) -> None:
        self._builder, self._references, self._budget = builder, references, budget
        self._built: Candidate | None = None

    def _build(self, candidate: Candidate) -> None:
        if candidate is not self._built:
            manifest = self._builder.manifest
            log.info("building %s for %s", candidate.label, manifest.target)
            manifest.gmacs, manifest.slimming = candidate.gmacs, candidate.slimming
            manifest.quantisation = candidate.quantisation
            self._builder.build(candidate.graph)
            self._built = candidate

    def tune(self, candidate: Candidate) -> Verdict:
        assert self._references.tuning
        self._build(candidate)
        with self._builder.open() as segmenter:
            verdict = self._references.tuning.verdict(segmenter, self._budget)
        log.info("  tuning: %s", describe(verdict.record()))
        return verdict

    def validate(self, candidate: Candidate) -> Verdict:
        """Also notes the verdict in the manifest, and stores the engine's answers."""
        self._build(candidate)
        builder, references, budget = self._builder, self._references, self._budget
        size = builder.manifest.size
        with builder.open() as segmenter:
            verdict = references.validation.verdict(segmenter, budget)
            answers = Answers.of(segmenter.pipeline.logits, size)
            faults = batch_misses(answers, segmenter.pipeline, size, budget, least=2)
        assert answers.logits is not None
        # Blank masks agree with a blank engine's. Beside itself, an engine can only fail by NaN.
        expected = references.answers if verdict.status == "inconclusive" else answers
        faults += expected.misses(list(answers.logits), budget)
        verdict = dataclasses.replace(verdict, faults=faults)
        answers.write(builder.bundle.folder / REFERENCE)
        builder.manifest.parity = verdict.record() | {
            "data": references.description,
            "executor": segmenter.description,
            "engine_was_run": builder.runs_here,
        }
        log.info("  validation: %s", describe(builder.manifest.parity))
        return verdict
