"""Seeded perturbations of a picture and its maps, for training and for calibration."""

import cv2
import numpy as np

from mfnet.media.images import Pixels, Size, resize_like_authors


def flipped(rgb: Pixels, maps: Pixels, rng: np.random.Generator) -> tuple[Pixels, Pixels]:
    if rng.random() < 0.5:
        return rgb[:, ::-1].copy(), maps[:, ::-1].copy()
    return rgb, maps


def recoloured(rgb: Pixels, rng: np.random.Generator) -> Pixels:
    """Change saturation, contrast, brightness and white balance, as one colour matrix."""
    saturation, contrast = rng.uniform(0.5, 1.4), rng.uniform(0.7, 1.3)
    gain = rng.uniform(0.75, 1.25) * rng.uniform(0.9, 1.1, (3, 1))
    mixing = saturation * np.eye(3) + (1 - saturation) * np.array([0.299, 0.587, 0.114])
    offset = np.full((3, 1), (1 - contrast) * np.mean(cv2.mean(rgb)[:3]))
    return np.asarray(cv2.transform(rgb, gain * np.hstack([contrast * mixing, offset])))


def perturbed(
    rgb: Pixels, maps: Pixels, size: Size, rng: np.random.Generator
) -> tuple[Pixels, Pixels]:
    """A view of `size` that is flipped, zoomed, turned, shifted and recoloured."""
    rgb, maps = flipped(rgb, maps, rng)
    zoom = np.exp(rng.uniform(-0.3, 0.4) + rng.uniform(-0.15, 0.15, 2))
    frame = np.array(size[::-1])
    sides = np.maximum(1, np.round(frame * zoom)).astype(int)
    angle = rng.uniform(-25, 25) if rng.random() < 0.6 else 0
    matrix = cv2.getRotationMatrix2D((sides[0] / 2, sides[1] / 2), angle, 1)
    matrix[:, 2] += (frame - sides) / 2 + rng.uniform(-1, 1, 2) * (
        abs(frame - sides) / 2 + frame / 20
    )

    def view(picture: Pixels) -> Pixels:
        scaled = cv2.resize(picture, tuple(sides), interpolation=cv2.INTER_AREA)
        return np.asarray(cv2.warpAffine(scaled, matrix, size[::-1], borderMode=cv2.BORDER_REFLECT))

    return recoloured(view(rgb), rng), view(maps)


def blurred(rgb: Pixels, rng: np.random.Generator) -> Pixels:
    return np.asarray(cv2.GaussianBlur(rgb, (0, 0), rng.uniform(0.5, 1.8)))


def _crop_sides(mask: Pixels, rng: np.random.Generator) -> list[int]:
    """Crops with and without the object share these, so that their zoom tells nothing."""
    return [max(1, int(side * rng.uniform(0.3, 0.7))) for side in mask.shape]


def background_crop(
    rgb: Pixels, mask: Pixels, size: Size, rng: np.random.Generator
) -> Pixels | None:
    """A view of `size` with no object in it, or None where the object leaves no room."""
    height, width = mask.shape
    for _ in range(30):
        tall, wide = _crop_sides(mask, rng)
        top, left = rng.integers(height - tall + 1), rng.integers(width - wide + 1)
        window = np.s_[top : top + tall, left : left + wide]
        if mask[window].max() < 32:
            return resize_like_authors(rgb[window], size)
    return None


def object_crop(
    rgb: Pixels, mask: Pixels, size: Size, rng: np.random.Generator
) -> tuple[Pixels, Pixels] | None:
    """A view of `size` around a random pixel of the object, or None where there is no object."""
    inside = np.flatnonzero(mask > 127)
    if not inside.size:
        return None
    centre = np.array(np.unravel_index(rng.choice(inside), mask.shape))
    sides = np.array(_crop_sides(mask, rng))
    top, left = np.clip(centre - sides // 2, 0, np.array(mask.shape) - sides)
    window = np.s_[top : top + sides[0], left : left + sides[1]]
    return resize_like_authors(rgb[window], size), resize_like_authors(mask[window], size)


def inset(
    rgb: Pixels, mask: Pixels, surround: Pixels, rng: np.random.Generator
) -> tuple[Pixels, Pixels]:
    """A square view, shrunk and blended into an empty one of its size: its object is then small.

    The surround is shrunk too, and mirrored to fill the frame, so that both are equally sharp.
    """
    size = len(mask)

    def shrunk(picture: Pixels, side: int) -> Pixels:
        return np.asarray(cv2.resize(picture, (side, side), interpolation=cv2.INTER_AREA))

    def placed(picture: Pixels, border: int) -> Pixels:
        before = np.round(position * (size - len(picture))).astype(int)
        after = size - len(picture) - before
        return np.asarray(
            cv2.copyMakeBorder(picture, before[0], after[0], before[1], after[1], border)
        )

    side, position = int(size * rng.uniform(0.25, 0.6)), rng.random(2)
    canvas = placed(shrunk(surround, int(size * rng.uniform(0.4, 0.8))), cv2.BORDER_REFLECT)
    from_edge = np.minimum(np.arange(side), np.arange(side)[::-1]) + 1
    ramp = np.minimum(1, from_edge / (side / 10)).astype(np.float32)
    opacity = placed(np.outer(ramp, ramp), cv2.BORDER_CONSTANT)
    small = placed(shrunk(rgb, side), cv2.BORDER_CONSTANT)
    blend = cv2.blendLinear(small, canvas, opacity, 1 - opacity)
    small_mask = placed(shrunk(mask, side), cv2.BORDER_CONSTANT)
    return np.asarray(blend), small_mask * (opacity > 0.5)
