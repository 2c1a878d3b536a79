"""A detections file that resumes, and that replaces nothing which is not ours.

Rows are appended as they come. A journal beside the file gets a digest of each row first, so after
any crash every whole row is known, with the input and the settings that it came from.
"""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from mfnet.errors import InputError
from mfnet.files import atomic_file
from mfnet.jobs.files import Job, is_stored
from mfnet.jobs.journal import JOURNAL, Entry, Journal, Origin
from mfnet.jobs.rows import format_of
from mfnet.runtime.records import Record

_DIGEST_CHARACTERS = 12


def _digest(row: bytes) -> str:
    return hashlib.blake2b(row, digest_size=_DIGEST_CHARACTERS // 2).hexdigest()


def _digests(entry: Entry) -> Iterable[str]:
    starts = range(0, len(entry.written), _DIGEST_CHARACTERS)
    return (entry.written[start : start + _DIGEST_CHARACTERS] for start in starts)


class DetectionsFile:
    """It ends with the rows of these `jobs` and no others, in their order.

    Making one raises if that would lose rows that cannot be made again. Nothing is written before
    `add` or `finish`.
    """

    def __init__(self, path: Path, jobs: Sequence[Job], settings: str, *, overwrite: bool) -> None:
        self._format, self._path = format_of(path), Path(os.path.realpath(path))
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a file; --detections takes the name of one")
        self._journal = Journal(self._path.with_name(f".{self._path.name}{JOURNAL}"), settings)
        self._jobs = {job.name: job for job in jobs}
        self._header = self._format.header(self._jobs)
        self._done: dict[str, bytes] = {}
        self._spans: dict[str, list[int]] = {}  # of each input's rows in the file
        self._size: int | None = None  # until the file is started
        self._open: tuple[Origin, list[str]] | None = None  # a job whose rows come in parts
        objections = self._take_stock()
        if objections and not overwrite:
            raise InputError(
                f"{path} {objections[0]}; choose another --detections, or pass --overwrite"
            )

    def _content(self) -> bytes:
        return self._path.read_bytes() if self._path.exists() else b""

    def _origin(self, job: Job) -> Origin:
        return self._journal.origin(job.name, job.source)

    def _take_stock(self) -> list[str]:
        """Finds what is done, and says why the other rows may not be dropped."""
        owners = {digest: entry for entry in self._journal for digest in _digests(entry)}
        rows: dict[str, list[bytes]] = defaultdict(list)
        objections, opening = [], self._format.opening
        for row in self._format.split(self._content()):
            if owner := owners.get(_digest(row)):
                rows[owner.name].append(row)
            elif not owners:
                return ["is not known to be ours"]
            elif self._format.is_whole(row) or not opening.startswith(row[: len(opening)]):
                objections.append("was changed after it was written")
        for name, own in rows.items():
            then = owners[_digest(own[-1])]
            if (job := self._jobs.get(name)) is None:
                objections.append(f"has rows for {then.source}, which is not among these inputs")
                continue
            now = self._journal.entry(self._origin(job), [job.mask, *map(_digest, own)])
            if then.finished == now.finished:
                self._done[name] = b"".join(own)
            elif other := self._journal.other_input(then, now):
                objections.append(other)
        return objections

    def is_done(self, job: Job) -> bool:
        return job.name in self._done

    def _rewrite(self, rows: dict[str, bytes]) -> None:
        self._spans, self._size = {}, len(self._header)
        for name in filter(rows.__contains__, self._jobs):
            self._spans[name] = [self._size, self._size + len(rows[name])]
            self._size += len(rows[name])
        content = b"".join([self._header, *(rows[name] for name in self._spans)])
        if not self._path.exists() or content != self._content():
            with atomic_file(self._path) as draft:
                draft.write_bytes(content)

    def _start(self) -> int:
        """Drops the rows that are out of date. Gives the file's size."""
        if self._size is None:
            self._rewrite(self._done)
            if not self._done:
                self._journal.clear()
        assert self._size is not None
        return self._size

    def add(self, job: Job, records: Iterable[Record], *, finished: bool) -> None:
        """A job's rows may come in parts, with no other job's between them."""
        start = self._start()
        rows = [row for record in records for row in self._format.rows(record)]
        if is_stored(
            job.source
        ):  # rows that cannot be made again stay unknown, so are not replaced
            self._note(job, list(map(_digest, rows)), finished)
        with self._path.open("ab") as file:
            self._size = start + file.write(b"".join(rows))
        self._spans.setdefault(job.name, [start, start])[1] = self._size

    def _note(self, job: Job, digests: list[str], finished: bool) -> None:
        if self._open is None or self._open[0].name != job.name:
            self._open = self._origin(job), []
        origin, so_far = self._open
        so_far += digests
        entry = self._journal.entry(origin, [job.mask, *so_far] if finished else [])
        last = "".join(digests or so_far[-1:])  # the last row's entry is the one that is asked
        self._journal.append(entry._replace(written=last), finished=finished)

    def finish(self) -> None:
        """Workers, and runs that resume, give their rows out of order."""
        self._start()
        if list(self._spans) != [name for name in self._jobs if name in self._spans]:
            content = self._content()
            if len(content) == self._size:  # or someone else has written to it
                self._rewrite({name: content[a:b] for name, (a, b) in self._spans.items()})
