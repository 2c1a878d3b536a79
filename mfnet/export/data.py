"""The images of an export, split once, so that nothing is checked on what it was fitted to."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mfnet.errors import InputError
from mfnet.files import sha256
from mfnet.media.augment import perturbed
from mfnet.media.folders import find_samples
from mfnet.media.images import Pixels, Size, read_image, resize_like_authors
from mfnet.parity.reference import (
    GENERATED,
    ValidationSample,
    generated_samples,
    samples_from_folder,
)
from mfnet.progress import log, progress

FEWEST_IMAGES, MOST_IMAGES = 8, 1024
INT8_SAMPLES, SLIMMING_SAMPLES, BIAS_SAMPLES = 128, 256, 192
_MOST_VALIDATION = 64
# Slimming steers by small differences in drift, and INT8's fallback only by large ones.
_MOST_TUNING = {"slimming": 64, "int8": 32}
_SAMPLES_AN_IMAGE = 8  # more augmented copies of one image add little


def _augmented(path: Path, size: Size, seed: int) -> Pixels:
    rgb = read_image(path)
    return perturbed(rgb, rgb[:1, :1, 0], size, np.random.default_rng(seed))[0]


def distinct_images(folder: Path, exclude: Collection[str] = ()) -> list[Path]:
    """Readable ones, in a fixed random order, and none with a checksum in `exclude`."""
    samples = find_samples(folder, labels=False, split="train")
    found: dict[str, Path] = {}
    order = np.random.default_rng(0).permutation(len(samples))[:MOST_IMAGES]
    for index in progress(order, "reading"):
        try:
            read_image(samples[index].image)
        except InputError as error:
            log.warning("left out of calibration: %s", error)
        else:
            found.setdefault(sha256(samples[index].image), samples[index].image)
    images = [path for digest, path in found.items() if digest not in exclude]
    if len(images) < FEWEST_IMAGES:
        raise InputError(
            f"{folder} has {len(images)} distinct, readable image(s) that are not in "
            f"--validation; at least {FEWEST_IMAGES} are needed, and hundreds are better"
        )
    return images


def fitting_samples(images: Sequence[Path], size: Size, count: int) -> Tensor:
    """At most `count` x H x W x 3 bytes. Half or more are augmented, since a model is unusually
    sure of the pictures it was trained on."""
    count = min(count, _SAMPLES_AN_IMAGE * len(images))
    samples = torch.empty(count, *size, 3, dtype=torch.uint8)
    for index in range(count):
        path = images[index % len(images)]
        if index % 2 or index >= len(images):
            samples.numpy()[index] = _augmented(path, size, 10_000 + index)
        else:
            samples.numpy()[index] = resize_like_authors(read_image(path), size)
    return samples


def training_sample(images: Sequence[Path], size: Size, index: int) -> Tensor:
    """H x W x 3 bytes, augmented as none of `fitting_samples` is."""
    return torch.tensor(_augmented(images[index % len(images)], size, 20_000 + index))


def _held_back_samples(images: Sequence[Path], size: Size) -> list[ValidationSample]:
    def read(path: Path, seed: int) -> tuple[Pixels, None]:
        # Not the network's own size, so that the runtime's resizing is checked too.
        return _augmented(path, (size[0] * 5 // 4, size[1] * 5 // 4), seed), None

    paths = [images[n % len(images)] for n in range(max(len(images), GENERATED))] if images else []
    return [ValidationSample(path.name, partial(read, path, n)) for n, path in enumerate(paths)]


@dataclass(frozen=True)
class DataSplit:
    """No image is in two of the parts."""

    calibration: list[Path]  # INT8's ranges and weights, and slimming's layers, are fitted to these
    bias_correction: list[Path]  # a slimmed model's logits are corrected on these
    tuning: list[ValidationSample]  # candidates are chosen by these
    validation: list[ValidationSample]  # the recorded verdict is on these
    description: str  # of the validation samples

    @classmethod
    def of(
        cls,
        calibration: Path | None,
        validation: Path | None,
        size: Size,
        *,
        int8: bool,
        slim: bool,
    ) -> "DataSplit":
        images: list[Path] = []
        if calibration:
            given = find_samples(validation, split="val") if validation else []
            images = distinct_images(calibration, {sha256(sample.image) for sample in given})
        total = len(images)

        def take(one_in: int, most: int) -> list[Path]:
            return [images.pop(0) for _ in range(min(most, total // one_in))]

        if validation:
            checked, description = samples_from_folder(validation), "validation images"
        elif calibration:
            checked = _held_back_samples(take(4, _MOST_VALIDATION), size)
            description = "augmented calibration images, held back from fitting and tuning"
        else:
            checked, description = generated_samples(), "generated scenes, as no images were given"
        tuning = take(6, _MOST_TUNING["slimming" if slim else "int8"]) if slim or int8 else []
        bias = take(5, BIAS_SAMPLES) if slim else []
        return cls(images, bias, _held_back_samples(tuning, size), checked, description)
