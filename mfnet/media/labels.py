"""Ground-truth masks and predicted maps, as people save them.

A file is reduced to grey values, by its transparency or its colours, and those are cut. Where the
object cannot be told from the background, the file is refused.
"""

from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mfnet.errors import InputError
from mfnet.media.depth import eight_bit, eight_bit_colour
from mfnet.media.images import Pixels, Truth, open_upright, reading

CUT = 128  # the field's toolboxes take greys above this as the object
_LOSSY = ("JPEG", "MPO", "AVIF", "HEIF")
_NOISE = 32  # how far lossy compression moves a flat colour beside an edge
_RIPPLE = 8  # and away from one
_BLOCK = 16  # how many pixels from an edge JPEG's ringing reaches
_CLASSES = 40  # greys up to this are too dark to have been drawn, so they number classes
_FEW_COLOURS = 8  # more than this may be the blends along smoothed or compressed edges
_VOC_IGNORE = (224, 224, 192)
_VIRIDIS_ZERO = (68, 1, 84)  # what Matplotlib's imsave makes of 0
_REMEDY = "save it as a grey PNG, with the object white on black"


def _frame(plane: NDArray[np.generic]) -> NDArray[np.generic]:
    return np.concatenate([plane[0], plane[-1], plane[:, 0], plane[:, -1]])


def _brightest(rgb: Pixels) -> Pixels:
    return np.maximum(np.maximum(rgb[..., 0], rgb[..., 1]), rgb[..., 2])


def _tint(rgb: Pixels) -> int:
    """How far from grey the most coloured pixel is."""
    return int((_brightest(rgb) - (255 - _brightest(255 - rgb))).max())


def _inside(region: Truth, side: int) -> Truth:
    return np.asarray(cv2.erode(region.view(np.uint8), np.ones((side, side), np.uint8)) > 0)


def _without_ignored(values: NDArray[np.integer]) -> NDArray[np.integer]:
    """Among class numbers, white means "ignore". Stray dark pixels are no class."""
    white, dark = values == values.max(), (values > 0) & (values <= _CLASSES)
    if values.max() not in (255, 65535) or not dark.any() or values.min() > 0:
        return values
    if ((values > _CLASSES) & ~white).any():
        return values
    if _inside(dark, 3).any():
        return np.where(white, 0, values)
    if dark.sum() > 0.1 * white.sum():
        raise InputError(f"white may be its object, or mark pixels to ignore; {_REMEDY}")
    return values


