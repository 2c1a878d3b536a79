"""Finding the images below the folders that the user names."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from mfnet.errors import InputError
from mfnet.jobs.files import identity
from mfnet.jobs.journal import noted_outputs
from mfnet.media.folders import natural_order, some_names
from mfnet.media.images import IMAGE_SUFFIXES
from mfnet.progress import log

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".wmv", ".asf", ".flv", ".ogv", ".3gp"}
    | {".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".mxf", ".h264", ".h265", ".hevc", ".y4m"}
)


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def _walk(folder: Path, seen: set[object], masks: set[Path]) -> Iterator[Path]:
    """Images and videos. Links are followed, and a folder in `seen` is not entered. One that cannot
    be listed is yielded like an image, so that it fails its own job."""
    seen.add(identity(folder))
    try:
        paths = sorted((p for p in folder.iterdir() if p.name[0] != "."), key=natural_order)
        folders = dict.fromkeys(path for path in paths if path.is_dir())
    except OSError:
        yield folder
        return
    for path in paths:
        wanted = path.suffix.lower() in IMAGE_SUFFIXES or is_video(path)
        if wanted and path not in folders and path not in masks:
            yield path
    for path in sorted(folders, key=Path.is_symlink):  # a folder's own name before a link's
        if identity(path) not in seen:
            masks |= noted_outputs(path)
            yield from _walk(path, seen, masks)


def _images_below(folder: Path, output: Path | None) -> list[Path]:
    """A folder that holds nothing but our own outputs was named for their sake."""
    skipped = output and identity(output)
    files = list(_walk(folder, {skipped}, noted_outputs(folder)))
    files = files or list(_walk(folder, {skipped}, set()))
    images, videos = [p for p in files if not is_video(p)], list(filter(is_video, files))
    if videos and not images:
        raise InputError(f"{folder} holds videos and no images; give them to `mfnet video`")
    if not images:
        raise InputError(f"{folder} holds no images (.jpg, .png, .tif, .webp and the like)")
    if videos:
        log.warning("left out %s; give videos to `mfnet video`", some_names(videos))
    return images


def find_images(inputs: Sequence[Path], output: Path | None) -> dict[Path, Path]:
    """Each image, with the subfolder that holds it below its input.

    Hidden files, the `output` folder and the masks of earlier runs are left out.
    """
    found: dict[Path, Path] = {}
    for path in inputs:
        if not path.is_dir():
            found[path] = Path()
            continue
        for image in _images_below(path, output):
            found[image] = image.relative_to(path).parent
    return found
