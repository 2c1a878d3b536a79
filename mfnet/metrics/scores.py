"""S, E, F, weighted F and MAE of 8-bit maps, by the protocol of PySODMetrics and CODToolbox.

A map has only 256 values, so every score but weighted F follows from eight histograms: the
foreground and the background of the four quadrants around the object's centroid.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from mfnet.media.images import Pixels, Truth

PROTOCOL = (
    "CODToolbox/PySODMetrics: maps min-max stretched, masks cut above 128, 256 thresholds, "
    "S alpha 0.5, F beta^2 0.3, weighted F beta 1"
)
Doubles = NDArray[np.float64]
_EPS = float(np.spacing(1))
_GAUSSIAN = cv2.getGaussianKernel(7, 5)


@dataclass(frozen=True)
class Scores:
    """One image's scores. The curves run from threshold 255 down to 0."""

    s_measure: float
    weighted_f: float
    mae: float
    e_adaptive: float
    f_adaptive: float
    e_curve: Doubles
    f_curve: Doubles
    precision: Doubles
    recall: Doubles

    @property
    def e_measure(self) -> float:
        return float(self.e_curve.mean())


def mean_curve(scores: Sequence[Scores], name: str) -> Doubles:
    return np.asarray(np.mean([getattr(score, name) for score in scores], axis=0))


def summarise(scores: Sequence[Scores]) -> dict[str, float]:
    """A dataset's scores, under the keys that `mfnet evaluate --json` writes."""
    plain = ("s_measure", "e_measure", "weighted_f", "mae", "e_adaptive", "f_adaptive")
    f_curve = mean_curve(scores, "f_curve")
    return {name: float(mean_curve(scores, name)) for name in plain} | {
        "e_max": float(mean_curve(scores, "e_curve").max()),
        "f_mean": float(f_curve.mean()),
        "f_max": float(f_curve.max()),
        "images": len(scores),
    }


