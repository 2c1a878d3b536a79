"""Finding pictures in folders, and pairing them with their masks."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from mfnet.errors import InputError
from mfnet.media.annotations import other_formats
from mfnet.media.annotations.paths import composed, files_in
from mfnet.media.annotations.search import YAML, find_annotated, split_folders
from mfnet.media.annotations.shapes import Shapes
from mfnet.media.annotations.splits import Split, choose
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


def _sides(path: Path) -> tuple[int, int]:
    with Image.open(path) as image:
        return image.size


@dataclass(frozen=True)
class Sample:
    image: Path
    mask: Path | None = None  # the file that holds the label
    shapes: Shapes | None = None  # the label, where that file is not a picture of it

    def truth(self, *, merge_labels: bool = False) -> Truth | None:
        if self.shapes:
            return self.shapes.truth()
        return read_truth(self.mask, merge_labels=merge_labels) if self.mask else None

    def read(self, *, merge_labels: bool = False) -> tuple[Pixels, Truth | None]:
        """A picture a few pixels off its mask is resized: scoring never resamples a mask."""
        rgb, truth = read_image(self.image), self.truth(merge_labels=merge_labels)
        if self.mask and truth is not None and truth.shape != rgb.shape[:2]:
            check_fit(self.image, rgb.shape, self.mask, truth.shape)
            rgb = np.asarray(
                Image.fromarray(rgb).resize(truth.shape[::-1], Image.Resampling.LANCZOS)
            )
        return rgb, truth

    def is_resized(self) -> bool:
        """Whether `read` resizes the picture, from the headers alone. `read` reports bad files."""
        with suppress(InputError), reading(self.image):
            if stated := self.shapes.size if self.shapes else self.mask and _sides(self.mask):
                sides = sorted(_sides(self.image)), sorted(stated)  # EXIF may yet turn either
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
        stem = _MASK_ENDING.sub("", composed(path.stem))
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


def holds_images(folder: Path) -> bool:
    return folder.is_dir() and any(p.suffix.lower() in IMAGE_SUFFIXES for p in folder.iterdir())


def _subfolder(folder: Path, pattern: re.Pattern[str]) -> Path | None:
    named = sorted(p for p in folder.iterdir() if p.is_dir() and pattern.fullmatch(p.name))
    found = list(filter(holds_images, named)) or named[:1]  # labels/ may hold boxes, as text
    if len(found) > 1:
        raise InputError(f"cannot choose between {some_names(found)}; keep one of them")
    return found[0] if found else None


def partners(paths: list[Path], folder: Path, where: Path) -> list[Path]:
    """For each of `paths`, which are in `where`, the picture of its stem in `folder`. That may
    hold more: VOC keeps every task's pictures in one folder, and only some have masks."""
    own, pictures = _by_stem(paths), _by_stem(list_images(folder))
    _check_paired(own, pictures, folder)
    if spare := len(pictures) - len(own):
        log.warning(
            "left out %d of %d images, which have no label in %s", spare, len(pictures), where
        )
    return [pictures[stem] for stem in own]


def _mask_pairs(folder: Path) -> list[tuple[Path, Path]]:
    """Nothing if `folder` has no subfolder of masks."""
    voc = [folder / name for name in _VOC_MASK_FOLDERS if holds_images(folder / name)]
    masks = voc[0] if voc else _subfolder(folder, _MASK_FOLDERS)
    if not masks or not holds_images(masks):
        return []
    images = _subfolder(folder, _IMAGE_FOLDERS) or folder
    if not voc:
        return pair_folders(images, masks)
    labels = list_images(masks)
    return list(zip(partners(labels, images, masks), labels, strict=True))


def annotated_samples(
    path: Path, *, labels: bool = True, split: Split | None = None
) -> list[Sample]:
    """Of a COCO or YOLO dataset. Nothing for a folder that is neither."""
    found = find_annotated(path, labels=labels, split=split)
    found.sort(key=lambda shapes: natural_order(shapes.image))
    return [Sample(s.image, s.source, s) if labels else Sample(s.image) for s in found]


def _unlabelled(folder: Path) -> list[Sample]:
    return [Sample(path) for path in list_images(_subfolder(folder, _IMAGE_FOLDERS) or folder)]


def _pictures(path: Path, split: Split | None) -> list[Sample]:
    """Annotations are opened only if the pictures cannot be found without them."""
    with suppress(InputError, NotADirectoryError):
        if not files_in(path, *YAML):
            return _unlabelled(path)
    return annotated_samples(path, labels=False, split=split)


def _labelled(path: Path, split: Split | None) -> list[Sample]:
    pairs = _mask_pairs(path) if path.is_dir() else []
    samples = [Sample(*pair) for pair in pairs] or annotated_samples(path, split=split)
    if resized := [sample.image for sample in samples if sample.is_resized()]:
        log.warning(
            "%d of %d images are a few pixels off their masks, and are resized to them: %s",
            *(len(resized), len(samples), some_names(resized)),
        )
    return samples


def find_samples(path: Path, *, labels: bool = True, split: Split | None = None) -> list[Sample]:
    """A dataset: Imgs/ beside GT/ (and the like), VOC's, COCO's, YOLO's, or just pictures.

    `split` is taken from a dataset that has several. Without it, such a dataset is refused.
    """
    if not path.exists():
        raise InputError(f"{path} is not a folder, nor a file of annotations")
    if samples := (_labelled if labels else _pictures)(path, split):
        return samples
    if splits := split_folders(path):
        return find_samples(choose(path, splits, split), labels=labels)
    if labels:
        other_formats.check_none_in(path, _subfolder(path, _IMAGE_FOLDERS) or path)
        if masks := _subfolder(path, _MASK_FOLDERS):
            raise InputError(f"{masks} holds no images of masks, COCO JSON or YOLO labels")
    return _unlabelled(path)
