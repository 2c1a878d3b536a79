"""COCO JSON: polygons, and run lengths whether compressed or not."""

import json
import os
from collections import Counter, defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any

from mfnet.errors import InputError
from mfnet.media.annotations.paths import composed, files_in, pictures_under, tails
from mfnet.media.annotations.shapes import Shapes, polygon
from mfnet.media.annotations.splits import split_named
from mfnet.media.images import IMAGE_SUFFIXES, reading
from mfnet.progress import log

Entry = dict[str, Any]


def load(path: Path) -> Entry | None:
    """None for JSON of another kind, which is not our concern even if it is damaged."""
    with reading(path):
        try:
            content = json.loads(text := path.read_bytes())
        except ValueError:
            if not text or b'"images"' in text or b'"annotations"' in text:
                raise
            return None
    is_coco = isinstance(content, dict) and {"images", "annotations"} <= content.keys()
    return content if is_coco else None


def candidates(folder: Path) -> list[Path]:
    """The JSON files in `folder` or its annotations/, but for those that go with one picture."""
    own = {name for p in files_in(folder, *IMAGE_SUFFIXES) for name in (p.stem, p.name)}
    places = [folder, *(p for p in folder.iterdir() if p.name.lower() == "annotations")]
    return [path for place in places for path in files_in(place, ".json") if path.stem not in own]


class _Pictures:
    """Tools disagree on what `file_name` is relative to, so its longest tail that exists wins."""

    def __init__(self, file: Path) -> None:
        self._file, self._root = file, file.parent
        if file.absolute().parent.name.lower() == "annotations":
            self._root = Path(os.path.normpath(file.parent / ".."))

    @cached_property
    def _by_tail(self) -> dict[str, list[Path]]:
        table = defaultdict(list)
        for path in pictures_under(self._root):
            for tail in tails(composed(path.relative_to(self._root).as_posix())):
                table[tail].append(path)
        return table

    def _fit(self, path: Path) -> tuple[bool, bool, int]:
        """Splits may repeat names, and so may a folder of masks."""
        folders = [name.lower() for name in path.relative_to(self._root).parent.parts]
        stem, split = self._file.stem.lower(), split_named(self._file.stem)
        ours = any(stem.endswith(f) or (split and split_named(f) == split) for f in folders)
        return ours, "images" in folders, -len(folders)

    def find(self, name: str) -> Path:
        if os.path.isfile(exact := self._file.parent / name):  # noqa: PTH113 (URLs are too long)
            return exact
        for tail in tails(composed(name)):
            if found := sorted(self._by_tail.get(tail, ()), key=self._fit, reverse=True):
                if len(found) > 1 and self._fit(found[0]) == self._fit(found[1]):
                    raise InputError(f"{name} may be {found[0]} or {found[1]}; keep one of them")
                return found[0]
        raise InputError(f"its picture {name} is not under {self._root}; put the pictures there")


def _shapes(image: Path, file: Path, entry: Entry, annotations: list[Entry]) -> Shapes:
    if not annotations:  # for which Label Studio gives no size
        return Shapes(image, file)
    size = int(entry["height"]), int(entry["width"])
    if min(size) < 1:
        raise InputError(f"it gives {image.name} a size of {size[1]} x {size[0]}")
    polygons, runs, has_boxes = [], [], False
    for annotation in annotations:
        parts = annotation.get("segmentation") or []
        if isinstance(parts, dict):
            runs.append({"size": parts["size"], "counts": parts["counts"]})
            continue
        if parts and not isinstance(parts[0], list):  # one polygon, without the list around it
            parts = [parts]
        outlines = [points for part in parts if len(points := polygon(part, size)) >= 3]
        polygons += outlines
        has_boxes |= not outlines
    return Shapes(image, file, polygons, runs, size, has_boxes)


def _entries(file: Path, content: Entry, labels: bool) -> list[Shapes]:
    entries = {str(entry["id"]): entry for entry in content["images"]}
    if len(entries) < len(content["images"]):
        raise InputError("two of its images have one id; export it again")
    annotations = defaultdict(list)
    for annotation in content["annotations"] if labels else ():
        annotations[str(annotation["image_id"])].append(annotation)
    if annotations and not annotations.keys() & entries.keys():
        raise InputError("no annotation's image_id is the id of one of its images")
    pictures = _Pictures(file)
    return [
        _shapes(pictures.find(entry["file_name"]), file, entry, annotations[key])
        for key, entry in entries.items()
    ]


def read(file: Path, content: Entry, *, labels: bool) -> list[Shapes]:
    """Every picture that `file` lists. Without `labels`, its annotations are not looked at."""
    with reading(file):
        try:
            found = _entries(file, content, labels)
        except KeyError as error:
            raise InputError(f"an entry lacks {error}, which COCO JSON needs") from error
        listed = Counter(shapes.image for shapes in found)
        if not listed:
            raise InputError("it lists no images")
        if len(listed) < len(found):
            raise InputError(f"it lists {listed.most_common(1)[0][0]} twice; export it again")
    folders = {path.parent for path in listed}
    beside = {path for folder in folders for path in files_in(folder, *IMAGE_SUFFIXES)}
    if unlisted := beside - listed.keys():
        log.warning("left out %d images that %s does not list", len(unlisted), file)
    return found
