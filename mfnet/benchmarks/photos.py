"""`mfnet predict` on a folder of pictures, beside its engine alone."""

import shutil
import tempfile
from pathlib import Path

import numpy as np

from mfnet.benchmarks import timing
from mfnet.benchmarks.programs import python_seconds
from mfnet.media.folders import list_images
from mfnet.media.images import read_image
from mfnet.runtime.segmenter import Segmenter
from mfnet.timing import in_turns

_ENGINE_SECONDS = 2
_FEW = 8  # enough for `mfnet predict` to start as it does for many


def _engine_rate(bundle: Path, picture: Path) -> float:
    with Segmenter(bundle) as segmenter:
        engine = {"engine": timing.engine_trial(segmenter, [read_image(picture)])}
        return float(np.median(in_turns(engine, _ENGINE_SECONDS)["engine"]))


def _predict_seconds(bundle: Path, pictures: list[Path], count: int) -> float:
    """For `count` files, which are copies of `pictures` in turn."""
    with tempfile.TemporaryDirectory() as inputs, tempfile.TemporaryDirectory() as masks:
        for number in range(count):
            picture = pictures[number % len(pictures)]
            shutil.copyfile(picture, Path(inputs, f"{number}{picture.suffix}"))
        return python_seconds("-m", "mfnet", "predict", bundle, inputs, "-o", masks)


def photo_figures(bundle: Path, folder: Path, count: int) -> dict[str, float]:
    """Rates are pictures a second. `running` is from the time that `count` more pictures add to
    the command, so it leaves out starting the program."""
    pictures = list_images(folder)
    engine = _engine_rate(bundle, pictures[0])
    few = _predict_seconds(bundle, pictures, _FEW)
    many = _predict_seconds(bundle, pictures, _FEW + count)
    return {
        "engine": engine,
        "running": count / (many - few),
        "whole_command": (_FEW + count) / many,
    }
