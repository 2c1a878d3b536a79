"""Many jobs into one folder, replacing nothing that is not ours.

Whoever does the work, here or on a cluster, writes drafts. Only this process gives them their
names, so one place holds the rule and one process writes the journal.
"""

import hashlib
import os
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from mfnet.errors import InputError
from mfnet.files import partial_name
from mfnet.jobs.files import Job, Outcome
from mfnet.jobs.journal import Journal

Outcomes = Generator[Outcome, None, None]


class Batch:
    """Making one raises if a job would replace a file that it may not.

    With `keep_parts`, what a failed or interrupted job has written is worth keeping.
    """

    def __init__(
        self, jobs: Sequence[Job], folder: Path, settings: str, *, overwrite: bool, keep_parts: bool
    ) -> None:
        self._overwrite, self._keep_parts = overwrite, keep_parts
        self._journal = Journal(folder, settings)
        self.remaining = [job for job in jobs if not self._journal.is_done(job)]
        refusals = [text for job in self.remaining if (text := self._refusal(job))]
        if refusals:
            more = f" (and {len(refusals) - 1} more)" if len(refusals) > 1 else ""
            raise InputError(f"{refusals[0]}{more}; choose another -o, or pass --overwrite")

    def _refusal(self, job: Job) -> str | None:
        objection = None if self._overwrite else self._journal.objection(job)
        return objection and f"{job.output} {objection}"

    def _draft(self, job: Job) -> Path:
        """The same each time, so that what a killed run left is written over by the next."""
        tag = hashlib.sha256(os.fsencode(job.source.absolute() / job.output.name)).hexdigest()[:12]
        return partial_name(job.output, tag, hidden=not self._keep_parts)

    def _publish(self, job: Job, outcome: Outcome) -> Outcome:
        draft, journal = self._draft(job), self._journal
        if outcome.error and not (self._keep_parts and draft.exists()):
            return outcome
        if outcome.error and os.path.lexists(job.output) and not journal.holds_a_part(job):
            kept = f"{job.output} is left as it was; what could be done is in {draft}"
            return replace(outcome, notes=(*outcome.notes, kept))
        if refusal := self._refusal(job):  # it appeared while we worked
            return Outcome.of(job, f"{refusal}, so it is left as it was")
        journal.note(job, draft, finished=not outcome.error)
        draft.replace(job.output)
        return outcome

    def run(self, work: Callable[[list[Job]], Outcomes]) -> Outcomes:
        drafts = {replace(job, output=self._draft(job)): job for job in self.remaining}
        if not drafts:
            return
        try:
            with closing(work(list(drafts))) as outcomes:
                for outcome in outcomes:
                    job = drafts[outcome.job]
                    try:
                        yield self._publish(job, replace(outcome, job=job))
                    except OSError as error:
                        yield Outcome.of(job, error)
        finally:
            for draft in () if self._keep_parts else drafts:
                with suppress(OSError):
                    draft.output.unlink()
