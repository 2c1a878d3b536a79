"""Large pictures with small objects, made from a labelled set of close-ups."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from mfnet.errors import InputError
from mfnet.media.augment import background_crop
from mfnet.media.images import Pixels, Size, Truth

Labelled = tuple[Pixels, Truth]
Window = tuple[slice, slice]
SHAPE = 3000, 4000
SHARES = 0.0006, 0.004  # of the picture, that one object covers
_CELLS = 2, 4  # each holds one object
_PATCH, _PATCH_STEP = 400, 300  # the ground's patches are about as large as an object's picture
_CROPS = 12  # of which the patches are chosen
_FADE = 0.2  # of a pasted picture's shorter side


@dataclass(frozen=True)
class Scene:
    rgb: Pixels
    truth: Truth
    windows: list[Window]  # each object's own picture, as it was pasted


def _paste(
    canvas: Pixels, picture: Pixels, top: int, left: int, keep: Truth | None = None
) -> Window:
    """It takes on the mean colour of what it covers, so that it does not stand out as an object
    itself. It fades out towards its edges, except where `keep` is true."""
    height, width = picture.shape[:2]
    window = np.s_[top : top + height, left : left + width]
    shift = np.subtract(cv2.mean(canvas[window]), cv2.mean(picture))
    tinted = cv2.add(picture, tuple(shift))
    ramps = [np.minimum(np.arange(n) + 1, np.arange(n, 0, -1)) for n in (height, width)]
    alpha = (np.minimum.outer(*ramps) / (_FADE * min(height, width))).clip(max=1).astype(np.float32)
    if keep is not None:
        alpha[keep] = 1
    canvas[window] = cv2.blendLinear(tinted, canvas[window], alpha, 1 - alpha)
    return window


def ground(samples: Sequence[Labelled], rng: np.random.Generator) -> Pixels:
    """A patchwork of one sample's background, with no object in it."""
    for index in rng.permutation(len(samples)):
        rgb, label = samples[index][0], samples[index][1] * np.uint8(255)
        crops = [background_crop(rgb, label, (_PATCH, _PATCH), rng) for _ in range(_CROPS)]
        if patches := [crop for crop in crops if crop is not None]:
            break
    else:
        raise InputError("the objects fill their pictures, which leaves no background for a scene")
    canvas = np.full((SHAPE[0] + 2 * _PATCH, SHAPE[1] + 2 * _PATCH, 3), cv2.mean(rgb)[:3], np.uint8)
    for top in range(0, SHAPE[0] + _PATCH, _PATCH_STEP):
        for left in range(0, SHAPE[1] + _PATCH, _PATCH_STEP):
            patch = np.rot90(patches[rng.integers(len(patches))], int(rng.integers(4)))
            _paste(canvas, np.ascontiguousarray(patch), top, left)
    return canvas[_PATCH:-_PATCH, _PATCH:-_PATCH].copy()


def _scaled(sample: Labelled, area: float, room: Size) -> Labelled:
    """So that the object covers `area` pixels, and cut down around it to fit `room`."""
    rgb, truth = sample
    scale = float(np.sqrt(area / truth.sum()))
    kind = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    rgb, soft = (
        cv2.resize(one, None, fx=scale, fy=scale, interpolation=kind)
        for one in (rgb, truth * np.uint8(255))
    )
    truth = soft > 127
    centre = np.argwhere(truth).mean(axis=0)
    spare = np.maximum(np.subtract(truth.shape, room), 0)
    top, left = np.clip(centre - np.divide(room, 2), 0, spare).astype(int)
    window = np.s_[top : top + room[0], left : left + room[1]]
    return np.ascontiguousarray(rgb[window]), truth[window]


def scene(samples: Sequence[Labelled], rng: np.random.Generator) -> Scene:
    """Eight of the samples, each with its own surroundings, at random places on a `ground`."""
    rgb, truth, windows = ground(samples, rng), np.zeros(SHAPE, bool), []
    room = SHAPE[0] // _CELLS[0], SHAPE[1] // _CELLS[1]
    order = np.resize(rng.permutation(len(samples)), _CELLS)
    for (row, column), index in np.ndenumerate(order):
        area = truth.size * np.exp(rng.uniform(*np.log(SHARES)))
        picture, label = _scaled(samples[int(index)], area, room)
        top = row * room[0] + rng.integers(room[0] - label.shape[0] + 1)
        left = column * room[1] + rng.integers(room[1] - label.shape[1] + 1)
        windows.append(_paste(rgb, picture, top, left, label))
        truth[windows[-1]] = label
    return Scene(rgb, truth, windows)
