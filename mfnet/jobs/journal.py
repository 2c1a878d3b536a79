"""The record of what we wrote, and from what."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from mfnet.errors import InputError
from mfnet.media.folders import list_images

JOURNAL = ".mfnet-done.jsonl"


class Entry(NamedTuple):
    """One line, as a JSON array. Release 0.2.0 wrote the first two fields only."""

    name: str  # of the output below its folder, or of the input in a detections file
    finished: str  # a digest of the settings, the input and the output; empty for a part
    written: str = ""  # a digest of the output's stamp, or one of each row
    source: str = ""
    read: str = ""  # the input's stamp
    inode: int = 0  # the input's


def _digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


def stamps(path: Path) -> list[tuple[int, int]]:
    """The size and time of a file, or of each frame in a folder. Empty if it cannot be read."""
    try:
        statuses = [p.stat() for p in (list_images(path) if path.is_dir() else [path])]
    except (OSError, InputError):
        return []
    return [(status.st_size, status.st_mtime_ns) for status in statuses]


class Origin(NamedTuple):
    """An input as it is now."""

    name: str
    source: Path
    stamps: list[tuple[int, int]]
    inode: int


def _entries(path: Path) -> list[Entry]:
    entries = []
    with suppress(FileNotFoundError, NotADirectoryError):
        for line in path.read_text("ascii", "replace").splitlines():
            with suppress(ValueError, TypeError):  # a line that a crash cut short
                entries.append(Entry(*json.loads(line)))
    return entries


def noted_outputs(folder: Path) -> set[Path]:
    return {folder / entry.name for entry in _entries(folder / JOURNAL)}


class Journal:
    """Lets a repeated command resume, and tells our own work from other people's. It gives the
    entries that it had when it was opened."""

    def __init__(self, path: Path, settings: str) -> None:
        self._path, self._settings, self._entries = path, settings, _entries(path)
        self._by_source_folder: dict[Path, list[Entry]] = defaultdict(list)
        self._same_folder: dict[Path, bool] = {}
        self._real_folder = cache(os.path.realpath)  # which looks at every folder on the way
        self._appended = False
        for entry in self._entries:
            self._by_source_folder[Path(entry.source).parent].append(entry)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries)

    def origin(self, name: str, source: Path) -> Origin:
        if source.name in ("", "..") or os.path.islink(source):  # noqa: PTH114
            real = Path(os.path.realpath(source))  # `resolve` raises for a link to itself
        else:
            real = Path(self._real_folder(source.parent), source.name)
        read = stamps(source)
        return Origin(name, real, read, source.stat().st_ino if read else 0)

    def entry(self, origin: Origin, written: Sequence[object]) -> Entry:
        """`written` is whatever tells this output from another."""
        name, source, read, inode = origin
        finished = _digest([self._settings, source, [*read, *written]])
        return Entry(name, finished, _digest(written), str(source), _digest(read), inode)

    def append(self, entry: Entry, *, finished: bool) -> None:
        """Call it before the output is in place, so that no crash can leave one of ours that we
        do not know."""
        path = self._path
        cut = not self._appended and path.exists() and not path.read_bytes().endswith(b"\n")
        with path.open("ab") as lines:
            line = json.dumps(entry if finished else entry._replace(finished=""))
            lines.write((f"\n{line}\n" if cut else f"{line}\n").encode())
        self._appended = True

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)

    def _was_edited(self, then: Entry, now: Entry) -> bool:
        """Another card, mounted at the same path, has other pictures under the same names.
        An edit leaves the input's neighbours as they were or, if it has none, its inode."""
        folder = Path(then.source).parent
        neighbours = self._by_source_folder[folder]
        if all(entry.source == then.source for entry in neighbours):
            return then.inode == now.inode
        if folder not in self._same_folder:
            self._same_folder[folder] = any(
                entry.read == _digest(stamps(Path(entry.source))) for entry in neighbours
            )
        return self._same_folder[folder]

    def other_input(self, then: Entry, now: Entry) -> str | None:
        """Words for an output that was made from something else than the input is now."""
        if then.source != now.source:
            return f"was made from {then.source}"
        if then.read != now.read and not self._was_edited(then, now):
            return f"was made from an earlier {then.source}"
        return None
