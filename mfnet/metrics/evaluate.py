"""Scoring folders of maps against their masks."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2

from mfnet.errors import InputError
from mfnet.media.annotations import other_formats
from mfnet.media.folders import (
    Sample,
    annotated_samples,
    check_fit,
    find_samples,
    holds_images,
    list_images,
    pair_folders,
    partners,
)
from mfnet.media.labels import read_map
from mfnet.metrics.scores import Scorer, Scores, summarise
from mfnet.processors import usable_cores
from mfnet.progress import progress


def _labels(truths: Path) -> list[Sample]:
    """Of a dataset, or of a folder of masks, each of which then stands for its picture."""
    if not holds_images(truths):
        samples = find_samples(truths, split="val")
    elif not (samples := annotated_samples(truths, split="val")):
        masks = list_images(truths)
        if masks[0].suffix.lower() != ".png":  # more likely photographs, beside their annotations
            other_formats.check_none_in(truths, truths)
        return [Sample(mask, mask) for mask in masks]
    if not samples[0].mask:
        raise InputError(f"{truths} has no labels; name a folder of masks, or a labelled dataset")
    return samples


def _maps(samples: list[Sample], truths: Path, folder: Path) -> list[Path]:
    if samples[0].image.parent == truths and not samples[0].shapes:
        return [path for _, path in pair_folders(truths, folder)]
    return partners([sample.image for sample in samples], folder, truths)


def evaluate_folders(
    predictions: Sequence[Path], truths: Path, *, merge_labels: bool = False
) -> list[dict[str, float]]:
    """One summary for each folder of maps. Each mask is read and prepared once for them all.

    A map a few pixels off its mask is resized to it, and counted under `resized`.
    """
    samples = _labels(truths)
    maps = [_maps(samples, truths, folder) for folder in predictions]

    def score(sample: Sample, *paths: Path) -> list[tuple[Scores, bool]]:
        truth = sample.truth(merge_labels=merge_labels)
        assert sample.mask and truth is not None
        scorer, row = Scorer(truth), []
        for path in paths:
            prediction = read_map(path)
            if resized := prediction.shape != truth.shape:
                check_fit(path, prediction.shape, sample.mask, truth.shape)
                prediction = cv2.resize(prediction, truth.shape[::-1])
            row.append((scorer(prediction), resized))
        return row

    with ThreadPoolExecutor(min(8, usable_cores())) as pool:
        rows = list(progress(pool.map(score, samples, *maps), "scoring", len(samples)))
    return [
        summarise([scores for scores, _ in column]) | {"resized": sum(flag for _, flag in column)}
        for column in zip(*rows, strict=True)
    ]
