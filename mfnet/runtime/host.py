"""The pipeline of a CPU engine."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import cv2
import numpy as np

from mfnet.engines.base import HostEngine
from mfnet.media.images import Floats, Pixels, Size, resize_like_authors
from mfnet.runtime.counters import Counters
from mfnet.runtime.frames import Frame
from mfnet.runtime.pipeline import Pipeline, prediction_for
from mfnet.runtime.shrinking import shrunk


class HostPipeline(Pipeline):
    """A staged frame's pixels are our own: the network's input or, if `exact`, a whole copy."""

    def __init__(
        self,
        engine: HostEngine,
        size: Size,
        max_batch: int,
        *,
        exact: bool,
        rows_first: bool = False,
    ) -> None:
        self._rows_first = rows_first
        self._engine, self.size, self.exact = engine, size, exact
        self.description, self.streams = engine.description, engine.streams
        self.max_batch, self.counters = min(max_batch, engine.max_batch), Counters()

    def shrunk(self, frame: Frame, stream: int | None) -> Pixels:
        with self.counters.timing("resize"):
            return shrunk(frame, self.size, rows_first=self._rows_first)

    def stage(self, frame: Frame, stream: int | None) -> Frame:
        if not self.exact:  # shrinking a frame takes no longer than copying it
            return replace(frame, pixels=self.shrunk(frame, stream))
        with self.counters.timing("copy"):
            return replace(frame, pixels=np.array(frame.pixels, order="C"))

    def _network_input(self, staged: Frame) -> Pixels:
        pixels = np.asarray(staged.pixels)
        if not self.exact:
            return pixels
        with self.counters.timing("resize"):
            if planes := staged.planes():
                pixels = planes.whole_rgb()
            elif staged.format == "bgr":
                pixels = np.asarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))
            return resize_like_authors(np.rot90(pixels, staged.turns), self.size)

    def _result(self, logits: Floats, frame: Frame) -> Any:
        prediction = prediction_for(frame, logits)
        if frame.lazy or isinstance(prediction, Exception):
            return prediction
        if frame.out is None:
            return prediction.mask()
        np.copyto(np.asarray(frame.out), prediction.mask())
        return frame.result

    def run(self, staged: Sequence[Frame], *, alone: bool) -> list[Any]:
        images = np.stack([self._network_input(one) for one in staged])
        with self.counters.timing("engine"):
            logits = self._engine.run(images, alone=alone)
        with self.counters.timing("mask"):
            return [self._result(x[0], one) for x, one in zip(logits, staged, strict=True)]

    def engine_only(self, images: Pixels, *, alone: bool = True) -> Callable[[], object]:
        return lambda: self._engine.run(images, alone=alone)

    def logits(self, images: Pixels) -> Floats:
        return self._engine.run(images)

    def close(self) -> None:
        del self._engine
