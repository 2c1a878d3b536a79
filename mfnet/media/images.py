"""Reading and writing single pictures, upright and in 8 bits."""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ExifTags import Base as Tag

from mfnet.errors import InputError, first_line
from mfnet.files import atomic_file
from mfnet.media.depth import eight_bit

Pixels = NDArray[np.uint8]
Floats = NDArray[np.float32]
Truth = NDArray[np.bool_]
Size = tuple[int, int]  # height and width

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".gif"}
    | {".ppm", ".pgm", ".heic", ".heif", ".hif"}
)
MAX_PIXELS = 80_000_000
MAX_SIDE = 16_384
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


def _open_heif(file: IO[bytes], name: str | bytes) -> Any:
    """pi-heif's Pillow plugin, loaded only when a file needs it."""
    import pi_heif

    return pi_heif.HeifImageFile(file, name)


Image.register_open("HEIF", _open_heif, lambda start: start[8:12] in _HEIF_BRANDS)


def check_size(width: int, height: int) -> None:
    if min(width, height) < 1 or max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise InputError(
            f"the picture is {width} x {height}; accepted are sides of 1 to {MAX_SIDE} pixels "
            f"and at most {MAX_PIXELS // 10**6} megapixels"
        )


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Decoders raise a different type for each kind of damage; callers get InputError."""
    try:
        yield
    except Exception as error:
        raise InputError(f"cannot read {name}: {first_line(error)}") from error


def orientation(image: Image.Image) -> int:
    """EXIF's orientation, 1 to 8. Where it cannot be read, viewers show the picture as stored."""
    with suppress(Exception):
        if (stated := int(image.getexif()[Tag.Orientation])) in _TO_UPRIGHT:
            return stated
    return 1


def open_upright(path: Path, decode: Callable[[Image.Image], Image.Image]) -> Image.Image:
    """What `decode` makes of the file, loaded and turned as its EXIF orientation says.

    `ImageOps.exif_transpose` also rewrites the other tags, and fails on odd ones.
    """
    with Image.open(path) as file:
        check_size(*file.size)
        image = decode(file)
        image.load()
        turn = 1 if file.format == "TIFF" else orientation(file)  # TIFF's decoders turn it
        if turn != 1:
            image = image.transpose(_TO_UPRIGHT[turn])
        image.format = file.format
        return image


def _rgb(image: Image.Image) -> Pixels:
    if image.mode == "P":  # Pillow warns if a palette's transparency is dropped in one step
        image = image.convert("RGBA")
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def rgb_from_pillow(image: Image.Image) -> Pixels:
    """HxWx3 uint8, as the pixels are stored. Alpha is ignored."""
    with reading("the Pillow image"):
        return _rgb(eight_bit(image))


def read_image(path: Path) -> Pixels:
    """HxWx3 uint8 RGB, turned as its EXIF orientation says."""
    with reading(path):
        return _rgb(open_upright(path, eight_bit))


def write_png(path: Path, mask: Pixels) -> None:
    """HxW uint8. ISA-L deflates a mask four times as fast as the zlib in OpenCV and Pillow."""
    from isal import isal_zlib

    def chunk(kind: bytes, data: bytes) -> bytes:
        body = kind + data
        return struct.pack(">I", len(data)) + body + struct.pack(">I", isal_zlib.crc32(body))

    height, width = mask.shape
    rows = np.empty((height, 1 + width), np.uint8)
    rows[:, 0], rows[0, 1:] = 2, mask[0]  # PNG's filter 2: each row less the one above
    np.subtract(mask[1:], mask[:-1], out=rows[1:, 1:])
    header = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)  # 8 bits of grey
    parts = (b"IHDR", header), (b"IDAT", isal_zlib.compress(rows.data, 1)), (b"IEND", b"")
    with atomic_file(path) as draft:
        draft.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*part) for part in parts))


def resize_like_authors(rgb: Pixels, size: Size) -> Pixels:
    """Squash to `size` with Pillow's antialiased bilinear filter, as training does."""
    return np.asarray(Image.fromarray(rgb).resize(size[::-1], Image.Resampling.BILINEAR))
