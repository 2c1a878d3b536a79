"""A picture's detections as plain data: one line of a detections file."""

from collections.abc import Iterable, Sequence
from typing import TypedDict

from mfnet.runtime.regions import Region


class Detection(TypedDict):
    id: int
    box: list[int]  # left, top, right, bottom
    area: int  # in pixels
    score: float  # the mean probability inside


class Record(TypedDict):
    source: str
    frame: int
    time: float  # in seconds
    mask: str | None  # the file that was written for the source
    objects: list[Detection]


def detections(regions: Sequence[Region], ids: Iterable[int] | None = None) -> list[Detection]:
    """Without `ids`, they are numbered from 1."""
    ids = range(1, len(regions) + 1) if ids is None else ids
    return [
        Detection(id=id, box=list(one.box), area=one.area_pixels, score=round(one.confidence, 4))
        for id, one in zip(ids, regions, strict=True)
    ]
