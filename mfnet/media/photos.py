"""Writing a photo's overlay or cut-out."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from mfnet.files import atomic_file
from mfnet.media.images import Pixels, open_upright, reading
from mfnet.media.render import Render, render

# The first is the default. A photo as PNG is ten times as large, and as much slower to write.
SUFFIXES: dict[Render, tuple[str, ...]] = {
    "mask": (".png",),
    "overlay": (".jpg", ".jpeg", ".png"),
    "cutout": (".png",),
}
_JPEG_QUALITY = 90
_ICC_SPACE = slice(16, 20)  # in a profile's header


def _cut_out(source: Path, rgb: Pixels, mask: Pixels, *, has_alpha: bool) -> Pixels:
    """What is cut away is black, so the file neither hides the background nor pays for it."""
    if has_alpha:
        with reading(source):
            own = open_upright(source, lambda image: image.convert("RGBA").getchannel("A"))
        mask = np.minimum(mask, np.asarray(own))
    return render(np.asarray(cv2.copyTo(rgb, mask)), mask, "cutout")


def write_rendering(path: Path, source: Path, rgb: Pixels, mask: Pixels, kind: Render) -> None:
    """`rgb` is the upright picture in `source`. Its colour profile is kept, and its other tags,
    such as where it was taken, are not."""
    with reading(source), Image.open(source) as original:
        profile, has_alpha = original.info.get("icc_profile"), original.has_transparency_data
    if profile and profile[_ICC_SPACE] != b"RGB ":
        profile = None
    if kind == "cutout":
        pixels = _cut_out(source, rgb, mask, has_alpha=has_alpha)
    else:
        pixels = render(rgb, mask, kind)
    with atomic_file(path) as draft:
        image = Image.fromarray(pixels)
        image.save(draft, icc_profile=profile, quality=_JPEG_QUALITY, compress_level=1)