class Scorer:
    """Scores maps against one mask. What depends on the mask alone is worked out once."""

    def __init__(self, truth: Truth) -> None:
        self._mask = np.ascontiguousarray(truth).view(np.uint8)
        self._area, self._size = int(np.count_nonzero(truth)), truth.size
        self._quadrants = [np.s_[:, :]]
        if not self._area:
            return
        moments = cv2.moments(self._mask, binaryImage=True)
        y, x = (round(moments[key] / self._area) + 1 for key in ("m01", "m10"))
        self._quadrants = [np.s_[:y, :x], np.s_[:y, x:], np.s_[y:, :x], np.s_[y:, x:]]

        # Imported late: it takes 0.2 s, and the check of an engine as it loads needs no scores.
        from scipy.ndimage import distance_transform_edt

        # Weighted F blurs errors by 7 x 7, so nearest object pixels matter only near the object.
        left, top, wide, tall = cv2.boundingRect(self._mask)
        self._box = np.s_[max(top - 3, 0) : top + tall + 3, max(left - 3, 0) : left + wide + 3]
        self._inside = truth[self._box]
        rows, columns = distance_transform_edt(
            ~self._inside, return_distances=False, return_indices=True
        )
        self._nearest = rows * self._inside.shape[1] + columns
        distance = cv2.distanceTransform(1 - self._mask, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
        self._far_weight = 2 - np.exp(distance * np.float32(np.log(0.5) / 5))
        self._far_weight[truth] = 0

    def __call__(self, prediction: Pixels) -> Scores:
        low, high = int(prediction.min()), int(prediction.max())
        values = np.arange(256) / 255
        if high > low:
            values = ((values - values[low]) / (values[high] - values[low])).clip(0, 1)
        counts = [self._histograms(prediction, window) for window in self._quadrants]
        back, fore = np.sum(counts, axis=0)
        mean = float((back + fore) @ values) / self._size

        levels = (values * 255).astype(np.uint8)
        chosen = values >= min(2 * mean, 1)
        # 256 fixed thresholds, then the adaptive one.
        hits, false_alarms = (
            np.append(np.bincount(levels, side, 256)[::-1].cumsum(), side[chosen].sum())
            for side in (fore, back)
        )
        precision = hits / np.maximum(hits + false_alarms, 1)
        recall = hits / max(self._area, 1)
        f = 1.3 * precision * recall / np.where(hits == 0, 1, 0.3 * precision + recall)
        e = self._enhanced_alignment(hits, false_alarms)
        return Scores(
            s_measure=self._structure(counts, values, mean),
            weighted_f=self._weighted_f(prediction, values, low, high),
            mae=float(back @ values + fore @ (1 - values)) / self._size,
            e_adaptive=float(e[-1]),
            f_adaptive=float(f[-1]),
            e_curve=e[:-1],
            f_curve=f[:-1],
            precision=precision[:-1],
            recall=recall[:-1],
        )

    def _histograms(self, prediction: Pixels, window: tuple[slice, slice]) -> Doubles:
        """2 x 256 counts: background, then foreground."""
        mask, part = self._mask[window], prediction[window]
        counts = np.zeros((2, 256))
        step = 2**24 // max(mask.shape[1], 1)  # OpenCV counts in float32, exact to 2**24
        for top in range(0, len(mask) if mask.size else 0, step):
            strips = [mask[top : top + step], part[top : top + step]]
            counts += cv2.calcHist(strips, [0, 1], None, [2, 256], [0, 2, 0, 256])
        return counts

    def _enhanced_alignment(self, hits: Doubles, false_alarms: Doubles) -> Doubles:
        area, size, found = self._area, self._size, hits + false_alarms
        if area in (0, size):
            return (found if area else size - found) / (size - 1 + _EPS)
        total = np.zeros_like(hits)
        cells = ((1, 1, hits), (1, 0, false_alarms), (0, 1, area - hits))
        for predicted, true, count in (*cells, (0, 0, size - area - false_alarms)):
            a, b = predicted - found / size, true - area / size
            total += count * (2 * a * b / (a * a + b * b + _EPS) + 1) ** 2 / 4
        return total / (size - 1 + _EPS)

    def _structure(self, counts: list[Doubles], values: Doubles, mean: float) -> float:
        if self._area in (0, self._size):
            return mean if self._area else 1 - mean
        back, fore = np.sum(counts, axis=0)
        objects = _object_score(fore, values) + _object_score(back, 1 - values)
        regions = sum(part.sum() * _region_score(part, values) for part in counts if part.any())
        return max(0.0, float(objects + regions) / (2 * self._size))

    def _weighted_f(self, prediction: Pixels, values: Doubles, low: int, high: int) -> float:
        if not self._area:
            return 0.0
        error = cv2.LUT(np.take(prediction[self._box], self._nearest), 1 - values)
        blurred = cv2.sepFilter2D(error, -1, _GAUSSIAN, _GAUSSIAN, borderType=cv2.BORDER_CONSTANT)
        missed = np.minimum(error, blurred)[self._inside].sum()
        above, span = (prediction - low, high - low) if high > low else (prediction, 255)
        false = (self._far_weight * above).sum(dtype=np.float64) / span
        found = self._area - missed
        recall, precision = found / self._area, found / (found + false + _EPS)
        return float(2 * recall * precision / (recall + precision + _EPS))


def _mean_and_squares(counts: Doubles, values: Doubles) -> tuple[float, float]:
    """The mean, and the summed squared deviation, which is exactly 0 for a flat region."""
    present = np.flatnonzero(counts)
    mean = values[present[0]] if len(present) == 1 else counts @ values / counts.sum()
    return float(mean), float(counts @ (values - mean) ** 2)


def _object_score(counts: Doubles, values: Doubles) -> float:
    """Weighted by the region's area."""
    area = float(counts.sum())
    mean, squares = _mean_and_squares(counts, values)
    deviation = (squares / max(area - 1, 1)) ** 0.5
    return float(area * 2 * mean / (mean * mean + 1 + deviation + _EPS))


def _region_score(counts: Doubles, values: Doubles) -> float:
    area, inside = counts.sum(), counts[1].sum()
    x, squares = _mean_and_squares(counts.sum(axis=0), values)
    y, freedom = inside / area, area - 1 + _EPS
    covariance = (counts[1] * (1 - y) - counts[0] * y) @ (values - x) / freedom
    alpha = 4 * x * y * covariance
    beta = (x * x + y * y) * (squares + inside * (1 - y)) / freedom
    return float(alpha / (beta + _EPS) if alpha else beta == 0)