def _cut_grey(values: NDArray[np.integer], merge_labels: bool) -> Truth:
    values = _without_ignored(values)
    low, peak = int(values.min()), int(values.max())
    # Deeper samples are shades if they reach the white of some bit depth; else they number objects.
    shades = CUT < peak <= 255 or (peak > 255 and (peak.bit_count() == peak.bit_length()))
    if merge_labels or not shades:
        if 0 < low < peak and not merge_labels:
            raise InputError(f"its labels are {low} to {peak}, with no 0 for background; {_REMEDY}")
        return values > (peak // 2 if peak > 60_000 and not merge_labels else 0)
    return values > (CUT if peak <= 255 else peak // 2)


def _cut_lossy_grey(values: Pixels) -> Truth:
    if 0 < (peak := int(values.max())) <= _NOISE:
        raise InputError(f"lossy compression has blurred labels as small as {peak}; {_REMEDY}")
    return values > (CUT if peak > 255 - 2 * _NOISE else peak // 2)


def _background(rgb: Pixels) -> Pixels | None:
    """Black or the colour map's zero, as it is found on the picture's frame."""
    frame = _frame(rgb).astype(int)
    for colour in ((0, 0, 0), _VIRIDIS_ZERO):
        if len(near := frame[np.abs(frame - colour).max(axis=1) <= 2 * _RIPPLE]):
            colours, counts = np.unique(near, axis=0, return_counts=True)
            return np.asarray(colours[counts.argmax()], np.uint8)
    return None


def _cut_colours(rgb: Pixels, black_is_background: bool) -> Truth:
    """Every colour but the background's is the object. Blended edges are cut halfway."""
    background = _background(rgb)
    if background is None and not black_is_background:
        raise InputError(f"it is coloured, and its background is not black; {_REMEDY}")
    contrast = _brightest(rgb)
    if background is not None:
        contrast = _brightest(np.maximum(rgb, background) - np.minimum(rgb, background))
    if Image.fromarray(rgb).getcolors(_FEW_COLOURS):
        return contrast > 0
    flat = _brightest(cv2.morphologyEx(rgb, cv2.MORPH_GRADIENT, np.ones((3, 3)))) <= _RIPPLE
    marked = contrast > _NOISE
    solid, core = contrast[flat & marked], _inside(marked, 2 * _BLOCK + 1)
    if flat[core].sum() < core.sum() / 2:
        raise InputError(f"it is a photograph or a heat map, not a mask; {_REMEDY}")
    # The faintest object, passing over the few flat spots in blends.
    return contrast > (np.percentile(solid, 2) if solid.size else contrast.max()) / 2


def _drawn(rgb: Pixels, alpha: Pixels) -> Truth | None:
    """What is drawn on a transparent canvas. None if the colours hold the mask instead."""
    if alpha.min() == alpha.max() or alpha.min() > CUT:
        return np.zeros(alpha.shape, bool) if not alpha.any() and (rgb == rgb[0, 0]).all() else None
    drawn = alpha > alpha.max() // 2
    black = np.count_nonzero(drawn & (_brightest(rgb) == 0))
    if black <= 0.1 * drawn.sum() or (black == drawn.sum() and not _frame(drawn).all()):
        return drawn
    if np.count_nonzero(~drawn) < black < drawn.sum():
        rgb[~drawn] = 0
        return None
    raise InputError(f"its background may be the black or the transparent part; {_REMEDY}")


def _truth(image: Image.Image, merge_labels: bool) -> Truth:
    lossy = image.format in _LOSSY
    if image.mode == "F":
        values = np.nan_to_num(np.asarray(image))
        return values > 0.5 if values.max() <= 1 else _cut_grey(values.astype(int), merge_labels)
    if image.mode.startswith("I") or (image.mode == "L" and not image.has_transparency_data):
        values = np.asarray(image)
        return _cut_lossy_grey(values) if lossy else _cut_grey(values, merge_labels)
    rgba = np.array(image.convert("RGBA"))
    ignored = cv2.inRange(rgba, (*_VOC_IGNORE, 0), (*_VOC_IGNORE, 255)) > 0
    indexed = image.mode == "P" and not any((image.getpalette() or [0])[:3])
    if indexed and _tint(rgba[..., :3]) > _NOISE:
        indices = np.asarray(image)
        ignored |= (indices == 255) & ((indices > 0) & (indices < 255)).any()
    elif indexed and not rgba[..., :3].any() and not image.has_transparency_data:
        return _cut_grey(np.asarray(image), merge_labels)  # the palette was never filled in
    rgb, alpha = rgba[..., :3].copy(), rgba[..., 3]
    if (drawn := _drawn(rgb, alpha)) is not None:
        return drawn & ~ignored
    rgb[ignored] = 0
    tint = _tint(rgb)
    if tint > _NOISE or (tint and (rgb == rgb[0, 0]).all()):
        return _cut_colours(rgb, indexed or merge_labels)
    if lossy:
        return _cut_lossy_grey(np.asarray(image.convert("L")))
    return _cut_grey(_brightest(rgb), merge_labels)


def read_truth(path: Path, *, merge_labels: bool = False) -> Truth:
    """A ground-truth mask as HxW bool. `merge_labels` takes every grey but black as the object."""
    with reading(path):
        return _truth(open_upright(path, eight_bit_colour), merge_labels)


def read_map(path: Path) -> Pixels:
    """A predicted map as HxW uint8: its greys, a cut-out's alpha, or a coloured mask's object."""
    with reading(path):
        image = open_upright(path, eight_bit)
        if image.mode == "L":
            return np.asarray(image)
        rgba = np.asarray(image.convert("RGBA"))
        if rgba[..., 3].min() < min(CUT, rgba[..., 3].max()):
            return rgba[..., 3].copy()
        if _tint(rgba[..., :3]) <= _RIPPLE:
            return np.asarray(Image.fromarray(rgba).convert("L"))
        if not image.getcolors(_FEW_COLOURS) and image.mode != "P":
            raise InputError("its colours cannot be turned back into values; save it as grey")
        return _truth(image, merge_labels=False) * np.uint8(255)
