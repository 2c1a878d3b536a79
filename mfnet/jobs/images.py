"""Image files through a segmenter, with threads that decode and encode around it."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from PIL import Image

from mfnet.jobs.files import Job, Outcome
from mfnet.media.images import Size, read_image, write_png
from mfnet.media.jpeg import read_reduced
from mfnet.runtime.segmenter import Segmenter

# An image takes about 10 bytes a pixel on its way through, so this is about 1 GB.
_PIXELS_AT_ONCE = 100_000_000
# A JPEG's own reduction is a box filter. At twice the network's size it hardly shows.
_OVERSAMPLING = 2


def _pixels(path: Path) -> int:
    """From the header. A file that has none fails later, in its own job."""
    try:
        with Image.open(path) as image:
            return image.width * image.height
    except Exception:
        return 0


def _submit(segmenter: Segmenter, path: Path) -> tuple[Future[Any], Size | None]:
    """The decoded pixels are freed on return, before the mask takes their place."""
    pipeline = segmenter.pipeline
    if pipeline.exact:
        return segmenter.submit(read_image(path), lazy=True), None
    rgb, shape = read_reduced(path, _OVERSAMPLING * max(pipeline.size))
    return segmenter.submit(rgb, lazy=True), shape


def _predict(segmenter: Segmenter, job: Job) -> Outcome:
    try:
        prediction, shape = _submit(segmenter, job.source)
        write_png(job.output, prediction.result().mask(shape))
    except Exception as error:
        return Outcome.of(job, error)
    return Outcome(job)


def predict_files(segmenter: Segmenter, jobs: Iterable[Job]) -> Iterator[Outcome]:
    """A bad image fails its own job only."""
    ahead: deque[tuple[Future[Outcome], int]] = deque()
    held = 0
    with ThreadPoolExecutor(segmenter.max_pending) as pool:
        for job in jobs:
            pixels = _pixels(job.source)
            held += pixels
            while ahead and (held > _PIXELS_AT_ONCE or len(ahead) >= 2 * segmenter.max_pending):
                outcome, freed = ahead.popleft()
                held -= freed
                yield outcome.result()
            ahead.append((pool.submit(_predict, segmenter, job), pixels))
        for outcome, _ in ahead:
            yield outcome.result()
