"""Finding the images below the folders that the user names."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from mfnet.errors import InputError
from mfnet.jobs.files import identity
from mfnet.jobs.journal import noted_outputs
from mfnet.media.folders import natural_order
from mfnet.media.images import IMAGE_SUFFIXES


def _walk(folder: Path, seen: set[object], masks: set[Path]) -> Iterator[Path]:
    """Links are followed, and a folder in `seen` is not entered. One that cannot be listed is
    yielded like an image, so that it fails its own job."""
    seen.add(identity(folder))
    try:
        paths = sorted((p for p in folder.iterdir() if p.name[0] != "."), key=natural_order)
        folders = dict.fromkeys(path for path in paths if path.is_dir())
    except OSError:
        yield folder
        return
    for path in paths:
        if path.suffix.lower() in IMAGE_SUFFIXES and path not in folders and path not in masks:
            yield path
    for path in sorted(folders, key=Path.is_symlink):  # a folder's own name before a link's
        if identity(path) not in seen:
            masks |= noted_outputs(path)
            yield from _walk(path, seen, masks)


def find_images(inputs: Sequence[Path], output: Path) -> dict[Path, Path]:
    """Each image, with the subfolder that holds it below its input.

    Hidden files, the `output` folder and the masks of earlier runs are left out.
    """
    found: dict[Path, Path] = {}
    for path in inputs:
        if not path.is_dir():
            found[path] = Path()
            continue
        masks = noted_outputs(path) if identity(path) == identity(output) else set()
        images = list(_walk(path, {identity(output)}, masks))
        if not images:
            raise InputError(f"{path} holds no images (.jpg, .png, .tif, .webp and the like)")
        for image in images:
            found[image] = image.relative_to(path).parent
    return found
