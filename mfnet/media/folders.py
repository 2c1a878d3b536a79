"""Finding pictures in folders, and pairing them with their masks."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mfnet.errors import InputError
from mfnet.media.images import IMAGE_SUFFIXES, Pixels, Truth, read_image, read_truth

_IMAGE_FOLDERS = re.compile(r"(.*[-_ ])?(imgs?|images?|jpegimages|originals?|frames)", re.I)
_MASK_FOLDERS = re.compile(
    r"(.*[-_ ])?(gts?|gt_object|masks?|labels?|annotations?|ground[-_ ]?truths?)", re.I
)
_MASK_ENDING = re.compile(r"[-_](mask|gt|label|segmentation)$", re.I)


@dataclass(frozen=True)
class Sample:
    image: Path
    mask: Path | None = None

    def read(self, *, merge_labels: bool = False) -> tuple[Pixels, Truth | None]:
        rgb = read_image(self.image)
        if self.mask is None:
            return rgb, None
        truth = read_truth(self.mask, merge_labels=merge_labels)
        if truth.shape != rgb.shape[:2]:
            raise InputError(
                f"{self.mask} is {truth.shape[1]} x {truth.shape[0]} but "
                f"{self.image} is {rgb.shape[1]} x {rgb.shape[0]}"
            )
        return rgb, truth


def _natural_order(path: Path) -> tuple[list[int | str], str]:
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
    return sorted(found, key=_natural_order)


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


def pair_folders(first: Path, second: Path) -> list[tuple[Path, Path]]:
    """Pair two folders' pictures by stem. A file without a partner is an error."""
    left, right = _by_stem(list_images(first)), _by_stem(list_images(second))
    for own, other, folder in ((left, right, second), (right, left, first)):
        if alone := [path for stem, path in own.items() if stem not in other]:
            raise InputError(f"nothing in {folder} pairs with {some_names(alone)}")
    return [(path, right[stem]) for stem, path in left.items()]


def _subfolder(folder: Path, pattern: re.Pattern[str]) -> Path | None:
    found = sorted(p for p in folder.iterdir() if p.is_dir() and pattern.fullmatch(p.name))
    if len(found) > 1:
        raise InputError(f"cannot choose between {some_names(found)}; keep one of them")
    return found[0] if found else None


def find_samples(folder: Path, *, labels: bool = True) -> list[Sample]:
    """A dataset: Imgs/ beside GT/ (or images/ and masks/, and the like), or plain pictures."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    images = _subfolder(folder, _IMAGE_FOLDERS) or folder
    masks = _subfolder(folder, _MASK_FOLDERS) if labels else None
    if masks is None:
        return [Sample(path) for path in list_images(images)]
    return [Sample(*pair) for pair in pair_folders(images, masks)]
