"""The record, in an output folder, of which files we wrote there and from what."""

import hashlib
import json
import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mfnet.errors import InputError
from mfnet.jobs.files import Job
from mfnet.media.folders import list_images

JOURNAL = ".mfnet-done.jsonl"


class _Entry(NamedTuple):
    """One line, as a JSON array. Release 0.2.0 wrote the first two fields only."""

    name: str  # of the output, below the folder
    finished: str  # a digest of the settings, the input and the output; empty for a part
    written: str = ""  # the output's stamp
    source: str = ""
    read: str = ""  # the input's stamp
    inode: int = 0  # the input's


def _digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


def _stamps(path: Path) -> list[tuple[int, int]]:
    """The size and time of a file, or of each frame in a folder. Empty if it cannot be read."""
    try:
        statuses = [p.stat() for p in (list_images(path) if path.is_dir() else [path])]
    except (OSError, InputError):
        return []
    return [(status.st_size, status.st_mtime_ns) for status in statuses]


def _real(path: Path) -> Path:
    """As `resolve`, which raises for a link to itself."""
    return Path(os.path.realpath(path))


def _entries(folder: Path) -> list[_Entry]:
    entries = []
    with suppress(FileNotFoundError, NotADirectoryError):
        for line in (folder / JOURNAL).read_text("ascii", "replace").splitlines():
            with suppress(ValueError, TypeError):  # a line that a crash cut short
                entries.append(_Entry(*json.loads(line)))
    return entries


def noted_outputs(folder: Path) -> set[Path]:
    return {folder / entry.name for entry in _entries(folder)}


class Journal:
    """Lets a repeated command resume, and tells our own files from other people's."""

    def __init__(self, folder: Path, settings: str) -> None:
        self._folder, self._settings = folder, settings
        self._by_name: dict[str, list[_Entry]] = defaultdict(list)
        self._by_source_folder: dict[Path, list[_Entry]] = defaultdict(list)
        self._same_folder: dict[Path, bool] = {}
        self._appended = False
        for entry in _entries(folder):
            self._by_name[entry.name].append(entry)
            self._by_source_folder[Path(entry.source).parent].append(entry)

    def _entry(self, job: Job, file: Path) -> _Entry:
        source, read, written = _real(job.source), _stamps(job.source), _stamps(file)
        return _Entry(
            job.output.relative_to(self._folder).as_posix(),
            _digest([self._settings, source, read + written]),
            _digest(written),
            str(source),
            _digest(read),
            source.stat().st_ino if read else 0,
        )

    def note(self, job: Job, file: Path, *, finished: bool) -> None:
        """Call it before `file` is renamed to the job's output, so that no crash can leave a file
        of ours that we do not know."""
        entry = self._entry(job, file)
        path = self._folder / JOURNAL
        cut = not self._appended and path.exists() and not path.read_bytes().endswith(b"\n")
        with path.open("a", encoding="ascii") as lines:
            line = json.dumps(entry if finished else entry._replace(finished=""))
            lines.write(f"\n{line}\n" if cut else f"{line}\n")
        self._appended = True

    def is_done(self, job: Job) -> bool:
        if not job.output.is_file():
            return False
        now = self._entry(job, job.output)
        found = [entry for entry in self._by_name[now.name] if entry.finished == now.finished]
        if found and not found[-1].written:  # a short line proves the file ours only while it fits
            with suppress(OSError):
                self.note(job, job.output, finished=True)
        return bool(found)

    def _was_edited(self, then: _Entry, now: _Entry) -> bool:
        """Another card, mounted at the same path, has other pictures under the same names.
        An edit leaves the input's neighbours as they were or, if it has none, its inode."""
        folder = Path(then.source).parent
        neighbours = self._by_source_folder[folder]
        if all(entry.source == then.source for entry in neighbours):
            return then.inode == now.inode
        if folder not in self._same_folder:
            self._same_folder[folder] = any(
                entry.read == _digest(_stamps(Path(entry.source))) for entry in neighbours
            )
        return self._same_folder[folder]

    def _records(self, job: Job) -> tuple[_Entry, list[_Entry]]:
        """The job as it is now, and the lines that describe the file at its output."""
        now = self._entry(job, job.output)
        return now, [entry for entry in self._by_name[now.name] if entry.written == now.written]

    def objection(self, job: Job) -> str | None:
        """Why the file at the job's output, if there is one, is not ours to replace."""
        if not os.path.lexists(job.output):
            return None
        now, records = self._records(job)
        if not records:
            known = any(entry.written for entry in self._by_name[now.name])
            return "was changed after it was written" if known else "is not known to be ours"
        then = records[-1]
        if then.source != now.source:
            return f"was made from {then.source}"
        if then.read != now.read and not self._was_edited(then, now):
            return f"was made from an earlier {then.source}"
        return None

    def holds_a_part(self, job: Job) -> bool:
        """Whether the job's output is our own unfinished result of the same input."""
        now, records = self._records(job)
        return any(not e.finished and (e.source, e.read) == (now.source, now.read) for e in records)
