"""Reading and writing single pictures, upright and in 8 bits."""

from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from mfnet.errors import InputError, first_line
from mfnet.files import atomic_file

Pixels = NDArray[np.uint8]
Floats = NDArray[np.float32]
Truth = NDArray[np.bool_]
Size = tuple[int, int]  # height and width

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".gif"}
    | {".ppm", ".pgm", ".heic"}
)
MAX_PIXELS = 80_000_000
MAX_SIDE = 16_384


def check_size(width: int, height: int) -> None:
    if min(width, height) < 1 or max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise InputError(
            f"the picture is {width} x {height}; accepted are sides of 1 to {MAX_SIDE} pixels "
            f"and at most {MAX_PIXELS // 10**6} megapixels"
        )


def _open(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            check_size(*image.size)
            upright = ImageOps.exif_transpose(image)
            upright.format = image.format
            return upright
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from error


def _eight_bit(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise InputError("floating-point pictures have no fixed range; save as 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow's own conversion would clip at 255
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    return image.convert("RGBA") if image.mode == "P" else image


def rgb_from_pillow(image: Image.Image) -> Pixels:
    """HxWx3 uint8, as the pixels are stored. Alpha is ignored."""
    return np.asarray(image if image.mode == "RGB" else _eight_bit(image).convert("RGB"))


def read_image(path: Path) -> Pixels:
    """HxWx3 uint8 RGB, turned as its EXIF orientation says."""
    return rgb_from_pillow(_open(path))


def read_map(path: Path) -> Pixels:
    """A predicted map as HxW uint8."""
    return np.asarray(_eight_bit(_open(path)).convert("L"))


def read_truth(path: Path, *, merge_labels: bool = False) -> Truth:
    """A ground-truth mask as HxW bool.

    Grey masks are cut above 128, as the field's scoring does. Masks that can only be label
    maps (small numbers, or colours in a lossless file) count every label as foreground, and
    `merge_labels` says so for any lossless mask.
    """
    image = _open(path)
    if image.format in ("JPEG", "MPO"):
        return np.asarray(image.convert("L")) > 128
    if image.mode in ("L", "F") or image.mode.startswith("I"):
        values = np.asarray(image)
    else:
        rgba = np.asarray(image.convert("RGBA"))
        values = rgba[..., :3].max(axis=2)
        merge_labels |= bool((values != rgba[..., :3].min(axis=2)).any())
        if rgba[..., 3].min() < 255:  # drawn on a transparent canvas
            alpha = rgba[..., 3]
            values = np.minimum(values, alpha) if values.any() else alpha
    peak = values.max()
    if merge_labels or peak <= 128:
        return np.asarray(values > (peak / 2 if image.mode == "F" else 0))
    return np.asarray(values > (128 if peak <= 255 else peak / 2))


def write_png(path: Path, mask: Pixels) -> None:
    with atomic_file(path) as draft:
        draft.write_bytes(cv2.imencode(".png", mask)[1].tobytes())


def resize_like_authors(rgb: Pixels, size: Size) -> Pixels:
    """Squash to `size` with Pillow's antialiased bilinear filter, as training does."""
    return np.asarray(Image.fromarray(rgb).resize(size[::-1], Image.Resampling.BILINEAR))
