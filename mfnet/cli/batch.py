"""What `mfnet predict` and `mfnet video` share: running many inputs into a folder."""

from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from mfnet.progress import log, progress

if TYPE_CHECKING:
    from mfnet.jobs.batch import Outcomes
    from mfnet.jobs.cluster import Work
    from mfnet.jobs.files import Job

Device = Annotated[int | None, Option(help="Which GPU.")]
Threads = Annotated[int | None, Option(help="CPU threads for the engine. Default: all.")]
Ray = Annotated[bool, Option("--ray", help="Spread the inputs over Ray actors.")]
Address = Annotated[str | None, Option(help="A Ray cluster. Default: start a local one.")]
Actors = Annotated[int | None, Option(min=1, help="Default: one a GPU, or one to four cores.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace files in the output folder that are not ours.")
]


@dataclass(frozen=True)
class Workers:
    """Where the bundle runs."""

    bundle: Path
    device: int | None
    threads: int | None
    ray: bool
    address: str | None
    actors: int | None

    @property
    def on_ray(self) -> bool:
        return self.ray or bool(self.address)

    def outcomes(self, work: "Work", share: int, jobs: list["Job"]) -> "Outcomes":
        """On Ray, an actor takes `share` jobs at a time."""
        if self.on_ray:
            from mfnet.jobs.cluster import run_on_ray

            yield from run_on_ray(
                self.bundle,
                jobs,
                work,
                address=self.address,
                actors=self.actors,
                share=share,
                device=self.device,
                threads=self.threads,
            )
        else:
            from mfnet.runtime.segmenter import Segmenter

            with Segmenter(self.bundle, device=self.device, threads=self.threads) as segmenter:
                yield from work(segmenter, jobs)


def run_batch(
    workers: Workers,
    jobs: list["Job"],
    folder: Path,
    work: "Work",
    *,
    settings: object,
    share: int,
    overwrite: bool,
    keep_parts: bool = False,
) -> bool:
    """Whether every job is now done. Other `settings` would give other outputs."""
    from mfnet.bundle import Bundle
    from mfnet.jobs.batch import Batch

    recipe = repr([Bundle.open(workers.bundle).manifest.files, settings])
    batch = Batch(jobs, folder, recipe, overwrite=overwrite, keep_parts=keep_parts)
    written = failed = 0
    with closing(batch.run(partial(workers.outcomes, work, share))) as outcomes:
        for outcome in progress(outcomes, "files", len(batch.remaining)):
            for note in outcome.notes:
                log.info("%s: %s", outcome.job.source, note)
            if outcome.error:
                log.error("error: %s", outcome.error)
                failed += 1
            else:
                written += 1
    counts = {"already done": len(jobs) - len(batch.remaining), "failed": failed}
    rest = "".join(f", {count} {label}" for label, count in counts.items() if count)
    print(f"wrote {written} of {len(jobs)} to {folder}{rest}")
    return written == len(batch.remaining)
