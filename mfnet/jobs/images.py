"""Image files through a segmenter, with threads that decode and encode around it."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from mfnet.jobs.files import Job, Outcome, Outcomes, Selection
from mfnet.jobs.search import is_video
from mfnet.media.images import Pixels, Size, read_image, write_png
from mfnet.media.jpeg import read_reduced
from mfnet.media.photos import write_rendering
from mfnet.media.render import Render
from mfnet.runtime.prediction import Prediction
from mfnet.runtime.records import Record
from mfnet.runtime.segmenter import Segmenter

# An image takes about 10 bytes a pixel on its way through, so this is about 1 GB.
_PIXELS_AT_ONCE = 100_000_000
# A JPEG's own reduction is a box filter. At twice the network's size it hardly shows.
_OVERSAMPLING = 2


@dataclass(frozen=True)
class ImageOptions:
    render: Render = "mask"
    tile: bool | int = False
    selection: Selection | None = None  # None if no detections are wanted

    @property
    def settings(self) -> object:
        """For the journal. Earlier releases noted None for their masks."""
        return (self.render, self.tile) if self.render != "mask" or self.tile else None


MASKS = ImageOptions()


def _pixels(path: Path) -> int:
    """From the header. A file that has none fails later, in its own job."""
    try:
        with Image.open(path) as image:
            return image.width * image.height
    except Exception:
        return 0


def decode(segmenter: Segmenter, path: Path, *, whole: bool = False) -> tuple[Pixels, Size]:
    """No more pixels than the network needs, unless `whole`, and the picture's whole size."""
    if whole or segmenter.pipeline.exact:
        rgb = read_image(path)
        return rgb, rgb.shape[:2]
    return read_reduced(path, _OVERSAMPLING * max(segmenter.pipeline.size))


def _seen(
    segmenter: Segmenter, path: Path, options: ImageOptions
) -> tuple[Prediction, Pixels | None]:
    """The prediction at the picture's whole size, and the pixels if they are to be drawn on."""
    drawn = options.render != "mask"
    rgb, shape = decode(segmenter, path, whole=drawn or bool(options.tile))
    if options.tile:
        prediction = segmenter.predict(rgb, lazy=True, tile=options.tile)
    else:
        prediction = segmenter.submit(rgb, lazy=True).result()
    return Prediction(prediction.logits, shape), rgb if drawn else None


def _records(job: Job, prediction: Prediction, selection: Selection | None) -> list[Record]:
    if selection is None:
        return []
    score, area = selection
    return [prediction.record(job.name, mask=job.mask, min_score=score, min_area_pixels=area)]


def _predict(segmenter: Segmenter, job: Job, options: ImageOptions) -> Outcome:
    try:
        prediction, rgb = _seen(segmenter, job.source, options)
        if job.output and rgb is None:
            write_png(job.output, prediction.mask())
        elif job.output and rgb is not None:
            write_rendering(job.output, job.source, rgb, prediction.mask(), options.render)
        return Outcome(job, records=_records(job, prediction, options.selection))
    except Exception as error:
        hint = f"{job.source} is a video; give it to `mfnet video`"
        return Outcome.of(job, hint if is_video(job.source) else error)


def predict_files(
    segmenter: Segmenter, jobs: Iterable[Job], options: ImageOptions = MASKS
) -> Outcomes:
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
            ahead.append((pool.submit(_predict, segmenter, job, options), pixels))
        for outcome, _ in ahead:
            yield outcome.result()
