"""The video figures: streaming, start-up, and `mfnet video` beside its floor and a script."""

import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from PIL import Image

from mfnet.benchmarks import timing
from mfnet.benchmarks.eager import eager_model
from mfnet.benchmarks.footprint import footprint
from mfnet.benchmarks.programs import python_seconds
from mfnet.bundle import Bundle
from mfnet.jobs.video import VideoOptions, process_video
from mfnet.media.folders import list_images
from mfnet.media.images import Pixels, read_image
from mfnet.media.video.codecs import Encoding
from mfnet.media.video.inputs import open_source
from mfnet.models.predictor import Predictor
from mfnet.progress import log
from mfnet.runtime.segmenter import Segmenter
from mfnet.timing import Trial, in_turns

SIZES = {"480p": (854, 480), "1080p": (1920, 1080), "4K": (3840, 2160)}
_PLAIN_FRAMES = 16
_ENGINE_SECONDS = 1  # in each turn beside the floor


@dataclass(frozen=True)
class VideoPlan:
    bundle: Path
    frames: Path  # a folder of them, which the clips are made from
    count: int  # of a clip's frames
    seconds: float  # for the engine alone, and for `stream`
    presets: Sequence[str]
    turns: int  # of `mfnet video` and its floor
    model: str | None = None  # and `weights`: where the eager model is now
    weights: Path | None = None


def _write_clip(
    path: Path, frames: list[Pixels], count: int, process: Callable[[Pixels], Any] = np.asarray
) -> None:
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "ultrafast", "crf": "20"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        for index in range(count):
            frame = av.VideoFrame.from_ndarray(process(frames[index % len(frames)]), format="rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def _plain_rate(model: Predictor, clip: Path, output: Path) -> float:
    """Read, Pillow resize, eager model, overlay, write. Loading the model is not counted."""

    def overlay(rgb: Pixels) -> Pixels:
        alpha = Image.fromarray(model.mask(rgb) // 2)
        tint = Image.new("RGB", alpha.size, "magenta")
        return np.asarray(Image.composite(tint, Image.fromarray(rgb), alpha))

    overlay(np.zeros((64, 64, 3), np.uint8))
    start = time.perf_counter()
    with av.open(clip) as container:
        decoded = zip(range(_PLAIN_FRAMES), container.decode(video=0), strict=False)
        frames: list[Any] = [frame.to_ndarray(format="rgb24") for _, frame in decoded]
    _write_clip(output, frames, len(frames), overlay)
    return len(frames) / (time.perf_counter() - start)


def _transcode(clip: Path, output: Path, preset: str) -> None:
    """Decoding and encoding alone, with none of our code between them."""
    with av.open(clip) as source, av.open(output, "w") as container:
        decoded = source.streams.video[0].codec_context
        stream = container.add_stream("libx264", 30, Encoding(preset).options("libx264"))
        encoded = stream.codec_context
        encoded.height, encoded.width = decoded.height, decoded.width
        decoded.thread_type = encoded.thread_type = "AUTO"
        for frame in source.decode(video=0):
            frame.pict_type = av.video.frame.PictureType.NONE
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def _beside_the_floor(
    segmenter: Segmenter, engine: Trial, clip: Path, preset: str, plan: VideoPlan
) -> dict[str, float]:
    """The floor is the rate if software codecs and the engine took turns, and nothing else took
    any time. A GPU engine runs alongside the codecs, so it can pass the floor."""
    output, options = clip.with_stem("out"), VideoOptions(preset=preset, gpu=None)
    turns = []
    for _ in range(plan.turns):
        start = time.perf_counter()
        _transcode(clip, output, preset)
        middle = time.perf_counter()
        process_video(segmenter, open_source(str(clip)), output, options)
        rate, codecs = plan.count / (time.perf_counter() - middle), plan.count / (middle - start)
        floor = 1 / (1 / codecs + 1 / engine(_ENGINE_SECONDS)[0])
        turns.append((codecs, floor, rate, rate / floor))
    names = "codecs_alone", "floor", "running", "share_of_floor"
    return dict(zip(names, np.median(turns, axis=0).tolist(), strict=True))


def _size_figures(
    segmenter: Segmenter, model: Predictor, frames: list[Pixels], clip: Path, plan: VideoPlan
) -> dict[str, Any]:
    output, engine = clip.with_stem("out"), timing.engine_trial(segmenter, frames)
    stream = partial(timing.stream_rate, segmenter, frames)
    samples = in_turns({"engine": engine, "stream": stream}, plan.seconds)
    rates: dict[str, Any] = {key: float(np.median(values)) for key, values in samples.items()}
    _write_clip(clip, frames, plan.count)
    rates["plain_script"] = _plain_rate(model, clip, output)
    for preset in plan.presets:
        command = "-m", "mfnet", "video", plan.bundle, clip, "-o", output, "--preset", preset
        rates[preset] = plan.count / python_seconds(*command)
        rates[f"{preset}_floor"] = _beside_the_floor(segmenter, engine, clip, preset, plan)
    return rates


def video_figures(plan: VideoPlan) -> dict[str, Any]:
    """Rates are frames a second. A preset's own includes starting the program, and its
    `running` one does not."""
    model = eager_model(Bundle.open(plan.bundle), plan.model, plan.weights)
    originals = [read_image(path) for path in list_images(plan.frames)[: plan.count]]
    found: dict[str, Any] = {
        "python_and_import_seconds": python_seconds("-c", "import mfnet"),
        "first_mask_seconds": footprint("bundle", str(plan.bundle), None, None)["startup_seconds"],
    }
    with tempfile.TemporaryDirectory() as scratch, Segmenter(plan.bundle) as segmenter:
        for name, sides in SIZES.items():
            log.info("timing %s", name)
            frames = [cv2.resize(rgb, sides, interpolation=cv2.INTER_CUBIC) for rgb in originals]
            found[name] = _size_figures(segmenter, model, frames, Path(scratch, "clip.mp4"), plan)
    return found
