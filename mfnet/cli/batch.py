"""What `mfnet predict` and `mfnet video` share: options, and running many inputs."""

from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mfnet.errors import InputError
from mfnet.progress import log, progress

if TYPE_CHECKING:
    from mfnet.jobs.cluster import Work
    from mfnet.jobs.detections import DetectionsFile
    from mfnet.jobs.files import Job, Outcomes, Selection
    from mfnet.jobs.folder import OutputFolder
    from mfnet.runtime.segmenter import Segmenter

BundleFolder = Annotated[Path, Argument(help="The folder that export-engine wrote.")]
Detections = Annotated[
    Path | None, Option(help="A .jsonl or .csv file for boxes, areas and scores. Default: none.")
]
MinScore = Annotated[
    float, Option(min=0, max=1, help="Leave out detections whose mean probability is lower.")
]
MinArea = Annotated[
    int | None,
    Option(min=1, help="Leave out detections of fewer pixels. Default: 0.01% of the picture."),
]
Device = Annotated[int | None, Option(help="Which GPU. Default: the first.")]
Threads = Annotated[int | None, Option(help="CPU threads for the engine. Default: all.")]
Ray = Annotated[bool, Option("--ray", help="Spread the inputs over Ray actors.")]
Address = Annotated[str | None, Option(help="A Ray cluster. Default: start a local one.")]
Actors = Annotated[
    int | None,
    Option(min=1, help="How many Ray actors. Default: one a GPU, or one for every four cores."),
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace outputs that are not ours, or were edited.")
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
    throughput: bool  # there is enough work at hand to keep a queue

    @property
    def on_ray(self) -> bool:
        return self.ray or bool(self.address)

    def segmenter(self) -> "Segmenter":
        from mfnet.runtime.segmenter import Segmenter

        return Segmenter(
            self.bundle, device=self.device, threads=self.threads, throughput=self.throughput
        )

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
            with self.segmenter() as segmenter:
                yield from work(segmenter, jobs)


@dataclass(frozen=True)
class Outputs:
    """Where the results go. Each has the settings that would give other results."""

    folder: Path | None
    folder_settings: object
    detections: Path | None
    detections_settings: object
    overwrite: bool
    keep_parts: bool = False

    def _recipe(self, bundle: Path, settings: object) -> str:
        from mfnet.bundle import Bundle

        return repr([Bundle.open(bundle).manifest.files, settings])

    def open_folder(self, bundle: Path) -> "OutputFolder | None":
        from mfnet.jobs.folder import OutputFolder

        if self.folder is None:
            return None
        recipe = self._recipe(bundle, self.folder_settings)
        return OutputFolder(
            self.folder, recipe, overwrite=self.overwrite, keep_parts=self.keep_parts
        )

    def open_detections(self, bundle: Path, jobs: list["Job"]) -> "DetectionsFile | None":
        from mfnet.jobs.detections import DetectionsFile

        if self.detections is None:
            return None
        recipe = self._recipe(bundle, self.detections_settings)
        return DetectionsFile(self.detections, jobs, recipe, overwrite=self.overwrite)


def selection_for(
    output: object, detections: Path | None, min_score: float, min_area: int | None
) -> "Selection | None":
    """None if no detections are wanted."""
    from mfnet.jobs.files import Selection

    if detections:
        return Selection(float(min_score), min_area)
    if output is None:
        raise InputError("there is nothing to write; give -o, --detections FILE.csv, or both")
    if min_score or min_area:
        raise InputError("--min-score and --min-area choose detections; add --detections FILE.csv")
    return None


def run_batch(
    workers: Workers, jobs: list["Job"], outputs: Outputs, work: "Work", *, share: int
) -> bool:
    """Whether every job is now done."""
    from mfnet.jobs.batch import Batch

    bundle = workers.bundle
    batch = Batch(jobs, outputs.open_folder(bundle), outputs.open_detections(bundle, jobs))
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
    pictures = jobs[0].output if len(jobs) == 1 else outputs.folder
    places = " and ".join(str(place) for place in (pictures, outputs.detections) if place)
    print(f"wrote {written} of {len(jobs)} to {places}{rest}")
    return written == len(batch.remaining)
