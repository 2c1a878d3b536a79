"""A GPU engine's batch sizes, each captured as a CUDA graph where that can be done."""

from collections.abc import Callable

from mfnet.engines.base import DeviceEngine
from mfnet.engines.cuda import call
from mfnet.engines.targets import cause_of
from mfnet.progress import log


class Launchers:
    def __init__(self) -> None:
        self.by_batch: dict[int, Callable[[], None]] = {}
        self.capture_error: str | None = None  # why some batch sizes have no graph

    def bind(self, engine: DeviceEngine, max_batch: int, images: int, logits: int) -> None:
        powers = (2**n for n in range((max_batch - 1).bit_length()))
        for batch in (*powers, max_batch):
            self.by_batch[batch] = self._launcher(engine, engine.bind(batch, images, logits))
        engine.warmed_up()

    def _launcher(self, engine: DeviceEngine, enqueue: Callable[[], None]) -> Callable[[], None]:
        """A graph's replay if that can be had, else `enqueue` itself."""

        def prove(launch: Callable[[], None]) -> Callable[[], None]:
            launch()
            call("cuStreamSynchronize", engine.device.compute)
            return launch

        for _ in range(2):  # whatever an engine sets up lazily must precede the capture
            prove(enqueue)
        if not engine.capturable or self.capture_error:
            return enqueue
        try:
            return prove(engine.capture(enqueue))
        except Exception as error:
            self.capture_error = cause_of(error)
        log.warning("running with no CUDA graph, which is slower: %s", self.capture_error)
        return prove(enqueue)

    def launch(self, frames: int) -> None:
        """Enqueue the smallest batch that holds so many."""
        self.by_batch[min(batch for batch in self.by_batch if batch >= frames)]()
