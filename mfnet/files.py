"""Writing files so that a reader sees the old content or the new, never a part."""

import hashlib
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_STEM_CHARACTERS = 50  # of up to four bytes, in a name of at most 255


def partial_name(path: Path, tag: str | None = None, *, hidden: bool = True) -> Path:
    """A sibling of `path`, with its suffix, for content that is not yet complete."""
    tag = tag or uuid.uuid4().hex[:12]
    stem = "" if hidden else path.stem[:_STEM_CHARACTERS]
    return path.with_name(f"{stem}.{tag}.partial{path.suffix}")


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a hidden sibling of `path`, with its suffix, that replaces it on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = partial_name(path)
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
