"""Video through a segmenter: decoding, inference and encoding overlap through bounded queues."""

import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import av

from mfnet.errors import InputError, MfnetError, first_line
from mfnet.files import atomic_file
from mfnet.jobs.files import Job, Outcome
from mfnet.media.render import Render, render
from mfnet.media.video_in import Picture, Source, open_source
from mfnet.media.video_out import ContainerSink, RawSink, check_output
from mfnet.progress import progress
from mfnet.runtime.segmenter import Segmenter

_DECODED_AHEAD = 2


@dataclass(frozen=True)
class VideoOptions:
    render: Render = "overlay"
    preset: str = "veryfast"
    crf: int = 20
    rate: Fraction = Fraction(30)  # for sources that have none


@dataclass(frozen=True)
class VideoResult:
    frames: int
    dropped: int
    interrupted: bool
    problem: str | None


class _Relay:
    """Runs an iterator in its own thread, at most `room` pictures ahead of its reader.

    When it is full, it waits, or with `drop` loses its oldest picture. Audio is never lost.
    """

    def __init__(
        self, items: Iterator[Any], room: int, stop: threading.Event, *, drop: bool
    ) -> None:
        self._items, self._room, self._stop, self._drop = items, room, stop, drop
        self._queue: deque[Any] = deque()
        self._changed = threading.Condition()
        self._ended, self._error, self.dropped = False, None, 0
        self.thread = threading.Thread(target=self._fill, name="mfnet-video", daemon=True)
        self.thread.start()

    def _put(self, item: Any) -> None:
        with self._changed:
            while len(pictures := [x for x in self._queue if isinstance(x, tuple)]) >= self._room:
                if not isinstance(item, tuple) or self._stop.is_set():
                    break
                if self._drop:
                    self._queue = deque(x for x in self._queue if x is not pictures[0])
                    self.dropped += 1
                else:
                    self._changed.wait(0.1)
            self._queue.append(item)
            self._changed.notify_all()

    def _fill(self) -> None:
        try:
            for item in self._items:
                self._put(item)
                if self._stop.is_set():
                    break
        except Exception as error:
            self._error = error  # type: ignore[assignment]
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def __iter__(self) -> Iterator[Any]:
        while not self._stop.is_set():
            with self._changed:
                if not self._changed.wait_for(lambda: self._queue or self._ended, 0.1):
                    continue
                if not self._queue:
                    break
                item = self._queue.popleft()
                self._changed.notify_all()
            yield item
        if self._error:
            raise self._error


def check_video_job(source: str, output: Path | None, kind: Render) -> None:
    if output is not None:
        check_output(output, kind)
        if output.exists() and Path(source).exists() and output.samefile(source):
            raise InputError(f"the output {output} is the input; choose another -o")


def process_video(
    segmenter: Segmenter,
    source: Source,
    output: Path | None,
    options: VideoOptions,
    stop: threading.Event | None = None,
) -> VideoResult:
    """Render `source` to `output` (None: raw frames on stdout), and close it.

    Setting `stop` ends the job early, with a playable file.
    """
    stop, frames = stop or threading.Event(), 0
    # A picture travels as a tuple: alone once decoded, then with the future of its mask.
    items = ((item,) if isinstance(item, Picture) else item for item in source)
    decoded = _Relay(items, _DECODED_AHEAD, stop, drop=source.live)
    queued = (
        (*item, segmenter.submit(item[0].rgb)) if isinstance(item, tuple) else item
        for item in decoded
    )
    submitted = _Relay(queued, segmenter.max_pending, stop, drop=False)
    try:
        with ExitStack() as stack:
            sink: RawSink | ContainerSink = RawSink(sys.stdout.buffer)
            if output is not None:
                draft = stack.enter_context(atomic_file(output))
                sink = ContainerSink(draft, source, options.render, options.preset, options.crf)
            bar = stack.enter_context(progress(None, "frames"))
            stack.enter_context(closing(sink))
            for item in submitted:
                if isinstance(item, tuple):
                    picture, mask = item
                    if error := mask.exception():  # what has been written is kept
                        source.problem = f"stopped at frame {frames + 1}: {error}"
                        break
                    sink.picture(render(picture.rgb, mask.result(), options.render), picture)
                    frames += 1
                    bar.update()
                else:
                    sink.audio(item)
            if not frames:
                raise InputError(source.problem or "no frame was read")
            return VideoResult(frames, decoded.dropped, stop.is_set(), source.problem)
    except av.FFmpegError as error:
        raise InputError(f"cannot write {output}: {first_line(error)}") from error
    finally:
        if submitted.thread.is_alive():
            stop.set()
        submitted.thread.join()
        decoded.thread.join(1)
        if not decoded.thread.is_alive():  # else it is stuck in a read, which closing would crash
            source.close()


def video_files(
    segmenter: Segmenter, jobs: Iterable[Job], options: VideoOptions
) -> Iterator[Outcome]:
    """A bad video fails its own job only."""
    for job in jobs:
        try:
            source = open_source(str(job.source), rate=options.rate)
            problem = process_video(segmenter, source, job.output, options).problem
        except MfnetError as error:
            problem = str(error)
        yield Outcome.of(job, problem)
