"""How often a model finds an object where there is none, and where there is one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from mfnet.errors import InputError
from mfnet.media.augment import background_crop, object_crop
from mfnet.media.folders import Sample
from mfnet.media.images import Pixels, Size
from mfnet.metrics.objects import picture_score
from mfnet.models.blocks import Network
from mfnet.models.eager import eager_mask
from mfnet.progress import progress

LEAST_AREA = 0.005


def scenes(
    samples: Sequence[Sample], size: Size, crops: int
) -> Iterator[tuple[str, Pixels, Pixels]]:
    """The kind, picture and mask of each whole picture, and of its crops without and with the
    object. Not every picture has room for a crop without."""
    empty_rng, object_rng = np.random.default_rng(0), np.random.default_rng(1)
    for sample in progress(samples, "pictures"):
        rgb, truth = sample.read()
        if truth is None:
            raise InputError(f"{sample.image} has no mask to tell where its objects are")
        mask = truth * np.uint8(255)
        yield "whole pictures" if truth.any() else "empty pictures", rgb, mask
        for _ in range(crops):
            if (empty := background_crop(rgb, mask, size, empty_rng)) is not None:
                yield "empty crops", empty, np.zeros(size, np.uint8)
            if crop := object_crop(rgb, mask, size, object_rng):
                yield "object crops", *crop


def finds_object(answer: Pixels, mask: Pixels) -> bool:
    """A region above 0.5 covers LEAST_AREA of the picture; an object, if any, must be touched."""
    if picture_score(answer, LEAST_AREA) == 0:
        return False
    return not mask.any() or bool((answer[mask > 127] > 127).any())


def count_finds(
    model: Network, samples: Sequence[Sample], crops: int = 1
) -> dict[str, dict[str, int]]:
    size, finds = model.config.input_size, defaultdict(list)
    for kind, rgb, mask in scenes(samples, size, crops):
        finds[kind].append(finds_object(eager_mask(model, rgb, size), mask))
    return {kind: {"found": sum(found), "of": len(found)} for kind, found in finds.items()}
