"""Each frame's logits, from the key frames before it and, where there is one, after it."""

from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property

from mfnet.media.images import Size
from mfnet.runtime.prediction import Prediction
from mfnet.runtime.temporal.estimates import Estimate
from mfnet.runtime.temporal.motion import Motion


@dataclass
class Span:
    """A key frame, and the motion into each of the frames that waited for it, its own last."""

    key: Future[Prediction]
    motions: list[Motion | None]
    thumbnail: Size

    @cached_property
    def backwards(self) -> list[Estimate]:
        """The key frame's logits, carried back to each frame."""
        found = [Estimate.of_network(self.key.result().logits, self.thumbnail)]
        for motion in reversed(self.motions[1:]):
            found.append(found[-1].carried(motion and motion.reversed()))
        return found[::-1]


class Shot:
    """The frames between two cuts. Its methods are called once a frame, in order."""

    def __init__(self, shape: Size) -> None:
        self._shape = shape
        self._past: Estimate | None = None

    def _prediction(self, estimate: Estimate) -> Prediction:
        estimate.logits.flags.writeable = False  # later frames are made from them
        return Prediction(estimate.logits, self._shape)

    def _advance(self, motion: Motion | None) -> Estimate:
        assert self._past is not None, "a shot starts with a key frame"
        self._past = self._past.carried(motion)
        return self._past

    def from_past(self, motion: Motion | None) -> Prediction:
        return self._prediction(self._advance(motion))

    def between_keys(self, span: Span, index: int) -> Prediction:
        past = self._advance(span.motions[index])
        if span.key.exception():  # the key frame's own answer will report it
            return self._prediction(past)
        return self._prediction(past.merged(span.backwards[index]))

    def at_key(self, span: Span) -> Prediction:
        new = span.backwards[-1]
        self._past = self._advance(span.motions[-1]).updated(new) if self._past else new
        return self._prediction(self._past)
