"""YOLO's text labels, its lists of pictures, and data.yaml."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from mfnet.errors import InputError
from mfnet.media.annotations.paths import composed, files_in, pictures_under, tails
from mfnet.media.annotations.shapes import Shapes, polygon
from mfnet.media.annotations.splits import split_named
from mfnet.media.images import IMAGE_SUFFIXES, reading

_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*\d+(\.0*)?([ \t]+[-+.\deE]+){4}")
_CLASSES = re.compile(rb"^\W*(names|nc)\W? *:", re.M)
_NOT_LABELS = ("classes", "labels")  # which annotation tools leave among them


def _lines(path: Path) -> list[str]:
    with reading(path):
        return path.read_text(encoding="utf-8-sig").splitlines()


def _swapped(folder: Path, old: str, new: str) -> Path | None:
    """`folder` with its last part called `old` called `new`, if that part exists."""
    for path in (folder, folder.resolve()):  # the first keeps messages short, and links
        for parent in (path, *path.parents):
            if parent.name.lower() == old:
                names = (parent.with_name(name) for name in (new, new.title()))
                other = next(filter(Path.is_dir, names), None)
                return other and other / path.relative_to(parent)
    return None


def _label_files(folder: Path) -> dict[str, Path]:
    """By stem, for the pictures in `folder`: under labels/ in place of images/, or beside them."""
    apart = _swapped(folder, "images", "labels")
    if apart and (found := files_in(apart, ".txt")):
        return {composed(path.stem): path for path in found}
    stems = {composed(path.stem) for path in files_in(folder, *IMAGE_SUFFIXES)}
    beside = {stem: p for p in files_in(folder, ".txt") if (stem := composed(p.stem)) in stems}
    # Text beside a picture may as well be its caption.
    return beside if any(_LINE.match(path.read_bytes()) for path in beside.values()) else {}


def _shapes(image: Path, file: Path | None) -> Shapes:
    if file is None:
        return Shapes(image, image)
    polygons, has_boxes = [], False
    for number, line in enumerate(_lines(file), 1):
        numbers = line.split()[1:]  # after the class
        with reading(f"line {number} of {file}"):
            if len(numbers) in (4, 5):  # a box, perhaps with its score
                has_boxes = True
            elif len(numbers) >= 6:
                polygons.append(polygon(numbers))
            elif line.strip():
                raise InputError("it should be a class, then x and y for three or more points")
    return Shapes(image, file, polygons, has_boxes=has_boxes)


def read(pictures: Sequence[Path], *, labels: bool) -> list[Shapes]:
    """Nothing if none of them has a label file. Without `labels`, those are not parsed."""
    files = {folder: _label_files(folder) for folder in {path.parent for path in pictures}}
    if not any(files.values()):
        return []
    for folder, own in files.items() if labels else ():
        stems = {composed(path.stem) for path in files_in(folder, *IMAGE_SUFFIXES)}
        if alone := sorted(own.keys() - stems - set(_NOT_LABELS)):
            # Its picture, under another name, would pass for an empty scene.
            raise InputError(f"nothing in {folder} pairs with {own[alone[0]]}")
    return [
        _shapes(path, files[path.parent].get(composed(path.stem)) if labels else None)
        for path in pictures
    ]


def pictures_of(folder: Path) -> list[Path]:
    """Of a dataset, of a folder in its images/, or of the like folder in its labels/."""
    own = [path for path in folder.iterdir() if path.name.lower() == "images" and path.is_dir()]
    if own:
        folder = own[0]
    elif not files_in(folder, *IMAGE_SUFFIXES):
        folder = _swapped(folder, "labels", "images") or folder
    if _swapped(folder, "images", "labels"):
        return list(pictures_under(folder))
    return files_in(folder, *IMAGE_SUFFIXES)


def _locate(name: str, base: Path, home: Path) -> Path | None:
    """`name` from `base`, or failing that its longest tail that is under `home`."""
    places = [base / name, *(home / tail for tail in tails(name))]
    return next(filter(os.path.exists, places), None)


def listed_pictures(file: Path) -> list[Path]:
    """Those in a list such as train.txt."""
    found = []
    for name in filter(None, map(str.strip, _lines(file))):
        if not (path := _locate(name, file.parent, file.parent)):
            raise InputError(f"{file} lists {name}, which is not there")
        found.append(path)
    return list(dict.fromkeys(found))


def splits(file: Path) -> dict[str, list[Path]]:
    """The folders or lists of each split in a data.yaml that is there. Nothing for other YAML."""
    import yaml

    with reading(file):
        if not _CLASSES.search(text := file.read_bytes()):
            return {}
        content = dict(yaml.safe_load(text))
    if "kpt_shape" in content:
        raise InputError(f"{file} is of key points; export the objects' polygons")
    base = file.parent / str(content.get("path") or "")

    def located(names: Iterable[object]) -> list[Path]:
        found = [_locate(str(name), base, file.parent) for name in names]
        if any(found) and not all(found):
            raise InputError(f"{file} lists {names}, and not all of those are there")
        return [path for path in found if path]

    named = {str(key): value for key, value in content.items() if value and split_named(str(key))}
    found = {key: located(x if isinstance(x, list) else [x]) for key, x in named.items()}
    return {key: paths for key, paths in found.items() if paths}
