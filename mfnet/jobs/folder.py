"""An output folder, in which nothing is replaced that is not ours.

Whoever does the work, here or on a cluster, writes drafts. Only this process gives them their
names, so one place holds the rule and one process writes the journal.
"""

import hashlib
import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mfnet.files import partial_name
from mfnet.jobs.files import Job, Outcome
from mfnet.jobs.journal import JOURNAL, Entry, Journal, stamps


class OutputFolder:
    """With `keep_parts`, what a failed or interrupted job has written is worth keeping."""

    def __init__(self, path: Path, settings: str, *, overwrite: bool, keep_parts: bool) -> None:
        self._path, self._overwrite, self.keep_parts = path, overwrite, keep_parts
        self._journal = Journal(path / JOURNAL, settings)
        self._by_name: dict[str, list[Entry]] = defaultdict(list)
        for entry in self._journal:
            self._by_name[entry.name].append(entry)

    def _output(self, job: Job) -> Path:
        assert job.output, "every job in a folder has an output"
        return job.output

    def _entry(self, job: Job, file: Path) -> Entry:
        name = self._output(job).relative_to(self._path).as_posix()
        return self._journal.entry(self._journal.origin(name, job.source), stamps(file))

    def is_done(self, job: Job) -> bool:
        if not (output := self._output(job)).is_file():
            return False
        now = self._entry(job, output)
        found = [entry for entry in self._by_name[now.name] if entry.finished == now.finished]
        if found and not found[-1].written:  # a short line proves the file ours only while it fits
            with suppress(OSError):
                self._journal.append(now, finished=True)
            self._by_name[now.name].append(now)
        return bool(found)

    def _records(self, job: Job) -> tuple[Entry, list[Entry]]:
        """The job as it is now, and the lines that describe the file at its output."""
        now = self._entry(job, self._output(job))
        return now, [entry for entry in self._by_name[now.name] if entry.written == now.written]

    def refusal(self, job: Job) -> str | None:
        """Why the file at the job's output, if there is one, may not be replaced."""
        if self._overwrite or not os.path.lexists(self._output(job)):
            return None
        now, records = self._records(job)
        if records:
            objection = self._journal.other_input(records[-1], now)
        elif any(entry.written for entry in self._by_name[now.name]):
            objection = "was changed after it was written"
        else:
            objection = "is not known to be ours"
        return objection and f"{job.output} {objection}"

    def _holds_a_part(self, job: Job) -> bool:
        """Whether the job's output is our own unfinished result of the same input."""
        now, records = self._records(job)
        return any(not e.finished and (e.source, e.read) == (now.source, now.read) for e in records)

    def draft(self, job: Job) -> Path:
        """The same each time, so that what a killed run left is written over by the next."""
        output = self._output(job)
        tag = hashlib.sha256(os.fsencode(job.source.absolute() / output.name)).hexdigest()[:12]
        return partial_name(output, tag, hidden=not self.keep_parts)

    def publish(self, outcome: Outcome) -> Outcome:
        """Gives the job's draft its name."""
        job = outcome.job
        draft, output = self.draft(job), self._output(job)
        if outcome.error and not (self.keep_parts and draft.exists()):
            return outcome
        if outcome.error and os.path.lexists(output) and not self._holds_a_part(job):
            kept = f"{output} is left as it was; what could be done is in {draft}"
            return replace(outcome, notes=(*outcome.notes, kept))
        if refusal := self.refusal(job):  # it appeared while we worked
            return Outcome.of(job, f"{refusal}, so it is left as it was")
        self._journal.append(self._entry(job, draft), finished=not outcome.error)
        draft.replace(output)
        return outcome
