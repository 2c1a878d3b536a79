"""Scoring folders of maps against their masks."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mfnet.errors import InputError
from mfnet.media.folders import pair_folders
from mfnet.media.images import read_map, read_truth
from mfnet.metrics.scores import Scorer, Scores, summarise
from mfnet.progress import progress


def evaluate_folders(predictions: Sequence[Path], truths: Path) -> list[dict[str, float]]:
    """One summary for each folder of maps. Each mask is read and prepared once for them all."""
    pairings = [dict(pair_folders(truths, folder)) for folder in predictions]

    def score(mask: Path) -> list[Scores]:
        truth = read_truth(mask)
        scorer, scores = Scorer(truth), []
        for path in (pairs[mask] for pairs in pairings):
            if (prediction := read_map(path)).shape != truth.shape:
                raise InputError(
                    f"{path} is {prediction.shape[1]} x {prediction.shape[0]} but {mask} is "
                    f"{truth.shape[1]} x {truth.shape[0]}; save maps at their image's size"
                )
            scores.append(scorer(prediction))
        return scores

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        rows = list(progress(pool.map(score, pairings[0]), "scoring", len(pairings[0])))
    return [summarise(column) for column in zip(*rows, strict=True)]
