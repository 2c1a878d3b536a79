"""The steps between a checked frame and its mask, which differ between a CPU and a GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mfnet.errors import EngineError
from mfnet.media.images import Floats, Pixels, Size
from mfnet.runtime.counters import Counters
from mfnet.runtime.frames import Frame
from mfnet.runtime.prediction import Prediction


def non_finite() -> EngineError:
    return EngineError(
        "the engine gave NaN or infinity, most likely an FP16 overflow; export with --fp32"
    )


def prediction_for(frame: Frame, logits: Floats) -> Prediction | EngineError:
    """From the upright logits that the network gave for `frame`."""
    if not np.isfinite(logits).all():
        return non_finite()
    return Prediction(np.ascontiguousarray(np.rot90(logits, -frame.turns)), frame.shape)


class Pipeline(ABC):
    description: str
    size: Size  # the height and width of the network's input
    max_batch: int
    streams = 1  # how many batches the engine runs at once
    batch_sizes: tuple[int, ...] = (1,)  # those for which the engine has code of their own
    counters: Counters
    upload_stream: int | None = None
    exact = False  # for FP32's budget: decode and resize with the reference's own arithmetic

    @property
    def workers(self) -> int:
        """How many threads call `run`: one prepares a batch while the engine is busy."""
        return self.streams + 1

    @abstractmethod
    def shrunk(self, frame: Frame, stream: int | None) -> Pixels:
        """The frame as upright RGB of the network's size, in a new array on the host."""

    @abstractmethod
    def stage(self, frame: Frame, stream: int | None) -> Any:
        """Take the frame's pixels, in the caller's thread, so that the caller may reuse them."""

    @abstractmethod
    def run(self, staged: Sequence[Any], *, alone: bool) -> list[Any]:
        """Each staged frame's result, or the exception that is that frame's alone."""

    @abstractmethod
    def engine_only(self, images: Pixels, *, alone: bool = True) -> Callable[[], object]:
        """For timing: a function that runs this batch through the engine alone, and waits."""

    @abstractmethod
    def logits(self, images: Pixels) -> Floats:
        """For checking an idle engine: its answer to one batch of the network's own size."""

    def empty(self, shape: tuple[int, ...]) -> Pixels:
        """An array of the kind that this pipeline reads and writes with least work."""
        return np.empty(shape, np.uint8)

    def release(self, staged: Any) -> None:  # noqa: B027
        """Called once for everything staged, whether or not it was run."""

    def close(self) -> None:  # noqa: B027
        """Called once nothing is staged."""
