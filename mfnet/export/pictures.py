"""The pictures of an export: views to fit on, and other pictures to be judged on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mfnet.errors import InputError
from mfnet.files import sha256
from mfnet.media.augment import perturbed
from mfnet.media.folders import Sample, find_samples
from mfnet.media.images import Pixels, Size, Truth, read_image, resize_like_authors
from mfnet.media.scenes import camouflage_scene
from mfnet.progress import log, progress

FEWEST_IMAGES = 8
MOST_IMAGES = 1024
HELD_BACK = 64
GENERATED = 16


@dataclass(frozen=True)
class Case:
    """A picture to judge on, and its label if it has one."""

    name: str
    read: Callable[[], tuple[Pixels, Truth | None]]


def cases_from_folder(folder: Path) -> list[Case]:
    return [Case(sample.image.name, sample.read) for sample in find_samples(folder)]


def generated_cases(count: int = GENERATED) -> list[Case]:
    def read(seed: int) -> tuple[Pixels, None]:
        return camouflage_scene(seed)[0], None

    return [Case(f"scene {seed}", partial(read, seed)) for seed in range(100, 100 + count)]


def _view(path: Path, size: Size, seed: int) -> Pixels:
    rgb = read_image(path)
    return perturbed(rgb, rgb[:1, :1, 0], size, np.random.default_rng(seed))[0]


def _held_back_case(path: Path, size: Size, seed: int) -> Case:
    # Not the network's own size, so that the runtime's resizing is judged too.
    return Case(path.name, lambda: (_view(path, (size[0] * 5 // 4, size[1] * 5 // 4), seed), None))


def _usable(samples: Sequence[Sample], exclude: set[str]) -> list[Path]:
    """Distinct, readable pictures in a fixed random order, none with a checksum in `exclude`."""
    found: dict[str, Path] = {}
    for index in progress(
        np.random.default_rng(0).permutation(len(samples))[:MOST_IMAGES], "reading"
    ):
        try:
            read_image(samples[index].image)
        except InputError as error:
            log.warning("left out of calibration: %s", error)
        else:
            found.setdefault(sha256(samples[index].image), samples[index].image)
    return [path for digest, path in found.items() if digest not in exclude]


@dataclass(frozen=True)
class Pictures:
    fitting: list[Path]
    cases: list[Case]
    description: str  # of the cases
    size: Size

    @classmethod
    def gather(cls, calibration: Path | None, validation: Path | None, size: Size) -> "Pictures":
        fitting: list[Path] = []
        if calibration:
            judged = {sha256(s.image) for s in find_samples(validation)} if validation else set()
            fitting = _usable(find_samples(calibration, labels=False), judged)
            if len(fitting) < FEWEST_IMAGES:
                raise InputError(
                    f"{calibration} has {len(fitting)} distinct, readable image(s) that are not "
                    f"in --validation; at least {FEWEST_IMAGES} are needed, and hundreds are better"
                )
        if validation:
            return cls(fitting, cases_from_folder(validation), "validation images", size)
        if not calibration:
            return cls([], generated_cases(), "generated scenes, as no images were given", size)
        held = min(HELD_BACK, len(fitting) // 4)
        count = max(held, GENERATED)
        cases = [_held_back_case(fitting[n % held], size, n) for n in range(count)]
        return cls(
            fitting[held:], cases, "perturbed calibration images, held back from fitting", size
        )

    def views(self, count: int) -> Tensor:
        """N x size x size x 3. Most are perturbed, since a model is unusually sure of the
        pictures it was trained on; a small folder gives up to eight views of each picture."""
        count = min(count, 8 * len(self.fitting))
        views = torch.empty(count, *self.size, 3, dtype=torch.uint8)
        for index in range(count):
            path = self.fitting[index % len(self.fitting)]
            if index % 2 or index >= len(self.fitting):
                views.numpy()[index] = _view(path, self.size, 10_000 + index)
            else:
                views.numpy()[index] = resize_like_authors(read_image(path), self.size)
        return views
