"""Many inputs to many outputs: safe names, resuming, and the work of one process."""

import hashlib
import json
import unicodedata
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from mfnet.errors import InputError, MfnetError
from mfnet.media.folders import list_images
from mfnet.media.images import read_image, write_png
from mfnet.runtime.segmenter import Segmenter

JOURNAL = ".mfnet-done.jsonl"


@dataclass(frozen=True)
class Job:
    source: Path
    output: Path


@dataclass(frozen=True)
class Outcome:
    job: Job
    error: str | None = None

    @classmethod
    def of(cls, job: Job, error: str | None) -> "Outcome":
        """With the input's name in the error, once."""
        return cls(
            job, f"{job.source}: {error}" if error and str(job.source) not in error else error
        )


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def expand_images(inputs: Sequence[Path]) -> list[Path]:
    return [image for path in inputs for image in (list_images(path) if path.is_dir() else [path])]


def _folded(name: str) -> str:
    """As macOS and Windows compare names."""
    return unicodedata.normalize("NFC", name).casefold()


def plan_jobs(sources: Sequence[Path], folder: Path, suffix: str) -> list[Job]:
    """An output is named by its input's stem; inputs that share one add their ending, then a
    number. No output may replace an input."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; -o takes a folder")
    for path in sources:
        if not path.exists():
            raise InputError(f"there is no file or folder at {path}")
    distinct = list({path.parent.resolve() / path.name: path for path in sources}.values())
    stems, inputs = Counter(_folded(path.stem) for path in distinct), set(map(_identity, distinct))
    taken, jobs = {stem for stem, count in stems.items() if count == 1}, []
    repeats: Counter[str] = Counter()
    for path in distinct:
        name = path.stem
        if stems[_folded(name)] > 1:
            name = path.name
            while _folded(name) in taken:
                repeats[path.name] += 1
                name = f"{path.name}-{repeats[path.name] + 1}"
            taken.add(_folded(name))
        output = folder / f"{name}{suffix}"
        if output.exists() and _identity(output) in inputs:
            raise InputError(f"the output {output} would replace an input; choose another -o")
        jobs.append(Job(path, output))
    return jobs


class Journal:
    """Notes each finished output with what it was made from, so a repeated command resumes,
    while another bundle, another setting or an edited file is done again."""

    def __init__(self, folder: Path, settings: str) -> None:
        self._path, self._settings = folder / JOURNAL, settings
        self._done = set(self._path.read_text("ascii").splitlines() if self._path.exists() else ())

    def _entry(self, job: Job) -> str:
        sources = list_images(job.source) if job.source.is_dir() else [job.source]
        stamps = [path.stat() for path in (*sources, job.output)]
        facts = repr(
            [self._settings, job.source.resolve(), [(s.st_size, s.st_mtime_ns) for s in stamps]]
        )
        return json.dumps([job.output.name, hashlib.sha256(facts.encode()).hexdigest()[:24]])

    def remaining(self, jobs: Iterable[Job]) -> list[Job]:
        return [j for j in jobs if not (j.output.exists() and self._entry(j) in self._done)]

    def note(self, job: Job) -> None:
        with self._path.open("a", encoding="ascii") as file:
            file.write(self._entry(job) + "\n")


def predict_files(segmenter: Segmenter, jobs: Iterable[Job]) -> Iterator[Outcome]:
    """Threads decode and encode around the segmenter. A bad image fails its own job only."""

    def work(job: Job) -> Outcome:
        try:
            write_png(job.output, segmenter.submit(read_image(job.source)).result())
        except MfnetError as error:
            return Outcome.of(job, str(error))
        return Outcome(job)

    ahead: deque[Future[Outcome]] = deque()
    with ThreadPoolExecutor(segmenter.max_pending) as pool:
        for job in jobs:
            ahead.append(pool.submit(work, job))
            if len(ahead) > 2 * segmenter.max_pending:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
