"""A job is one input and its output. Many inputs get names that cannot collide."""

import os
import unicodedata
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mfnet.errors import InputError, MfnetError, first_line

if TYPE_CHECKING:
    from mfnet.runtime.records import Record


@dataclass(frozen=True)
class Job:
    source: Path
    output: Path | None  # None if only detections are wanted
    name: str = ""  # what a detections file calls the source
    mask: str | None = None  # and the output


class Selection(NamedTuple):
    """Which objects go into a detections file."""

    min_score: float = 0
    min_area_pixels: int | None = None


@dataclass(frozen=True)
class Outcome:
    job: Job
    error: str | None = None
    notes: tuple[str, ...] = ()
    records: Sequence["Record"] = ()

    @classmethod
    def of(cls, job: Job, cause: str | Exception, notes: tuple[str, ...] = ()) -> "Outcome":
        """With one line that names the input once."""
        if isinstance(cause, Exception) and not isinstance(cause, MfnetError | OSError):
            cause = f"{type(cause).__name__}: {first_line(cause)}"
        error = str(cause)
        return cls(job, error if str(job.source) in error else f"{job.source}: {error}", notes)


Outcomes = Generator[Outcome, None, None]


def identity(path: Path) -> tuple[int, int] | None:
    """The same for every name of one file. None if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def is_stored(source: Path | str) -> bool:
    """Whether it can be read again, unlike a camera, an address or a pipe."""
    return os.path.isfile(source) or os.path.isdir(source)  # noqa: PTH112, PTH113 (a long URL raises)


def _folded(path: Path) -> str:
    """As macOS and Windows compare names."""
    return unicodedata.normalize("NFC", str(path)).casefold()


def _named(sources: Mapping[Path, Path]) -> dict[Path, str]:
    """Each distinct input, with its path from the deepest folder that holds all that was asked
    for. With one folder, that is the folder itself."""
    for path in sources:
        if not os.path.lexists(path):
            raise InputError(f"there is no file or folder at {path}")
    distinct = {path.parent.resolve() / path.name: path for path in sources}.values()
    whole = {path: Path(os.path.abspath(path)) for path in distinct}  # noqa: PTH100
    root = os.path.commonpath({whole[path].parents[len(sources[path].parts)] for path in whole})
    return {path: whole[path].relative_to(root).as_posix() for path in whole}


def _output_names(sources: Mapping[Path, Path]) -> dict[Path, Path]:
    """An output is named by its input's stem; inputs that share one add their ending, then a
    number."""
    names = {path: subfolder / path.stem for path, subfolder in sources.items()}
    stems = Counter(map(_folded, names.values()))
    taken = {stem for stem, count in stems.items() if count == 1}
    repeats: Counter[Path] = Counter()
    for path, name in names.items():
        if stems[_folded(name)] > 1:
            name = whole = sources[path] / path.name
            while _folded(name) in taken:
                repeats[whole] += 1
                name = Path(f"{whole}-{repeats[whole] + 1}")
            taken.add(_folded(name))
            names[path] = name
    return names


def _sparing_inputs(jobs: list[Job]) -> list[Job]:
    inputs = {identity(job.source) for job in jobs} - {None}
    for job in jobs:
        if job.output and identity(job.output) in inputs:
            raise InputError(f"the output {job.output} would replace an input; choose another -o")
    return jobs


def plan_jobs(sources: Mapping[Path, Path], folder: Path | None, suffix: str) -> list[Job]:
    """`sources` gives each input's subfolder of `folder`. No output may replace an input."""
    names = _named(sources)
    if folder is None:
        return [Job(path, None, name) for path, name in names.items()]
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; -o takes a folder")
    stems = _output_names({path: sources[path] for path in names})
    masks = {path: stem.as_posix() + suffix for path, stem in stems.items()}
    return _sparing_inputs(
        [Job(path, folder / masks[path], name, masks[path]) for path, name in names.items()]
    )


def plan_one(source: Path, output: Path) -> list[Job]:
    """For an input whose output the user has named."""
    name = _named({source: Path()})[source]
    return _sparing_inputs([Job(source, output, name, output.name)])
