"""mfnet video"""

import os
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from mfnet.cli.batch import Actors, Address, Device, Overwrite, Ray, Threads, Workers, run_batch
from mfnet.cli.process import INTERRUPTED, stop_on_signals
from mfnet.errors import InputError
from mfnet.files import partial_name
from mfnet.progress import log

if TYPE_CHECKING:
    from mfnet.jobs.video import VideoOptions
    from mfnet.media.video.source import Source

Preset = Literal["ultrafast", "superfast", "veryfast", "faster", "fast", "medium", "slow"]


def _rate(text: str) -> Fraction:
    try:
        if 0 < (rate := Fraction(text).limit_denominator(1001)) <= 1000:
            return rate
    except (ValueError, ZeroDivisionError):
        pass
    raise InputError(f"--fps is {text}; give a rate up to 1000, such as 25 or 30000/1001")


def _into_folder(
    workers: Workers, inputs: list[str], folder: Path, options: "VideoOptions", overwrite: bool
) -> None:
    from mfnet.jobs.files import plan_jobs
    from mfnet.jobs.video import video_files

    if any("://" in name or name == "-" for name in inputs):
        raise InputError("a URL or - is recorded alone, to a file, as in -o camera.mp4")
    suffix = ".mov" if options.render == "cutout" else ".mp4"
    jobs = plan_jobs({Path(name): Path() for name in inputs}, folder, suffix)
    stop = None if workers.on_ray else stop_on_signals()
    work = partial(video_files, options=options, stop=stop)
    done = run_batch(
        workers,
        jobs,
        folder,
        work,
        settings=options.settings,
        share=1,
        overwrite=overwrite,
        keep_parts=True,
    )
    if not done:
        raise Exit(INTERRUPTED if stop and stop.is_set() else 1)


def _into_file(
    workers: Workers, open_input: Callable[[], "Source"], path: Path | None, options: "VideoOptions"
) -> None:
    from mfnet.jobs.video import process_video
    from mfnet.runtime.segmenter import Segmenter

    # A file that is already there gives way only to a complete result.
    written = partial_name(path, hidden=False) if path and os.path.lexists(path) else path
    with Segmenter(workers.bundle, device=workers.device, threads=workers.threads) as segmenter:
        source = open_input()
        result = process_video(segmenter, source, written, options, stop_on_signals())
    if path and written and result.complete:
        written = written.replace(path)
    for note in result.notes:
        log.info("%s", note)
    lost = f", dropped {result.dropped}, gaps {result.gaps}" if source.live else ""
    kept = f"; {path} is left as it was" if written != path else ""
    log.info("wrote %d frames to %s%s%s", result.frames, written or "stdout", lost, kept)
    if result.interrupted:
        raise Exit(INTERRUPTED)
    if result.problem:
        raise InputError(result.problem)


def video(
    bundle: Path,
    inputs: Annotated[list[str], Argument(help="Files, frame folders, a camera, a URL, or -.")],
    output: Annotated[str, Option("--output", "-o", help="A file or -; for many, a folder.")],
    render: Annotated[
        Literal["overlay", "mask", "cutout"] | None, Option(help="Default: overlay; on -, mask.")
    ] = None,
    temporal: Annotated[
        Literal["off", "smooth", "fast"],
        Option(help="smooth removes flicker; fast also runs the network on key frames only."),
    ] = "off",
    preset: Annotated[Preset, Option(help="The H.264 encoder's speed.")] = "veryfast",
    crf: Annotated[int, Option(min=0, max=51, help="Quality; lower is better.")] = 20,
    codecs: Annotated[
        Literal["auto", "software"], Option(help="auto uses NVDEC and NVENC where they open.")
    ] = "auto",
    fps: Annotated[str, Option(help="For frame folders and raw frames.")] = "30",
    frame_size: Annotated[str | None, Option(help="Of raw rgb24 frames, as 1920x1080.")] = None,
    input_format: Annotated[str | None, Option(help="A camera's, e.g. avfoundation.")] = None,
    reconnect: Annotated[
        float, Option(min=0, help="Seconds to keep trying a live source that breaks off, or inf.")
    ] = 60,
    overwrite: Overwrite = False,
    device: Device = None,
    threads: Threads = None,
    ray: Ray = False,
    ray_address: Address = None,
    actors: Actors = None,
) -> None:
    """Render each frame's mask, keeping timestamps and audio. Ctrl-C leaves a playable file."""
    from mfnet.jobs.files import identity
    from mfnet.jobs.video import VideoOptions
    from mfnet.media.video.inputs import open_source
    from mfnet.media.video.outputs import check_output

    workers = Workers(bundle, device, threads, ray, ray_address, actors)
    # A Ray actor sees only its own card, as number 0.
    gpu = None if codecs == "software" else 0 if workers.on_ray else device or 0
    kind = render or ("mask" if output == "-" else "overlay")
    options = VideoOptions(kind, preset, crf, _rate(fps), gpu, temporal)
    path = None if output == "-" else Path(output)
    if len(inputs) > 1 or workers.on_ray or (path and path.is_dir()):
        if path is None or (path.suffix and not path.is_dir()):
            raise InputError("with several inputs or --ray, -o is a folder")
        _into_folder(workers, inputs, path, options, overwrite)
        return
    if path:
        check_output(path, kind)
        if path.exists() and identity(path) == identity(Path(inputs[0])):
            raise InputError(f"the output {path} is the input; choose another -o")
    open_input = partial(
        open_source,
        inputs[0],
        rate=options.rate,
        frame_size=frame_size,
        format=input_format,
        gpu=gpu,
        reconnect_seconds=reconnect,
    )
    _into_file(workers, open_input, path, options)
