"""Video through a segmenter: decoding, inference and encoding overlap through bounded queues."""

import itertools
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Literal

import av

from mfnet.errors import InputError, MfnetError
from mfnet.jobs.files import Job, Outcome, Selection
from mfnet.jobs.recorder import Recorder
from mfnet.jobs.relay import Relay
from mfnet.media.render import Render
from mfnet.media.video.codecs import Encoding
from mfnet.media.video.container import reason
from mfnet.media.video.inputs import open_source
from mfnet.media.video.outputs import ContainerSink, RawSink
from mfnet.media.video.source import Picture, Sound, Source
from mfnet.progress import progress
from mfnet.runtime.records import Record
from mfnet.runtime.segmenter import Segmenter
from mfnet.runtime.temporal import Temporal

Output = Path | Literal["-"] | None  # a file, raw frames on stdout, or no pictures at all
Sink = RawSink | ContainerSink | None
_Item = Picture | Callable[[], None]  # a picture, or the writing of some sound


@dataclass(frozen=True)
class VideoOptions:
    render: Render = "overlay"
    preset: str = "veryfast"
    crf: int = 20
    rate: Fraction = Fraction(30)  # for sources that have none
    gpu: int | None = field(default=0, repr=False)  # for NVDEC and NVENC; None keeps to software
    temporal: Temporal = field(default="off", repr=False)
    selection: Selection | None = field(default=None, repr=False)  # None: no detections

    @property
    def settings(self) -> object:
        """For the journal, which holds a digest of its `repr`. If that changes for the same
        options, the videos that an earlier release finished are no longer known."""
        return self if self.temporal == "off" else (self, self.temporal)


@dataclass
class VideoResult:
    frames: int = 0
    dropped: int = 0
    gaps: int = 0
    interrupted: bool = False
    problem: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def complete(self) -> bool:
        return not (self.interrupted or self.problem)


class _Run:
    """One source into one output."""

    def __init__(
        self,
        source: Source,
        options: VideoOptions,
        stop: threading.Event,
        recorder: Recorder | None,
    ) -> None:
        self._source, self._options, self._stop, self._recorder = source, options, stop, recorder
        self._items = iter(source)
        self._relay: Relay | None = None
        self._halted = False
        self.result = VideoResult()

    def _stopped(self) -> bool:
        return self._halted or self._stop.is_set()

    def _until_first_picture(self) -> Iterator[Picture | Sound]:
        for item in self._items:
            yield item
            if isinstance(item, Picture):
                return

    def _open(self, output: Path | Literal["-"], first: Picture) -> RawSink | ContainerSink:
        options = self._options
        if output == "-":
            return RawSink(sys.stdout.buffer, first, options.render)
        output.parent.mkdir(parents=True, exist_ok=True)
        encoding = Encoding(options.preset, options.crf, options.gpu)
        return ContainerSink(output, self._source, first, options.render, encoding)

    def _prepared(self, items: Iterable[Picture | Sound], sink: Sink) -> Iterator[_Item]:
        for item in items:
            if isinstance(item, Picture):
                yield item
            elif sink and not self._stopped() and (write := sink.prepare(item)):
                yield write

    def _write(self, segmenter: Segmenter, items: Iterable[_Item], sink: Sink) -> None:
        waiting: deque[_Item] = deque()

        def frames() -> Iterator[object]:
            for item in items:
                waiting.append(item)
                if isinstance(item, Picture):
                    yield item.pixels

        lookahead = 0 if self._source.live else None
        temporal = self._options.temporal
        masks = segmenter.stream(frames(), temporal=temporal, lookahead=lookahead, lazy=True)
        with closing(masks), progress(None, "frames") as bar:
            for mask in masks:
                while not isinstance(item := waiting.popleft(), Picture):
                    item()
                if self._recorder:
                    time = float(item.pts * self._source.time_base)
                    self._recorder.add(self.result.frames, time, item, mask)
                if sink:
                    sink.picture(item, mask)
                self.result.frames += 1
                bar.update()
        for item in waiting:
            if not isinstance(item, Picture):
                item()

    def _halt(self) -> bool:
        """Whether the reader has ended. If not it is stuck in a read, which closing would crash."""
        self._halted = True
        self._source.interrupt()
        if self._relay:
            self._relay.thread.join(1)
        return not (self._relay and self._relay.thread.is_alive())

    def run(self, segmenter: Segmenter, output: Output) -> None:
        source, result = self._source, self.result
        # In a thread, like every read, so that a silent source cannot hold up an interrupt.
        self._relay = Relay(self._until_first_picture(), source, self._stopped)
        head = list(self._relay)
        if not head or not isinstance(head[-1], Picture):
            return
        with closing(self._open(output, head[-1])) if output else nullcontext() as sink:
            items = self._prepared(itertools.chain(head, self._items), sink)
            self._relay = Relay(items, source, self._stopped)
            try:
                self._write(segmenter, self._relay, sink)
            except MfnetError as error:  # what has been written is kept
                result.problem = f"stopped at frame {result.frames + 1}: {error}"
            finally:
                self._halt()
        result.dropped, result.gaps = self._relay.dropped, source.gaps
        codecs = (("decoded by", source.decoder), ("encoded by", sink and sink.encoder))
        used = ", ".join(f"{role} {name}" for role, name in codecs if name)
        result.notes = (*source.notes, used) if used else tuple(source.notes)

    def close(self) -> None:
        if self._halt():
            self._source.close()


def process_video(
    segmenter: Segmenter,
    source: Source,
    output: Output,
    options: VideoOptions,
    stop: threading.Event | None = None,
    recorder: Recorder | None = None,
) -> VideoResult:
    """Render `source` straight into `output`, and close it.

    Setting `stop` ends the job early. However it ends, a file plays, or is removed if it is empty.
    """
    stop = stop or threading.Event()
    with closing(_Run(source, options, stop, recorder)) as run:
        result = run.result
        try:
            run.run(segmenter, output)
        except av.FFmpegError as error:
            raise InputError(f"cannot write {output}: {reason(error)}") from error
        finally:
            if isinstance(output, Path) and not result.frames:
                output.unlink(missing_ok=True)
    result.interrupted, result.problem = stop.is_set(), result.problem or source.problem
    if not (result.frames or result.interrupted):
        raise InputError(result.problem or "no frame was read")
    return result


def video_files(
    segmenter: Segmenter,
    jobs: Iterable[Job],
    options: VideoOptions,
    stop: threading.Event | None = None,
) -> Iterator[Outcome]:
    """A bad video fails its own job only. `stop` ends the current one early, and the rest."""
    for job in jobs:
        records: list[Record] = []
        recorder = options.selection and Recorder(job, options.selection, records.append)
        try:
            source = open_source(str(job.source), rate=options.rate, gpu=options.gpu)
            result = process_video(segmenter, source, job.output, options, stop, recorder)
        except Exception as error:
            yield Outcome.of(job, error)
            continue
        interruption = result.interrupted and f"interrupted after {result.frames} frames"
        problem = interruption or result.problem
        outcome = Outcome.of(job, problem) if problem else Outcome(job)
        yield replace(outcome, notes=result.notes, records=records)
        if result.interrupted:
            return
