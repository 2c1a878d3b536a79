"""A job is one input and its output. Many inputs get names that cannot collide."""

import os
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mfnet.errors import InputError, MfnetError, first_line


@dataclass(frozen=True)
class Job:
    source: Path
    output: Path


@dataclass(frozen=True)
class Outcome:
    job: Job
    error: str | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, job: Job, cause: str | Exception, notes: tuple[str, ...] = ()) -> "Outcome":
        """With one line that names the input once."""
        if isinstance(cause, Exception) and not isinstance(cause, MfnetError | OSError):
            cause = f"{type(cause).__name__}: {first_line(cause)}"
        error = str(cause)
        return cls(job, error if str(job.source) in error else f"{job.source}: {error}", notes)


def identity(path: Path) -> tuple[int, int] | None:
    """The same for every name of one file. None if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _folded(path: Path) -> str:
    """As macOS and Windows compare names."""
    return unicodedata.normalize("NFC", str(path)).casefold()


def plan_jobs(sources: Mapping[Path, Path], folder: Path, suffix: str) -> list[Job]:
    """`sources` gives each input's subfolder of `folder`. An output is named by its input's stem;
    inputs that share one add their ending, then a number. No output may replace an input."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; -o takes a folder")
    for path in sources:
        if not os.path.lexists(path):
            raise InputError(f"there is no file or folder at {path}")
    distinct = list({path.parent.resolve() / path.name: path for path in sources}.values())
    stems = Counter(_folded(sources[path] / path.stem) for path in distinct)
    inputs = set(map(identity, distinct)) - {None}
    taken, jobs = {stem for stem, count in stems.items() if count == 1}, []
    repeats: Counter[Path] = Counter()
    for path in distinct:
        name = sources[path] / path.stem
        if stems[_folded(name)] > 1:
            name = whole = sources[path] / path.name
            while _folded(name) in taken:
                repeats[whole] += 1
                name = Path(f"{whole}-{repeats[whole] + 1}")
            taken.add(_folded(name))
        output = folder / f"{name}{suffix}"
        if identity(output) in inputs:
            raise InputError(f"the output {output} would replace an input; choose another -o")
        jobs.append(Job(path, output))
    return jobs
