"""mfnet predict and mfnet video"""

import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from mfnet.errors import InputError
from mfnet.progress import log, progress

if TYPE_CHECKING:
    from mfnet.jobs.cluster import Work
    from mfnet.jobs.files import Job, Outcome

Device = Annotated[int | None, Option(help="Which GPU.")]
Threads = Annotated[int | None, Option(help="CPU threads for the engine. Default: all.")]
Ray = Annotated[bool, Option("--ray", help="Spread the inputs over Ray actors.")]
Address = Annotated[str | None, Option(help="A Ray cluster. Default: start a local one.")]
Actors = Annotated[int | None, Option(min=1, help="Default: one a GPU, or one to four cores.")]
Preset = Literal["ultrafast", "superfast", "veryfast", "faster", "fast", "medium", "slow"]


@dataclass(frozen=True)
class _Where:
    bundle: Path
    device: int | None
    threads: int | None
    ray: bool
    address: str | None
    actors: int | None

    def outcomes(self, jobs: list["Job"], work: "Work", share: int) -> Iterator["Outcome"]:
        if jobs and (self.ray or self.address):
            from mfnet.jobs.cluster import run_on_ray

            yield from run_on_ray(
                self.bundle, jobs, work, address=self.address, actors=self.actors, share=share
            )
        elif jobs:
            from mfnet.runtime.segmenter import Segmenter

            with Segmenter(self.bundle, device=self.device, threads=self.threads) as segmenter:
                yield from work(segmenter, jobs)


def _run_jobs(where: _Where, jobs: list["Job"], work: "Work", settings: object, share: int) -> None:
    from mfnet.bundle import Bundle
    from mfnet.jobs.files import Journal

    folder, failed = jobs[0].output.parent, 0
    journal = Journal(folder, repr([Bundle.open(where.bundle).manifest.files, settings]))
    remaining = journal.remaining(jobs)
    for outcome in progress(where.outcomes(remaining, work, share), "files", len(remaining)):
        if outcome.error:
            log.error("error: %s", outcome.error)
            failed += 1
        else:
            journal.note(outcome.job)
    counts = {"already done": len(jobs) - len(remaining), "failed": failed}
    rest = "".join(f", {count} {label}" for label, count in counts.items() if count)
    print(f"wrote {len(remaining) - failed} of {len(jobs)} to {folder}{rest}")
    if failed:
        raise Exit(1)


def predict(
    bundle: Path,
    inputs: Annotated[list[Path], Argument(help="Images, or folders of them.")],
    output: Annotated[Path, Option("--output", "-o", help="The folder for the masks.")],
    device: Device = None,
    threads: Threads = None,
    ray: Ray = False,
    ray_address: Address = None,
    actors: Actors = None,
) -> None:
    """Write an 8-bit PNG mask for each image. Repeat the command to resume."""
    from mfnet.jobs.files import expand_images, plan_jobs, predict_files

    jobs = plan_jobs(expand_images(inputs), output, ".png")
    _run_jobs(
        _Where(bundle, device, threads, ray, ray_address, actors), jobs, predict_files, None, 16
    )


def _rate(text: str) -> Fraction:
    try:
        if 0 < (rate := Fraction(text).limit_denominator(1001)) <= 1000:
            return rate
    except (ValueError, ZeroDivisionError):
        pass
    raise InputError(f"--fps is {text}; give a rate up to 1000, such as 25 or 30000/1001")


def video(
    bundle: Path,
    inputs: Annotated[list[str], Argument(help="Files, frame folders, a camera, a URL, or -.")],
    output: Annotated[str, Option("--output", "-o", help="A file or -; for many, a folder.")],
    render: Annotated[
        Literal["overlay", "mask", "cutout"] | None, Option(help="Default: overlay; on -, mask.")
    ] = None,
    preset: Annotated[Preset, Option(help="x264's speed.")] = "veryfast",
    crf: Annotated[int, Option(min=0, max=51, help="Quality; lower is better.")] = 20,
    fps: Annotated[str, Option(help="For frame folders and raw frames.")] = "30",
    frame_size: Annotated[str | None, Option(help="Of raw rgb24 frames, as 1920x1080.")] = None,
    input_format: Annotated[str | None, Option(help="A camera's, e.g. avfoundation.")] = None,
    device: Device = None,
    threads: Threads = None,
    ray: Ray = False,
    ray_address: Address = None,
    actors: Actors = None,
) -> None:
    """Render each frame's mask, keeping timestamps and audio. Ctrl-C leaves a playable file."""
    from mfnet.jobs.files import plan_jobs
    from mfnet.jobs.video import VideoOptions, check_video_job, process_video, video_files
    from mfnet.media.video_in import open_source
    from mfnet.runtime.segmenter import Segmenter

    options = VideoOptions(
        render or ("mask" if output == "-" else "overlay"), preset, crf, _rate(fps)
    )
    path = None if output == "-" else Path(output)
    if len(inputs) > 1 or ray or ray_address or (path and path.is_dir()):
        if path is None or (path.suffix and not path.is_dir()):
            raise InputError("with several inputs or --ray, -o is a folder")
        suffix = ".mov" if options.render == "cutout" else ".mp4"
        where = _Where(bundle, device, threads, ray, ray_address, actors)
        jobs = plan_jobs(list(map(Path, inputs)), path, suffix)
        _run_jobs(where, jobs, partial(video_files, options=options), options, 1)
        return
    check_video_job(inputs[0], path, options.render)
    stop = threading.Event()
    with Segmenter(bundle, device=device, threads=threads) as segmenter:
        source = open_source(
            inputs[0], rate=options.rate, frame_size=frame_size, format=input_format
        )
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        result = process_video(segmenter, source, path, options, stop)
    dropped = f", dropped {result.dropped}" if source.live else ""
    log.info("wrote %d frames to %s%s", result.frames, path or "stdout", dropped)
    if result.interrupted:
        raise Exit(130)
    if result.problem:
        raise InputError(result.problem)
