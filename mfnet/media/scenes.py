"""Generated camouflage: a textured creature on a ground of much the same texture and colours."""

from collections.abc import Iterator

import cv2
import numpy as np

from mfnet.media.images import Floats, Pixels, Truth


def _noise(rng: np.random.Generator, shape: tuple[int, int], grain: float) -> Floats:
    """Three octaves of smooth noise in three channels, of about unit deviation."""
    total = np.zeros((*shape, 3), np.float32)
    for octave in (1, 3, 9):
        cells = [max(2, int(side / grain / octave)) for side in shape]
        coarse = rng.standard_normal((*cells, 3), dtype=np.float32)
        total += cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC) * 0.6
    return total


def _creature(rng: np.random.Generator, shape: tuple[int, int]) -> tuple[Floats, Floats]:
    """Its coverage, from 0 to 1, and its shading: lit from above, with an eye."""
    unit = min(shape) * rng.uniform(0.17, 0.26)
    centre = np.array(shape[::-1]) * rng.uniform(0.42, 0.58, 2)
    turn = rng.uniform(-0.6, 0.6) + np.pi * rng.integers(2)
    axes = unit * np.array([[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]])
    angles = np.linspace(0, 2 * np.pi, 90)
    radius = 1 + sum(
        rng.uniform(0, 0.07) * np.sin(k * angles + rng.random() * 6) for k in (2, 3, 5)
    )
    body = np.stack([1.3 * radius * np.cos(angles), 0.75 * radius * np.sin(angles)], axis=1)
    tail = np.array([[-1.0, 0.0], [-1.9, 0.55], [-1.7, 0.0], [-1.9, -0.55]])
    canvas = np.zeros(shape, np.uint8)
    for outline in (body, tail):
        cv2.fillPoly(canvas, [(outline @ axes + centre).astype(np.int32)], 255, cv2.LINE_AA)
    cover = (canvas / 255).astype(np.float32)
    dome = cv2.GaussianBlur(cover, (0, 0), unit / 8)
    shading = (0.62 + 0.5 * dome + unit / 12 * np.gradient(dome, axis=0)).astype(np.float32)
    eye = tuple((np.array([0.85, 0.1]) @ axes + centre).astype(int))
    for share, light in ((0.13, 1.5), (0.08, 0.15)):
        cv2.circle(shading, eye, int(unit * share), light, -1)
    return cover, shading


def camouflage_clip(
    seed: int, frames: int, shape: tuple[int, int] = (360, 480)
) -> Iterator[tuple[Pixels, Truth]]:
    """RGB frames and their masks, in which the creature drifts over a still ground."""
    rng = np.random.default_rng([seed, 1])
    colour = rng.uniform((85, 80, 50), (160, 150, 110))
    palette = np.outer([1, 0, 0], colour * 0.22) + rng.normal(0, 6, (3, 3))
    grain = min(shape) / rng.uniform(60, 140)
    ground = colour + _noise(rng, shape, grain) @ palette
    cover, shading = _creature(rng, shape)
    skin = colour * rng.uniform(0.92, 1.12, 3) + _noise(rng, shape, grain * 0.7) @ palette * 0.8
    creature = np.dstack([skin * shading[..., None], cover]).astype(np.float32)
    for index in range(frames):
        offset = np.array([np.sin(index / 15), np.sin(index / 9) / 3]) * shape[1] / 10
        moved = np.roll(creature, offset.astype(int), axis=(1, 0))
        alpha = moved[..., 3:]
        rgb = alpha * moved[..., :3] + (1 - alpha) * ground
        yield rgb.clip(0, 255).astype(np.uint8), alpha[..., 0] > 0.5


def camouflage_scene(seed: int, shape: tuple[int, int] = (360, 480)) -> tuple[Pixels, Truth]:
    return next(camouflage_clip(seed, 1, shape))
