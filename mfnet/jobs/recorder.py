"""A video's detections, frame by frame."""

import os
from collections.abc import Callable
from pathlib import Path

from mfnet.jobs.cuts import Cuts
from mfnet.jobs.detections import DetectionsFile
from mfnet.jobs.files import Job, Selection, is_stored
from mfnet.jobs.tracking import Tracker
from mfnet.media.video.container import without_password
from mfnet.media.video.source import Picture
from mfnet.runtime.prediction import Prediction
from mfnet.runtime.records import Record, detections

_FRAMES_AT_ONCE = 30  # of a file, whose journal would otherwise be as long as its rows


def job_for(source: str, output: Path | None) -> Job:
    """A lone video is known by its file's name, or by its address without any secret."""
    is_address = "://" in source
    name = without_password(source) if is_address else Path(os.path.abspath(source)).name  # noqa: PTH100
    return Job(Path(source), output, name, output.name if output else None)


class RunningRows:
    """Puts a lone video's records in its file while it plays: a camera's, each at once."""

    def __init__(self, file: DetectionsFile, job: Job) -> None:
        self._file, self._job = file, job
        self._held: list[Record] = []
        self._most = _FRAMES_AT_ONCE if is_stored(job.source) else 1

    def add(self, record: Record) -> None:
        self._held.append(record)
        if len(self._held) == self._most:
            self.flush(finished=False)

    def flush(self, *, finished: bool) -> None:
        if self._held or finished:
            self._file.add(self._job, self._held, finished=finished)
        self._held = []


class Recorder:
    """Gives `keep` each frame's record."""

    def __init__(self, job: Job, selection: Selection, keep: Callable[[Record], None]) -> None:
        self._job, self._selection, self._keep = job, selection, keep
        self._tracker, self._cuts = Tracker(), Cuts()

    def add(self, frame: int, time: float, picture: Picture, prediction: Prediction) -> None:
        """Call it before anything is drawn on `picture`."""
        least_score, least_area = self._selection
        regions = prediction.regions(min_score=least_score, min_area_pixels=least_area)
        if not (regions or self._tracker.is_following):
            self._cuts.skip()
        elif self._cuts.is_cut(picture):
            self._tracker.forget()
        found = detections(regions, self._tracker.ids([region.box for region in regions], time))
        name, mask = self._job.name, self._job.mask
        self._keep(Record(source=name, frame=frame, time=round(time, 6), mask=mask, objects=found))
