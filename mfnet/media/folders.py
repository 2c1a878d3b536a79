"""Finding pictures in folders, and pairing them with their masks."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from mfnet.errors import InputError
from mfnet.media.images import IMAGE_SUFFIXES, Pixels, Truth, read_image, reading
from mfnet.media.labels import read_truth
from mfnet.progress import log

_IMAGE_FOLDERS = re.compile(r"(.*[-_ ])?(ims?|imgs?|images?|jpegimages|originals?|frames)", re.I)
_MASK_FOLDERS = re.compile(
    r"(.*[-_ ])?(gts?|gt_object|masks?|labels?|annotations?|ground[-_ ]?truths?)", re.I
)
_VOC_MASK_FOLDERS = ("SegmentationClass", "SegmentationClassPNG", "SegmentationObject")
_MASK_ENDING = re.compile(r"[-_](mask|gt|label|segmentation)$", re.I)
# Published sets have masks that were cropped or rounded a little differently from their images.
# A larger difference is more likely a wrong partner.
_SLACK_PIXELS, _SLACK_SHARE = 8, 0.03


def _nearly_equal(sides: Sequence[int], others: Sequence[int]) -> bool:
    pairs = zip(sides, others, strict=True)
    return all(abs(a - b) <= max(_SLACK_PIXELS, _SLACK_SHARE * b) for a, b in pairs)


def check_fit(path: Path, shape: Sequence[int], mask: Path, mask_shape: Sequence[int]) -> None:
    """Refuse a picture of another size than its mask, unless it is only a few pixels off."""
    (height, width), (mask_height, mask_width) = shape[:2], mask_shape
    turned = height != width and (height, width) == (mask_width, mask_height)
    if turned or not _nearly_equal((height, width), mask_shape):
        remedy = (
            "save both upright, with no EXIF orientation" if turned else "save them at one size"
        )
        raise InputError(
            f"{mask} is {mask_width} x {mask_height} but {path} is {width} x {height}; {remedy}"
        )


@dataclass(frozen=True)
class Sample:
    image: Path
    mask: Path | None = None

    def read(self, *, merge_labels: bool = False) -> tuple[Pixels, Truth | None]:
        """A picture a few pixels off its mask is resized: scoring never resamples a mask."""
        rgb = read_image(self.image)
        if self.mask is None:
            return rgb, None
        truth = read_truth(self.mask, merge_labels=merge_labels)
        if truth.shape != rgb.shape[:2]:
            check_fit(self.image, rgb.shape, self.mask, truth.shape)
            rgb = np.asarray(
                Image.fromarray(rgb).resize(truth.shape[::-1], Image.Resampling.LANCZOS)
            )
        return rgb, truth

    def is_resized(self) -> bool:
        """Whether `read` resizes the picture, from the headers alone. `read` reports bad files."""
        if self.mask is None:
            return False
        with (
            suppress(InputError),
            reading(self.image),
            Image.open(self.image) as image,
            Image.open(self.mask) as mask,
        ):
            sides = sorted(image.size), sorted(mask.size)  # EXIF may yet turn either
            return sides[0] != sides[1] and _nearly_equal(*sides)
        return False


def natural_order(path: Path) -> tuple[list[int | str], str]:
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)


def list_images(folder: Path) -> list[Path]:
    """The pictures directly in `folder`, with frame2 before frame10. Hidden files are left out."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    found = [
        path
        for path in folder.iterdir()
        if path.suffix.lower() in IMAGE_SUFFIXES and path.name[0] != "." and not path.is_dir()
    ]
    if not found:
        raise InputError(f"{folder} holds no images (.jpg, .png, .tif, .webp and the like)")
    return sorted(found, key=natural_order)


def some_names(paths: Sequence[Path]) -> str:
    more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
    return ", ".join(map(str, paths[:3])) + more


def _by_stem(paths: list[Path]) -> dict[str, Path]:
    table: dict[str, Path] = {}
    for path in paths:
        stem = _MASK_ENDING.sub("", unicodedata.normalize("NFC", path.stem))
        if table.setdefault(stem, path) != path:
            raise InputError(f"{table[stem]} and {path} have one stem, so they cannot be paired")
    return table


def _check_paired(own: dict[str, Path], other: dict[str, Path], other_folder: Path) -> None:
    if alone := [path for stem, path in own.items() if stem not in other]:
        raise InputError(f"nothing in {other_folder} pairs with {some_names(alone)}")


def pair_folders(first: Path, second: Path) -> list[tuple[Path, Path]]:
    """Pair two folders' pictures by stem. A file without a partner is an error."""
    left, right = _by_stem(list_images(first)), _by_stem(list_images(second))
    _check_paired(left, right, second)
    _check_paired(right, left, first)
    return [(path, right[stem]) for stem, path in left.items()]


def _holds_images(folder: Path) -> bool:
    return folder.is_dir() and any(p.suffix.lower() in IMAGE_SUFFIXES for p in folder.iterdir())


def _subfolder(folder: Path, pattern: re.Pattern[str]) -> Path | None:
    named = sorted(p for p in folder.iterdir() if p.is_dir() and pattern.fullmatch(p.name))
    found = list(filter(_holds_images, named)) or named[:1]  # labels/ may hold boxes, as text
    if len(found) > 1:
        raise InputError(f"cannot choose between {some_names(found)}; keep one of them")
    return found[0] if found else None


def _voc_pairs(images: Path, masks: Path) -> list[tuple[Path, Path]]:
    """VOC keeps every task's pictures in one folder, and only some have masks."""
    pictures, labels = _by_stem(list_images(images)), _by_stem(list_images(masks))
    _check_paired(labels, pictures, images)
    if spare := len(pictures) - len(labels):
        log.warning(
            "left out %d of %d images, which have no mask in %s", spare, len(pictures), masks
        )
    return [(pictures[stem], mask) for stem, mask in labels.items()]


def find_samples(folder: Path, *, labels: bool = True) -> list[Sample]:
    """A dataset: Imgs/ beside GT/ (or images/ and masks/, and the like), VOC's, or pictures."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    images = _subfolder(folder, _IMAGE_FOLDERS) or folder
    voc = [folder / name for name in _VOC_MASK_FOLDERS if _holds_images(folder / name)]
    if labels and voc:
        pairs = _voc_pairs(images, voc[0])
    elif labels and (masks := _subfolder(folder, _MASK_FOLDERS)):
        pairs = pair_folders(images, masks)
    else:
        return [Sample(path) for path in list_images(images)]
    samples = [Sample(*pair) for pair in pairs]
    if resized := [sample.image for sample in samples if sample.is_resized()]:
        log.warning(
            "%d of %d images are a few pixels off their masks, and are resized to them: %s",
            *(len(resized), len(samples), some_names(resized)),
        )
    return samples
