"""Which of a stream's frames the network runs on."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mfnet.media.images import Pixels
from mfnet.runtime.feed import Feed
from mfnet.runtime.frames import Frame, stream_handle
from mfnet.runtime.prediction import Prediction
from mfnet.runtime.reading import Answer
from mfnet.runtime.temporal import FILE_GAP, LIVE_GAP
from mfnet.runtime.temporal.carrying import Shot, Span
from mfnet.runtime.temporal.motion import Motion, OpticalFlow, flow_seconds, is_still, thumbnail

# In grey levels a frame, about what a running person leaves. More brings the next key frame sooner.
_UNEXPLAINED = 30
# In a still scene the gap doubles between these, so that the first mask's noise is averaged out.
_FIRST_STILL_GAP, STILL_GAP = 4, 32
_WORK_IN_FLOWS = 2  # the host's work on a frame that is not run, in units of its flow


@dataclass
class _SinceKey:
    key: Future[Prediction]
    still_gap: int
    frames: int = 0
    moved: bool = False
    unexplained: float = 0

    def add(self, motion: Motion | None) -> None:
        self.frames += 1
        if motion:
            self.moved = True
            self.unexplained += motion.unexplained()

    def is_due(self, gap: int) -> bool:
        if not self.moved:
            return self.frames >= self.still_gap
        return self.frames >= gap or self.unexplained > gap * _UNEXPLAINED


class KeyFrames:
    """One stream's schedule. At most `lookahead` frames are held for the next key frame."""

    _shot: Shot
    _since: _SinceKey
    _anchor: Pixels  # the thumbnail up to which motion has been accounted for

    def __init__(self, feed: Feed, *, every_frame: bool, lookahead: int) -> None:
        self._feed, self._every_frame, self._lookahead = feed, every_frame, lookahead
        self._gap = min(max(lookahead + 1, LIVE_GAP), FILE_GAP)
        self._flow = OpticalFlow()
        self._held: list[Motion | None] = []
        self._latest: Frame | None = None  # at the network's size, and ours to keep
        self._layout: object = None  # of the shot's frames

    def _answer(self, key: Future[Prediction], predict: Callable[[], Prediction]) -> Answer:
        return Answer(key, predict if self._feed.lazy else lambda: predict().mask())

    def _run(self, frame: Frame, still_gap: int = _FIRST_STILL_GAP) -> list[Answer]:
        """Make `frame`, which is the last of those held, a key frame."""
        motions, self._held = self._held, []
        key = self._feed.queue(replace(frame, lazy=True))
        span, self._since = Span(key, motions, self._anchor.shape[:2]), _SinceKey(key, still_gap)
        before = [partial(self._shot.between_keys, span, n) for n in range(len(motions) - 1)]
        return [self._answer(key, one) for one in (*before, partial(self._shot.at_key, span))]

    def _continue_shot(self, frame: Frame, small: Pixels, motion: Motion | None) -> list[Answer]:
        since = self._since
        since.add(motion)
        self._held.append(motion)
        if self._every_frame or since.is_due(self._gap):
            self._anchor = small
            longer = min(2 * since.still_gap, STILL_GAP)
            return self._run(frame, _FIRST_STILL_GAP if since.moved else longer)
        if motion:
            self._anchor = small
        if since.moved and len(self._held) <= self._lookahead:
            return []
        return [self._answer(since.key, partial(self._shot.from_past, self._held.pop(0)))]

    def _flow_pays(self) -> bool:
        return self._feed.batcher.seconds_a_frame > _WORK_IN_FLOWS * flow_seconds()

    def add(self, source: Any) -> list[Answer]:
        feed, pipeline = self._feed, self._feed.batcher.pipeline
        if not (self._every_frame or self._flow_pays()):
            return self.end() + feed.add(source)
        feed.batcher.check_open()
        frame = feed.checked(source)
        rgb = np.rot90(feed.batcher.shrunk(frame, stream_handle(feed.cuda_stream)), -frame.turns)
        small = thumbnail(rgb, frame.shape)
        kept = Frame(rgb, "rgb", rgb.shape[:2], turns=frame.turns)
        runnable = frame if pipeline.exact else kept
        same_shot, motion = self._layout == (frame.shape, frame.turns), None
        if same_shot and not is_still(self._anchor, small):
            motion = self._flow(self._anchor, small)
            same_shot = not motion.is_cut
        if same_shot:
            answers = self._continue_shot(runnable, small, motion)
        else:
            answers = self.end()
            self._shot, self._layout = Shot(frame.shape), (frame.shape, frame.turns)
            self._anchor, self._held = small, [None]
            answers += self._run(runnable)
        self._latest = kept
        return answers

    def end(self) -> list[Answer]:
        """Close the shot. If frames are waiting, the last of them is their key frame."""
        self._layout = None
        return self._run(self._latest) if self._held and self._latest else []
