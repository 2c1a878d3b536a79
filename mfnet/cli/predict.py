"""mfnet predict"""

import warnings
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
from mfnet.errors import InputError

if TYPE_CHECKING:
    from mfnet.jobs.files import Job
    from mfnet.media.render import Render

TileSize = Annotated[
    int | None,
    Option(min=1, help="Use tiles of this side in pixels. Default: a sixth of the picture's."),
]

_QUEUE_FROM = 8  # pictures: one for each that a CPU engine may run at once


def _plan(
    inputs: list[Path], output: Path | None, render: "Render"
) -> tuple[list["Job"], Path | None]:
    """The jobs, and the folder that their outputs are in."""
    from mfnet.jobs.files import plan_jobs, plan_one
    from mfnet.jobs.search import find_images, is_video
    from mfnet.media.images import IMAGE_SUFFIXES
    from mfnet.media.photos import SUFFIXES

    if all(is_video(path) and not path.is_dir() for path in inputs):
        raise InputError(f"{inputs[0]} is a video; give it to `mfnet video`")
    suffixes = SUFFIXES[render]
    suffix = output.suffix.lower() if output and not output.is_dir() else ""
    if suffix in (".csv", ".jsonl", ".json"):
        raise InputError(f"-o {output} is for pictures; for a table, give --detections FILE.csv")
    if output is None or not (suffix in IMAGE_SUFFIXES or (suffix and is_video(output))):
        return plan_jobs(find_images(inputs, output), output, suffixes[0]), output
    if len(inputs) > 1 or inputs[0].is_dir():
        raise InputError(f"-o {output} names one file; for several images, name a folder")
    if suffix not in suffixes:
        raise InputError(f"cannot write the {render} to {output}; accepted: {', '.join(suffixes)}")
    return plan_one(inputs[0], output), output.parent


def predict(
    bundle: BundleFolder,
    inputs: Annotated[list[Path], Argument(help="Images, or folders to search for them.")],
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", help="A folder for pictures; for one image, a file. Default: none."
        ),
    ] = None,
    render: Annotated[
        Literal["mask", "overlay", "cutout"],
        Option(help="What -o gets: grey PNGs, outlined JPEGs, or transparent PNGs."),
    ] = "mask",
    detections: Detections = None,
    min_score: MinScore = 0,
    min_area: MinArea = None,
    tile: Annotated[
        bool, Option("--tile", help="Also run overlapping tiles, to find small objects. Slower.")
    ] = False,
    tile_size: TileSize = None,
    overwrite: Overwrite = False,
    device: Device = None,
    threads: Threads = None,
    ray: Ray = False,
    ray_address: Address = None,
    actors: Actors = None,
) -> None:
    """Write each image's mask, overlay or detections. Repeat the command to resume."""
    from mfnet.jobs.images import ImageOptions, predict_files

    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # our own limit is lower
    selection = selection_for(output, detections, min_score, min_area)
    if render != "mask" and output is None:
        raise InputError("--render chooses what -o gets; add -o")
    options = ImageOptions(render, tile_size or tile, selection)
    jobs, folder = _plan(inputs, output, render)
    queued = bool(options.tile) or len(jobs) >= _QUEUE_FROM
    workers = Workers(bundle, device, threads, ray, ray_address, actors, queued)
    outputs = Outputs(folder, options.settings, detections, (options.tile, selection), overwrite)
    work = partial(predict_files, options=options)
    if not run_batch(workers, jobs, outputs, work, share=1 if options.tile else 16):
        raise Exit(1)
