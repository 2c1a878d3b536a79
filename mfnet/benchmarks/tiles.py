"""What tiles gain on small objects in large pictures, and what they cost."""

import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from mfnet.benchmarks.small_scenes import Labelled, Scene, ground, scene
from mfnet.errors import InputError
from mfnet.media.folders import find_samples
from mfnet.media.images import Pixels, Truth
from mfnet.metrics.objects import match
from mfnet.progress import progress
from mfnet.runtime.prediction import Prediction
from mfnet.runtime.regions import Region
from mfnet.runtime.segmenter import Segmenter


def _labelled(data: Path) -> list[Labelled]:
    pairs = [sample.read() for sample in find_samples(data)]
    if found := [(rgb, truth) for rgb, truth in pairs if truth is not None and truth.any()]:
        return found
    raise InputError(f"{data} has no labelled objects to make scenes from")


def _is_false_alarm(region: Region, truth: Truth) -> bool:
    """Whether it touches no object."""
    left, top, right, bottom = region.box
    return not (truth[top:bottom, left:right] & region.mask()).any()


class _Tally:
    def __init__(self) -> None:
        self._values: dict[str, list[float]] = defaultdict(list)

    def add_object(self, mask: Pixels, truth: Truth) -> None:
        """From the window of one object."""
        one = match(np.ascontiguousarray(mask), truth)
        self._values["iou"].append(one.iou)
        self._values["share_found"].append(max(one.objects, default=0) > 0)

    def add_scene(self, prediction: Prediction, made: Scene, seconds: float) -> None:
        mask = prediction.mask()
        for window in made.windows:
            self.add_object(mask[window], made.truth[window])
        inside = mask > 127
        overlap = np.count_nonzero(inside & made.truth) / np.count_nonzero(inside | made.truth)
        self._values["scene_iou"].append(overlap)
        alarms = sum(_is_false_alarm(region, made.truth) for region in prediction.regions())
        self._values["false_alarms"].append(alarms)
        self._values["seconds"].append(seconds)

    def add_empty(self, prediction: Prediction) -> None:
        self._values["false_alarms_when_empty"].append(len(prediction.regions()))

    def means(self) -> dict[str, float]:
        return {name: round(float(np.mean(values)), 3) for name, values in self._values.items()}


def tile_figures(
    bundle: Path, data: Path, scenes: int, seed: int, tile: int | None
) -> dict[str, Any]:
    """Means over objects (IoU in each one's own window, and the share found) and over scenes (the
    rest). Every second scene is followed by an empty one. `crops` is the most that tiles could
    give: each object's own window, run by itself."""
    samples, rng = _labelled(data), np.random.default_rng(seed)
    ways, tallies = {"whole": False, "tiles": tile or True}, defaultdict[str, _Tally](_Tally)
    with Segmenter(bundle) as segmenter:
        for number in progress(range(scenes), "scenes"):
            made, empty = scene(samples, rng), None if number % 2 else ground(samples, rng)
            for window in made.windows:
                tallies["crops"].add_object(segmenter.predict(made.rgb[window]), made.truth[window])
            for name, way in ways.items():
                start = time.perf_counter()
                prediction = segmenter.predict(made.rgb, lazy=True, tile=way)
                tallies[name].add_scene(prediction, made, time.perf_counter() - start)
                if empty is not None:
                    tallies[name].add_empty(segmenter.predict(empty, lazy=True, tile=way))
    return {"scenes": scenes, **{name: tally.means() for name, tally in tallies.items()}}
