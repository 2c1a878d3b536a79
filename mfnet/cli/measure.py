"""python -m mfnet.cli.measure: the figures in docs/performance.md that `mfnet benchmark` lacks."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mfnet.cli.batch import BundleFolder
from mfnet.cli.main import application
from mfnet.cli.predict import TileSize
from mfnet.cli.process import run
from mfnet.errors import MfnetError
from mfnet.files import write_text


def video(
    bundle: Annotated[Path, Argument(help="The bundle to time.")],
    frames: Annotated[Path, Argument(help="A folder of frames to make the clips from.")],
    count: Annotated[int, Option(min=1, help="Frames in a clip.")] = 480,
    seconds: Annotated[float, Option(min=0.01, help="For the engine, and for `stream`.")] = 15,
    preset: Annotated[
        list[str] | None, Option(help="x264's; repeat it. Default: ultrafast and veryfast.")
    ] = None,
    turns: Annotated[int, Option(min=1, help="Of `mfnet video` and its floor.")] = 3,
    model: Annotated[
        str | None, Option(help="For the plain script. Default: what the bundle was made from.")
    ] = None,
    weights: Annotated[
        Path | None, Option(help="For a factory in --model. Default: the bundle's.")
    ] = None,
) -> None:
    """Streaming and `mfnet video` at 480p, 1080p and 4K, on clips made from a frame folder."""
    from mfnet.benchmarks.video import VideoPlan, video_figures

    presets = preset or ["ultrafast", "veryfast"]
    plan = VideoPlan(bundle, frames, count, seconds, presets, turns, model, weights)
    print(json.dumps(video_figures(plan), indent=2))


def photos(
    bundle: Annotated[Path, Argument(help="The bundle to time.")],
    pictures: Annotated[Path, Argument(help="A folder of pictures, which are used in turn.")],
    count: Annotated[int, Option(min=20, help="How many to time.")] = 120,
) -> None:
    """`mfnet predict` beside its engine alone, in pictures a second."""
    from mfnet.benchmarks.photos import photo_figures

    print(json.dumps(photo_figures(bundle, pictures, count)))


def soak(
    bundle: BundleFolder,
    frames: Annotated[int, Option(min=1, help="How many to send in all.")] = 20_000,
    threads: Annotated[int, Option(min=1, help="How many callers send them.")] = 8,
) -> None:
    """Check that masks match their frames, and that memory stays level, under load."""
    from mfnet.benchmarks.soak import soak as run_soak
    from mfnet.runtime.segmenter import Segmenter

    with Segmenter(bundle) as segmenter:
        print(json.dumps(found := run_soak(segmenter, frames, threads)))
    if found["wrong"] or not found["level"]:
        raise MfnetError("masks were mixed up, or memory grew")


def kernels(
    bundle: BundleFolder,
    calibration: Annotated[Path, Argument(help="Images, for a plain INT8 export.")],
) -> None:
    """Count a TensorRT-RTX bundle's kernels, and a plain export's."""
    from mfnet.benchmarks.kernels import kernel_counts

    print(json.dumps(kernel_counts(bundle, calibration)))


def empty_frames(
    data: Annotated[Path, Argument(help="A labelled dataset.")],
    checkpoint: Annotated[str, Option(help="A file, or a built-in name.")] = "mfnet-s",
    crops: Annotated[int, Option(min=1, help="Of each kind, from each picture.")] = 1,
) -> None:
    """Count the empty crops, object crops and whole pictures in which a model finds an object."""
    from mfnet.benchmarks.empty_frames import count_finds
    from mfnet.media.folders import find_samples
    from mfnet.models.checkpoint import load_model

    print(json.dumps(count_finds(load_model(checkpoint), find_samples(data), crops)))


def detections(
    bundle: BundleFolder,
    source: Annotated[Path, Argument(help="A folder of images, or a video.")],
    turns: Annotated[int, Option(min=1, help="How often to run it.")] = 3,
) -> None:
    """Compare a run that writes only detections with decoding and the engine alone."""
    from mfnet.benchmarks.detections import detection_rates

    print(json.dumps(detection_rates(bundle, source, turns)))


def tiles(
    bundle: BundleFolder,
    data: Annotated[Path, Argument(help="A labelled validation set, to take the objects from.")],
    scenes: Annotated[int, Option(min=1, help="How many, with eight objects each.")] = 8,
    seed: Annotated[int, Option(min=0, help="Chooses the scenes.")] = 0,
    tile_size: TileSize = None,
) -> None:
    """Score and time tiles on 12-megapixel scenes with small objects."""
    from mfnet.benchmarks.tiles import tile_figures

    print(json.dumps(tile_figures(bundle, data, scenes, seed, tile_size), indent=2))


def gpu_check(
    checkpoint: Annotated[Path | None, Option(help="To export. Default: mfnet-s.")] = None,
    images: Annotated[Path | None, Option(help="For parity. Default: generated scenes.")] = None,
    calibration: Annotated[Path | None, Option(help="For INT8. Default: generated scenes.")] = None,
    output: Annotated[Path, Option(help="The report to write.")] = Path("gpu-check.json"),
) -> None:
    """Test, export, benchmark and soak every GPU backend. Run it in the checkout."""
    from mfnet.benchmarks.gpu_check import Inputs, check

    inputs = Inputs(checkpoint, images, calibration)
    failed = check(inputs, lambda report: write_text(output, json.dumps(report, indent=2)))
    print(f"wrote {output}, which holds no picture, path or name of yours")
    if failed:
        raise MfnetError(f"these steps failed: {', '.join(failed)}")


if __name__ == "__main__":
    run(application(video, photos, detections, tiles, soak, kernels, empty_frames, gpu_check))
