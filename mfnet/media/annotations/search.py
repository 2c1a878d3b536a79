"""From the file or folder that a user names to a dataset's annotated pictures."""

from pathlib import Path

from mfnet.errors import InputError
from mfnet.media.annotations import coco, other_formats, yolo
from mfnet.media.annotations.paths import files_in
from mfnet.media.annotations.shapes import Shapes
from mfnet.media.annotations.splits import Split, choose, split_named
from mfnet.media.images import IMAGE_SUFFIXES
from mfnet.progress import log

YAML = ".yaml", ".yml"


def _from_yaml(file: Path, labels: bool, wanted: Split | None) -> list[Shapes]:
    splits = yolo.splits(file)
    if not splits:
        return []
    parts = next(iter(splits.values()))
    if splits.keys() == {"test"} or any(others != parts for others in splits.values()):
        first = choose(file, {paths[0]: split_named(key) for key, paths in splits.items()}, wanted)
        parts = next(paths for paths in splits.values() if paths[0] == first)
    pictures = [
        picture
        for part in parts
        for picture in (yolo.pictures_of(part) if part.is_dir() else yolo.listed_pictures(part))
    ]
    return yolo.read(pictures, labels=labels) or (
        [] if labels else [Shapes(picture, picture) for picture in pictures]
    )


def _from_file(file: Path, labels: bool, split: Split | None) -> list[Shapes]:
    suffix = file.suffix.lower()
    if suffix == ".json" and (content := coco.load(file)):
        return coco.read(file, content, labels=labels)
    if suffix in YAML:
        found = _from_yaml(file, labels, split)
    elif suffix == ".txt":
        found = yolo.read(yolo.listed_pictures(file), labels=labels)
    elif suffix in IMAGE_SUFFIXES or suffix == ".zip":
        raise InputError(f"{file} is not a folder; name the dataset's folder, unpacked")
    else:
        other_formats.refuse(file)
    if not found:
        raise InputError(f"{file} leads to no pictures with YOLO labels; name their folder")
    return found


def split_folders(folder: Path) -> dict[Path, str | None]:
    """train/, valid/ and so on, in a folder or an images/ that has no pictures of its own."""
    for place in (folder, folder / "images"):
        if not place.is_dir() or files_in(place, *IMAGE_SUFFIXES):
            break
        if found := [p for p in sorted(place.iterdir()) if p.is_dir() and split_named(p.name)]:
            return {path: split_named(path.name) for path in found}
    return {}


def _from_folder(folder: Path, labels: bool, split: Split | None) -> list[Shapes]:
    contents = {file: x for file in coco.candidates(folder) if (x := coco.load(file))}
    if contents:
        files = {file: split_named(file.stem) for file in contents}
        file = choose(folder, files, split) if len(files) > 1 else next(iter(files))
        return coco.read(file, contents[file], labels=labels)
    for file in files_in(folder, *YAML):
        if found := _from_yaml(file, labels, split):
            return found
    return [] if split_folders(folder) else yolo.read(yolo.pictures_of(folder), labels=labels)


def find_annotated(path: Path, *, labels: bool = True, split: Split | None = None) -> list[Shapes]:
    """The pictures of a COCO or YOLO dataset, or nothing if the folder `path` is neither."""
    found = (_from_folder if path.is_dir() else _from_file)(path, labels, split)
    boxed = [shapes for shapes in found if shapes.has_boxes]
    usable = [shapes for shapes in found if not shapes.has_boxes]
    if boxed and not any(shapes.polygons or shapes.runs for shapes in usable):
        problem = f"{boxed[0].source} has boxes without outlines, which give no masks"
        if path.is_dir() and not boxed[0].source.resolve().is_relative_to(path.resolve()):
            log.warning("%s", problem)  # the pictures alone were asked for
            return []
        raise InputError(f"{problem}; export the labels as polygons, for segmentation")
    if boxed:
        log.warning(
            "left out %d of %d images, where an object has a box but no outline, as in %s",
            *(len(boxed), len(found), boxed[0].image),
        )
    return usable
