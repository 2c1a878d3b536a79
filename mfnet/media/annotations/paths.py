"""Finding the files that an annotation file names, perhaps as they were on another machine."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from mfnet.media.images import IMAGE_SUFFIXES


def tails(name: str) -> Iterator[str]:
    """a/b/c, b/c and c, whichever way the slashes lean."""
    parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".", "..")]
    return ("/".join(parts[start:]) for start in range(len(parts)))


def composed(name: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def files_in(folder: Path, *suffixes: str) -> list[Path]:
    """Hidden files are left out."""
    paths = folder.iterdir() if folder.is_dir() else ()
    return sorted(p for p in paths if p.suffix.lower() in suffixes and p.name[0] != ".")


def pictures_under(folder: Path) -> Iterator[Path]:
    """To any depth, through links. Hidden files and folders are left out."""
    seen = set()
    for parent, children, _ in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(name for name in children if name[0] != ".")
        yield from files_in(Path(parent), *IMAGE_SUFFIXES)
