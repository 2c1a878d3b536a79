"""How often a model finds an object where there is none."""

from pathlib import Path

import numpy as np

from mfnet.errors import InputError
from mfnet.media.augment import background_crop
from mfnet.media.folders import find_samples
from mfnet.models.checkpoint import load_model
from mfnet.models.eager import eager_mask
from mfnet.runtime.regions import find_regions

LEAST_AREA = 0.005


def false_alarms(checkpoint: Path | None, data: Path) -> dict[str, int]:
    """One object-free crop of each image that has room. An alarm is a region with probability
    over 0.5 that covers LEAST_AREA of the crop."""
    model, rng, alarms = load_model(checkpoint), np.random.default_rng(0), []
    size = model.config.input_size
    for sample in find_samples(data):
        rgb, truth = sample.read()
        if truth is None:
            raise InputError(f"{data} has no masks to tell where the objects are")
        if (crop := background_crop(rgb, truth * np.uint8(255), size, rng)) is not None:
            mask = eager_mask(model, crop, size)
            alarms.append(bool(find_regions(mask, min_area_pixels=int(LEAST_AREA * mask.size))))
    return {"crops": len(alarms), "with_an_object": sum(alarms)}
