"""A benchmark: `mfnet evaluate`'s work beside PySODMetrics', each on every core, files included.

python -m tests.support.evaluate_speed PRED_DIR GT_DIR
"""

import sys
import time
import warnings
from multiprocessing import Pool
from pathlib import Path

import cv2
import py_sod_metrics as oracle

from mfnet.media.folders import pair_folders
from mfnet.metrics.evaluate import evaluate_folders


def score(pair):
    prediction, truth = (cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in pair)
    for name in ("Smeasure", "Emeasure", "Fmeasure", "WeightedFmeasure", "MAE"):
        getattr(oracle, name)().step(prediction, truth)


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    maps, masks = map(Path, sys.argv[1:])
    pairs = pair_folders(maps, masks)
    with Pool() as pool:
        for models in (1, 3):
            rounds = [
                (
                    seconds(lambda n=models: pool.map(score, pairs * n, 1)),
                    seconds(lambda n=models: evaluate_folders([maps] * n, masks)),
                )
                for _ in range(3)
            ]
            theirs, ours = map(min, zip(*rounds, strict=True))
            print(
                f"{models} x {len(pairs)}: {theirs:.2f} s, ours {ours:.2f} s, {theirs / ours:.1f}x"
            )
