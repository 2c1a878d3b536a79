"""Scoring folders of maps against their masks."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2

from mfnet.media.folders import check_fit, pair_folders
from mfnet.media.labels import read_map, read_truth
from mfnet.metrics.scores import Scorer, Scores, summarise
from mfnet.processors import usable_cores
from mfnet.progress import progress


def evaluate_folders(
    predictions: Sequence[Path], truths: Path, *, merge_labels: bool = False
) -> list[dict[str, float]]:
    """One summary for each folder of maps. Each mask is read and prepared once for them all.

    A map a few pixels off its mask is resized to it, and counted under `resized`.
    """
    pairings = [dict(pair_folders(truths, folder)) for folder in predictions]

    def score(mask: Path) -> list[tuple[Scores, bool]]:
        truth = read_truth(mask, merge_labels=merge_labels)
        scorer, row = Scorer(truth), []
        for path in (pairs[mask] for pairs in pairings):
            prediction = read_map(path)
            if resized := prediction.shape != truth.shape:
                check_fit(path, prediction.shape, mask, truth.shape)
                prediction = cv2.resize(prediction, truth.shape[::-1])
            row.append((scorer(prediction), resized))
        return row

    with ThreadPoolExecutor(min(8, usable_cores())) as pool:
        rows = list(progress(pool.map(score, pairings[0]), "scoring", len(pairings[0])))
    return [
        summarise([scores for scores, _ in column]) | {"resized": sum(flag for _, flag in column)}
        for column in zip(*rows, strict=True)
    ]
