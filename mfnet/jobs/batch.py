"""Many jobs into an output folder, a detections file or both, leaving out what is done."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from mfnet.errors import InputError
from mfnet.jobs.detections import DetectionsFile
from mfnet.jobs.files import Job, Outcome, Outcomes
from mfnet.jobs.folder import OutputFolder


class Batch:
    """Making one raises if a job would replace a file that it may not."""

    def __init__(
        self, jobs: Sequence[Job], folder: OutputFolder | None, detections: DetectionsFile | None
    ) -> None:
        self._folder, self._detections = folder, detections
        self.remaining: list[Job] = []
        self._drawn: set[Job] = set()  # those that need no output written
        for job in jobs:
            drawn = folder is None or folder.is_done(job)
            if drawn:
                self._drawn.add(job)
            if not drawn or (detections and not detections.is_done(job)):
                self.remaining.append(job)
        undrawn = [job for job in self.remaining if job not in self._drawn]
        refusals = [text for job in undrawn if folder and (text := folder.refusal(job))]
        if refusals:
            more = f" (and {len(refusals) - 1} more)" if len(refusals) > 1 else ""
            raise InputError(f"{refusals[0]}{more}; choose another -o, or pass --overwrite")

    def _drafted(self, job: Job) -> Job:
        """As a worker gets it."""
        if self._folder and job not in self._drawn:
            return replace(job, output=self._folder.draft(job))
        return replace(job, output=None)

    def _publish(self, outcome: Outcome) -> Outcome:
        job = outcome.job
        if self._folder and job not in self._drawn:
            try:
                outcome = self._folder.publish(outcome)
            except OSError as error:
                return Outcome.of(job, error)
        if self._detections and outcome.records and not self._detections.is_done(job):
            self._detections.add(job, outcome.records, finished=not outcome.error)
        return outcome

    def run(self, work: Callable[[list[Job]], Outcomes]) -> Outcomes:
        drafts = {self._drafted(job): job for job in self.remaining}
        try:
            if drafts:
                with closing(work(list(drafts))) as outcomes:
                    for outcome in outcomes:
                        yield self._publish(replace(outcome, job=drafts[outcome.job]))
            if self._detections:
                self._detections.finish()
        finally:
            for draft in drafts if self._folder and not self._folder.keep_parts else ():
                with suppress(OSError):
                    if draft.output:
                        draft.output.unlink()
