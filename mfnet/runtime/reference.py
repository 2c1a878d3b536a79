"""A bundle's stored answers, which check an engine on hardware that parity was not run on."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from mfnet.bundle import REFERENCE, Bundle
from mfnet.errors import ParityError
from mfnet.media.images import Pixels
from mfnet.media.scenes import camouflage_scene

Segment = Callable[[Iterable[Pixels]], Iterable[Pixels]]


def store_answers(folder: Path, segment: Segment) -> None:
    """On generated scenes, so that no picture of the user's travels with a bundle."""
    scenes = np.stack([camouflage_scene(seed, (192, 256))[0] for seed in range(3)])
    np.savez_compressed(folder / REFERENCE, images=scenes, masks=np.stack(list(segment(scenes))))


def check_answers(bundle: Bundle, segment: Segment, description: str) -> None:
    """Catches a broken engine, not a subtle one: three images cannot hold it to the budget."""
    with np.load(bundle.file(REFERENCE)) as stored:
        masks = np.stack(list(segment(stored["images"])))
        drift = np.abs(masks.astype(np.int16) - stored["masks"]).mean() / 255
    if drift > (limit := max(0.02, 2 * bundle.manifest.parity["budget"]["drift"])):
        raise ParityError(
            f"{description} gives other masks than those stored in {bundle.folder} (drift "
            f"{drift:.3f}, limit {limit:g}); export the checkpoint again on this machine"
        )
