"""Training samples. The n-th sample of a run depends on the seed alone, so a run can resume."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from mfnet.media.augment import background_crop, blurred, flipped, inset, object_crop, perturbed
from mfnet.media.folders import Sample
from mfnet.media.images import Pixels, resize_like_authors
from mfnet.media.labels import read_map
from mfnet.training.recipe import Recipe

_EMPTY_SCENE_TRIES = 4  # about half of CAMO's pictures have room for one
_BLURRED_SHARE = 0.1


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, count: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(count)


def hold_back(samples: Sequence[Sample], share: float) -> tuple[list[Sample], list[Sample]]:
    """Split into training and validation samples, the same way for every run and seed."""
    held = set(_epoch_order(0, 2**31, len(samples))[: int(len(samples) * share)])
    return [s for i, s in enumerate(samples) if i not in held], [samples[i] for i in sorted(held)]


class TrainingViews(Dataset[tuple[Pixels, Pixels]]):
    """Item n is an SxSx3 picture and its SxS target: the mask, the teacher's map or their mean."""

    def __init__(
        self, samples: Sequence[Sample], teacher_maps: Sequence[Path], size: int, recipe: Recipe
    ) -> None:
        self.samples, self.teacher_maps = samples, teacher_maps
        self.size, self.recipe = (size, size), recipe

    def _read(self, index: int) -> tuple[Pixels, Pixels]:
        rgb, truth = self.samples[index].read(merge_labels=self.recipe.merge_labels)
        targets = [] if truth is None else [truth * np.uint8(255)]
        if self.teacher_maps:
            taught = read_map(self.teacher_maps[index])
            targets.append(cv2.resize(taught, rgb.shape[1::-1]))  # as `read` may have the picture
        return rgb, np.asarray(cv2.addWeighted(targets[0], 0.5, targets[-1], 0.5, 0))

    def _empty_scene(self, rgb: Pixels, target: Pixels, rng: np.random.Generator) -> Pixels | None:
        """From this picture or, where its object leaves no room, from another."""
        for attempt in range(_EMPTY_SCENE_TRIES):
            if attempt:
                rgb, target = self._read(int(rng.integers(len(self.samples))))
            if (crop := background_crop(rgb, target, self.size, rng)) is not None:
                return crop
        return None

    def _view(self, rgb: Pixels, target: Pixels, rng: np.random.Generator) -> tuple[Pixels, Pixels]:
        """An empty crop, as often a crop of the object at the same zoom, or else the whole."""
        draw = rng.random()
        if draw < self.recipe.empty_share:
            if (crop := self._empty_scene(rgb, target, rng)) is not None:
                rgb, target = crop, np.zeros(self.size, np.uint8)
        elif draw < 2 * self.recipe.empty_share:
            rgb, target = object_crop(rgb, target, self.size, rng) or (rgb, target)
        if self.recipe.strong_augmentation:
            return perturbed(rgb, target, self.size, rng)
        rgb, target = (resize_like_authors(x, self.size).copy() for x in (rgb, target))
        return flipped(rgb, target, rng)

    def __getitem__(self, position: int) -> tuple[Pixels, Pixels]:
        recipe, count = self.recipe, len(self.samples)
        rng = np.random.default_rng([recipe.seed, position, 1])
        whole = self._read(_epoch_order(recipe.seed, position // count, count)[position % count])
        rgb, target = self._view(*whole, rng)
        if rng.random() < recipe.small_share:
            surround = self._empty_scene(*whole, rng)
            if surround is not None:
                rgb, target = inset(rgb, target, surround, rng)
        if recipe.strong_augmentation and rng.random() < _BLURRED_SHARE:
            rgb = blurred(rgb, rng)
        return rgb, target
