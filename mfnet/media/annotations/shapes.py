"""One picture's annotations, and the mask that pycocotools draws of them."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from mfnet.errors import InputError
from mfnet.media.images import Size, Truth, check_size, orientation, reading

Polygon = NDArray[np.float64]  # N x 2: x and y as shares of the width and height
RunLengths = dict[str, Any]  # as COCO has them: `size` and `counts`
_OVERHANG = 1  # how many widths or heights a point may lie outside its picture
_ROUNDING = 0.02  # and how far it does where the object ends at the edge


def polygon(numbers: Sequence[Any], size: Size = (1, 1)) -> Polygon:
    """From x, y, x, y... in a picture of `size`."""
    flat = np.array(numbers, float).ravel()
    if len(flat) % 2:
        raise InputError(f"a polygon has {len(flat)} numbers, which are not pairs of x and y")
    points = flat.reshape(-1, 2) / size[::-1]
    if not (np.abs(points - 0.5) <= 0.5 + _OVERHANG).all():
        raise InputError(
            f"a polygon lies far outside its picture; x runs from 0 to {size[1]}, "
            f"and y from 0 to {size[0]}"
        )
    return points


def _decode(runs: RunLengths, size: Size) -> Truth:
    from pycocotools import mask as coco

    if tuple(runs["size"]) != size:
        raise InputError(f"a mask's height and width are {runs['size']}, not {list(size)}")
    whole = True
    if isinstance(runs["counts"], list):
        whole, runs = sum(runs["counts"]) == size[0] * size[1], coco.frPyObjects(runs, *size)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # NumPy 2's
        mask = coco.decode(runs)
    if not whole or np.count_nonzero(mask) != coco.area(runs):
        raise InputError("a mask's run lengths do not add up to its size; export it again")
    return np.asarray(mask > 0)


@dataclass(frozen=True, eq=False)
class Shapes:
    """Every class is the object, and a picture with no shapes is an empty scene."""

    image: Path
    source: Path  # the file that holds them; the picture itself if it has no label file
    polygons: Sequence[Polygon] = ()
    runs: Sequence[RunLengths] = ()
    size: Size | None = None  # of the picture that they were drawn on, if the file says
    has_boxes: bool = False  # whether an object has only a box, which leaves the mask unknown

    def _drawn(self, size: Size) -> Truth:
        from pycocotools import mask as coco

        check_size(*size[::-1])
        parts = list(self.runs)
        if outlines := [(points * size[::-1]).ravel().tolist() for points in self.polygons]:
            parts.append(coco.merge(coco.frPyObjects(outlines, *size)))
        mask = np.zeros(size, bool, order="F")  # as COCO's runs go
        for part in parts:
            mask |= _decode(part, size)
        return np.ascontiguousarray(mask)

    def truth(self) -> Truth:
        """Upright. Shapes are taken to be upright too, unless their size is the stored pixels'."""
        with reading(self.image), Image.open(self.image) as file:
            stored = file.height, file.width
            turn = 1 if file.format == "TIFF" else orientation(file)  # TIFF's decoders turn it
        upright = stored[::-1] if turn > 4 else stored
        with reading(f"the annotations of {self.image.name} in {self.source}"):
            mask = self._drawn(self.size or upright)
            if mask.shape == upright or mask.shape != stored:
                return mask
            if any(points.max() > 1 + _ROUNDING for points in self.polygons):
                raise InputError(
                    "they may be of the upright or the stored picture; "
                    "save it upright, with no EXIF orientation, and annotate that"
                )
        as_stored = Image.fromarray(mask.view(np.uint8))
        as_stored.getexif()[Tag.Orientation] = turn
        return np.asarray(ImageOps.exif_transpose(as_stored)) > 0
