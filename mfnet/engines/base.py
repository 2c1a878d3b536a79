"""What a loaded engine looks like. All take N x H x W x 3 RGB bytes and give float32 logits."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Protocol

from mfnet.bundle import Bundle
from mfnet.engines.cuda import Device
from mfnet.media.images import Floats, Pixels


class HostEngine(ABC):
    """Runs on the CPU. `run` is safe to call from several threads."""

    description: str
    max_batch = 1
    streams = 1  # how many batches it can usefully run at once

    @abstractmethod
    def run(self, images: Pixels, *, alone: bool = True) -> Floats:
        """N x 1 x H x W logits that belong to the caller. `alone`: no other work is waiting."""


class DeviceEngine(ABC):
    """Runs on `device`'s compute stream. The runtime owns every buffer, copy and graph."""

    description: str
    device: Device
    capturable = True

    @abstractmethod
    def bind(self, batch: int, images: int, logits: int) -> Callable[[], None]:
        """A function that enqueues one batch, from and to these device addresses."""


Engine = HostEngine | DeviceEngine


@dataclass(frozen=True)
class Placement:
    """Where to run: which GPU (None: the first, if the backend can use one), how many threads."""

    device: int | None = None
    threads: int | None = None


class Backend(Protocol):
    def missing(self) -> str | None:
        """What to install before this backend can be used, if anything."""

    def build(self, bundle: Bundle, gpu: str | None) -> dict[str, Any]:
        """Add this backend's files to the bundle's folder; return facts for the manifest."""

    def load(self, bundle: Bundle, placement: Placement) -> Engine: ...


def install_line(module: str, extra: str) -> str | None:
    if find_spec(module):
        return None
    return f'{module} is not installed; in the checkout: pip install ".[{extra}]"'
