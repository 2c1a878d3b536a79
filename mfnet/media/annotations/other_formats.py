"""Noticing annotations that cannot be read, so that their pictures do not pass for unlabelled."""

import re
from pathlib import Path
from typing import NoReturn

from mfnet.errors import InputError
from mfnet.media.annotations.paths import files_in

_SUFFIXES = ".json", ".jsonl", ".ndjson", ".xml", ".csv", ".tfrecord"
_NAME = re.compile(r"(_?annotations?|ann|labels?|_classes)(\..*)?", re.I)
_SIGNS = {
    b"<annotation>": "Pascal VOC XML",
    b"<annotations>": "CVAT XML",
    b'"shapes"': "LabelMe JSON",
    b'"shape_attributes"': "VIA JSON",
    b'"original_width"': "Label Studio's own JSON",
}
_HEAD_BYTES = 65_536
_FEW = 8  # of a folder's files of one kind are enough to know them by


def _known_as(path: Path) -> str | None:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return next((name for sign, name in _SIGNS.items() if sign in head), None)


def refuse(path: Path) -> NoReturn:
    raise InputError(
        f"{path} holds {_known_as(path) or 'another format'}, which is not read; "
        "export the labels as COCO JSON, YOLO polygons or mask images"
    )


def check_none_in(folder: Path, pictures: Path) -> None:
    """In a dataset's folder, or in its folder of `pictures`, which may be the same."""
    named = sorted(path for path in folder.iterdir() if _NAME.fullmatch(path.name))
    for place in dict.fromkeys([folder, pictures, *named]):
        for suffix in _SUFFIXES:
            for index, path in enumerate(files_in(place, suffix)):
                if (
                    place in named
                    or _NAME.fullmatch(path.stem)
                    or (index < _FEW and _known_as(path))
                ):
                    refuse(path)
