"""Decoding a large JPEG at a half, a quarter or an eighth of its size, which is much quicker."""

from pathlib import Path

from PIL import Image

from mfnet.media.depth import eight_bit
from mfnet.media.images import Pixels, Size, open_upright, orientation, reading, rgb_from_pillow

_FIRST_TRANSPOSED = 5  # of EXIF's orientations


def read_reduced(path: Path, least_side: int) -> tuple[Pixels, Size]:
    """As `read_image`, but a JPEG may come smaller, with no side under `least_side`. Also gives
    the picture's whole upright size."""
    whole: Size | None = None

    def decode(image: Image.Image) -> Image.Image:
        nonlocal whole
        if image.format in ("JPEG", "MPO"):
            width, height = image.size
            whole = (width, height) if orientation(image) >= _FIRST_TRANSPOSED else (height, width)
            image.draft(None, (least_side, least_side))
        return eight_bit(image)

    with reading(path):
        image = open_upright(path, decode)
    return rgb_from_pillow(image), whole or (image.height, image.width)
