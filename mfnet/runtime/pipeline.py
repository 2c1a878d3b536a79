"""The steps between a checked frame and its mask, which differ between a CPU and a GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mfnet.errors import EngineError
from mfnet.media.images import Floats, Pixels
from mfnet.runtime.counters import Counters
from mfnet.runtime.frames import Frame


def non_finite() -> EngineError:
    return EngineError(
        "the engine gave NaN or infinity, most likely an FP16 overflow; export with --fp32"
    )


class Pipeline(ABC):
    description: str
    max_batch: int
    streams = 1  # how many batches the engine runs at once
    batch_sizes: tuple[int, ...] = (1,)  # those for which the engine has code of their own
    counters: Counters
    upload_stream: int | None = None

    @property
    def lanes(self) -> int:
        """How many threads call `run`: one prepares a batch while the engine is busy."""
        return self.streams + 1

    @abstractmethod
    def stage(self, frame: Frame, stream: int | None) -> Any:
        """Take the frame's pixels, in the caller's thread, so that the caller may reuse them."""

    @abstractmethod
    def run(self, staged: Sequence[Any], *, alone: bool) -> list[Any]:
        """Each staged frame's mask, or the exception that is that frame's alone."""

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
