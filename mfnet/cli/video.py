"""mfnet video"""

import os
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from mfnet.cli.batch import (
    Actors,
    Address,
    BundleFolder,
    Detections,
    Device,
    MinArea,
    MinScore,
    Outputs,
    Overwrite,
    Ray,
    Threads,
    Workers,
    run_batch,
    selection_for,
)
from mfnet.cli.process import INTERRUPTED, stop_on_signals
from mfnet.errors import InputError
from mfnet.files import partial_name
from mfnet.progress import log

if TYPE_CHECKING:
    from mfnet.jobs.video import Output, VideoOptions
    from mfnet.media.video.source import Source

Preset = Literal["ultrafast", "superfast", "veryfast", "faster", "fast", "medium", "slow"]


def _rate(text: str) -> Fraction:
    try:
        if 0 < (rate := Fraction(text).limit_denominator(1001)) <= 1000:
            return rate
    except (ValueError, ZeroDivisionError):
        pass
    raise InputError(f"--fps is {text}; give a rate up to 1000, such as 25 or 30000/1001")


def _many(workers: Workers, inputs: list[str], outputs: Outputs, options: "VideoOptions") -> None:
    from mfnet.jobs.files import plan_jobs
    from mfnet.jobs.video import video_files

    if any("://" in name or name == "-" for name in inputs):
        raise InputError("a URL or - is recorded alone, to a file, as in -o camera.mp4")
    suffix = ".mov" if options.render == "cutout" else ".mp4"
    jobs = plan_jobs({Path(name): Path() for name in inputs}, outputs.folder, suffix)
    stop = None if workers.on_ray else stop_on_signals()
    work = partial(video_files, options=options, stop=stop)
    if not run_batch(workers, jobs, outputs, work, share=1):
        raise Exit(INTERRUPTED if stop and stop.is_set() else 1)


def _one(
    workers: Workers,
    name: str,
    open_input: Callable[[], "Source"],
    output: "Output",
    outputs: Outputs,
    options: "VideoOptions",
) -> None:
    from mfnet.jobs.recorder import Recorder, RunningRows, job_for
    from mfnet.jobs.video import process_video

    path = output if isinstance(output, Path) else None
    job = job_for(name, path)
    detections = outputs.open_detections(workers.bundle, [job])
    if detections and detections.is_done(job):
        detections.finish()
        if not output:
            log.info("%s is already done", outputs.detections)
            return
    rows = recorder = None
    if detections and options.selection and not detections.is_done(job):
        rows = RunningRows(detections, job)
        recorder = Recorder(job, options.selection, rows.add)
    # A file that is already there gives way only to a complete result.
    draft = partial_name(path, hidden=False) if path and os.path.lexists(path) else None
    with workers.segmenter() as segmenter:
        source, stop = open_input(), stop_on_signals()
        result = process_video(segmenter, source, draft or output, options, stop, recorder)
    if path and draft and result.complete:
        draft.replace(path)
        draft = None
    if rows:
        rows.flush(finished=result.complete)
    for note in result.notes:
        log.info("%s", note)
    pictures = "stdout" if output == "-" else draft or output
    places = " and ".join(str(place) for place in (pictures, outputs.detections) if place)
    lost = f", dropped {result.dropped}, gaps {result.gaps}" if source.live else ""
    kept = f"; {path} is left as it was" if draft else ""
    log.info("wrote %d frames to %s%s%s", result.frames, places, lost, kept)
    if result.interrupted:
        raise Exit(INTERRUPTED)
    if result.problem:
        raise InputError(result.problem)


def video(
    bundle: BundleFolder,
    inputs: Annotated[list[str], Argument(help="Files, frame folders, a camera, a URL, or -.")],
    output: Annotated[
        str | None,
        Option("--output", "-o", help="A video file, or -; for many, a folder. Default: none."),
    ] = None,
    render: Annotated[
        Literal["overlay", "mask", "cutout"] | None,
        Option(help="What -o shows. Default: overlay; on -, mask."),
    ] = None,
    detections: Detections = None,
    min_score: MinScore = 0,
    min_area: MinArea = None,
    temporal: Annotated[
        Literal["off", "smooth", "fast"],
        Option(help="smooth removes flicker; fast also runs the network on key frames only."),
    ] = "off",
    preset: Annotated[Preset, Option(help="The H.264 encoder's speed.")] = "veryfast",
    crf: Annotated[int, Option(min=0, max=51, help="Quality; lower is better.")] = 20,
    codecs: Annotated[
        Literal["auto", "software"], Option(help="auto uses NVDEC and NVENC where they open.")
    ] = "auto",
    fps: Annotated[str, Option(help="The frame rate of frame folders and raw frames.")] = "30",
    frame_size: Annotated[
        str | None,
        Option(help="The size of raw rgb24 frames on -, as 1920x1080. Default: none; - needs it."),
    ] = None,
    input_format: Annotated[
        str | None,
        Option(
            help="FFmpeg's name for a camera's format, as avfoundation. Default: from the input."
        ),
    ] = None,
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
    """Write a video's overlay, masks or tracked detections. Ctrl-C leaves a playable file."""
    from mfnet.jobs.files import identity, is_stored
    from mfnet.jobs.video import VideoOptions
    from mfnet.media.video.inputs import open_source
    from mfnet.media.video.outputs import check_output

    # A live source's frames come one by one, as do the key frames of a still scene.
    queued = all(map(is_stored, inputs)) and temporal != "fast"
    workers = Workers(bundle, device, threads, ray, ray_address, actors, queued)
    # A Ray actor sees only its own card, as number 0.
    gpu = None if codecs == "software" else 0 if workers.on_ray else device or 0
    kind = render or ("mask" if output == "-" else "overlay")
    selection = selection_for(output, detections, min_score, min_area)
    if render and output is None:
        raise InputError("--render chooses what -o shows; add -o")
    options = VideoOptions(kind, preset, crf, _rate(fps), gpu, temporal, selection)
    path = None if output in (None, "-") else Path(str(output))
    seen_as = temporal, options.rate, selection
    outputs = Outputs(path, options.settings, detections, seen_as, overwrite, keep_parts=True)
    if len(inputs) > 1 or workers.on_ray or (path and path.is_dir()):
        if output == "-" or (path and path.suffix and not path.is_dir()):
            raise InputError("with several inputs or --ray, -o is a folder")
        _many(workers, inputs, outputs, options)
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
    _one(workers, inputs[0], open_input, "-" if output == "-" else path, outputs, options)
