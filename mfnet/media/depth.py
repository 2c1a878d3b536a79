"""Pictures with more than 8 bits a sample, brought to 8."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile
from PIL.ExifTags import Base as Tag

from mfnet.errors import InputError

_ALWAYS_FULL_RANGE = ("PPM", "HEIF")  # their readers scale the samples to 16 bits
_SEPARATE_PLANES, _ZERO_IS_WHITE = 2, 0  # values of TIFF's tags


def _tiff_tag(image: Image.Image, tag: Tag, default: Any) -> Any:
    return getattr(image, "tag_v2", {}).get(tag, default)


def _stated_peak(image: Image.Image) -> int | None:
    """The value of white, where the file says."""
    if image.format in _ALWAYS_FULL_RANGE:
        return 65535
    if 8 < (bits := max(_tiff_tag(image, Tag.BitsPerSample, [16]))) < 16:
        return int(2**bits - 1)
    return None


def _reduced(values: NDArray[np.integer], stated_peak: int | None) -> NDArray[np.uint8]:
    """Cameras put 10, 12 or 14 bits into 16 and do not say so; take the least that holds them."""
    peak = stated_peak or max(int(values.max()), 0)
    if not stated_peak and peak and peak % 257 == 0 and not (values % 257).any():
        peak = 65535  # 8 bits that were widened to 16, however dark the picture is
    bits = max(8, peak.bit_length() + peak.bit_length() % 2)
    return (values.clip(min=0) >> (bits - 8)).astype(np.uint8)


def eight_bit_colour(image: Image.Image) -> Image.Image:
    """The picture itself, unless it is a file of 16-bit colour that Pillow has not loaded yet.

    Pillow would keep only the high byte of each sample, so OpenCV decodes these.
    """
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or image.fp is None:
        return image
    if image.format not in ("PNG", "TIFF") or image.mode not in ("RGB", "RGBA") or image.tell():
        return image
    if ";16" not in str(image.tile[0].args):
        return image
    if _tiff_tag(image, Tag.PlanarConfiguration, 1) == _SEPARATE_PLANES:  # OpenCV jumbles these
        if np.asarray(image)[..., :3].max() < 2 ** (14 - 8):
            raise InputError("its colour planes use under 16 bits; save it interleaved, or as PNG")
        return image
    image.fp.seek(0)
    samples = cv2.imdecode(np.frombuffer(image.fp.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is None:
        raise InputError("its 16-bit samples are truncated or damaged")
    colour, alpha = samples[..., 2::-1], samples[..., 3:]
    return Image.fromarray(np.dstack([_reduced(colour, None), (alpha >> 8).astype(np.uint8)]))


def eight_bit(image: Image.Image) -> Image.Image:
    """The picture itself, unless it has more than 8 bits a sample."""
    if image.mode == "F":
        raise InputError("floating-point pictures have no fixed range; save as 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow's own conversion would clip at 255
        grey = _reduced(np.asarray(image), _stated_peak(image))
        negative = _tiff_tag(image, Tag.PhotometricInterpretation, 1) == _ZERO_IS_WHITE
        return Image.fromarray(255 - grey if negative else grey)
    return eight_bit_colour(image)
