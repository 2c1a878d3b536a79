"""How near a run that writes only detections comes to what decoding and the engine allow."""

import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import av
import numpy as np

from mfnet.benchmarks import timing
from mfnet.jobs.batch import Batch
from mfnet.jobs.detections import DetectionsFile
from mfnet.jobs.files import Selection, plan_jobs
from mfnet.jobs.images import ImageOptions, decode, predict_files
from mfnet.jobs.recorder import Recorder, RunningRows, job_for
from mfnet.jobs.search import find_images
from mfnet.jobs.video import VideoOptions, process_video
from mfnet.media.video.inputs import open_source
from mfnet.processors import usable_cores
from mfnet.runtime.segmenter import Segmenter

_ENGINE_SECONDS = 1


def _decode_images(segmenter: Segmenter, folder: Path) -> int:
    with ThreadPoolExecutor(usable_cores()) as pool:
        paths = find_images([folder], None)
        return len(list(pool.map(lambda path: decode(segmenter, path)[1], paths)))


def _detect_images(segmenter: Segmenter, folder: Path, table: Path) -> int:
    jobs = plan_jobs(find_images([folder], None), None, "")
    batch = Batch(jobs, None, DetectionsFile(table, jobs, "", overwrite=False))
    work = partial(predict_files, segmenter, options=ImageOptions(selection=Selection()))
    return len(list(batch.run(work)))


def _decode_video(segmenter: Segmenter, clip: Path) -> int:
    with av.open(clip) as container:
        container.streams.video[0].codec_context.thread_type = "AUTO"
        return sum(1 for _ in container.decode(video=0))


def _detect_video(segmenter: Segmenter, clip: Path, table: Path) -> int:
    job = job_for(str(clip), None)
    rows = RunningRows(DetectionsFile(table, [job], "", overwrite=False), job)
    recorder, options = Recorder(job, Selection(), rows.add), VideoOptions(gpu=None)
    result = process_video(segmenter, open_source(str(clip)), None, options, recorder=recorder)
    rows.flush(finished=True)
    return result.frames


def _rate(run: Callable[[], int]) -> float:
    start = time.perf_counter()
    return run() / (time.perf_counter() - start)


def detection_rates(bundle: Path, source: Path, turns: int) -> dict[str, float]:
    """Pictures a second, as medians, for a folder of images or a video. The floor is the rate if
    decoding and the engine took turns on all cores, and nothing else took any time."""
    decode_all, detect = (
        (_decode_images, _detect_images) if source.is_dir() else (_decode_video, _detect_video)
    )
    found = []
    with tempfile.TemporaryDirectory() as scratch, Segmenter(bundle) as segmenter:
        noise = np.random.default_rng(0).integers(0, 256, (*segmenter.pipeline.size, 3), np.uint8)
        engine_trial = timing.engine_trial(segmenter, [noise])
        for turn in range(turns):
            decoding = _rate(partial(decode_all, segmenter, source))
            engine = engine_trial(_ENGINE_SECONDS)[0]
            running = _rate(partial(detect, segmenter, source, Path(scratch, f"{turn}.jsonl")))
            floor = 1 / (1 / decoding + 1 / engine)
            found.append((decoding, engine, floor, running, running / floor))
    names = "decoding_alone", "engine_alone", "floor", "running", "share_of_floor"
    return dict(zip(names, np.median(found, axis=0).round(3).tolist(), strict=True))
