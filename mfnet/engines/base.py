"""What a loaded engine looks like. All take N x H x W x 3 RGB bytes and give float32 logits."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from mfnet.bundle import ONNX, Bundle, Precision
from mfnet.engines.cuda import Device
from mfnet.errors import BackendUnavailableError, InputError, first_line
from mfnet.media.images import Floats, Pixels


class HostEngine(ABC):
    """Runs on the CPU. `run` is safe to call from several threads."""

    description: str  # all that its numbers depend on: where it differs, a bundle is checked again
    max_batch = 1
    streams = 1  # how many batches it can usefully run at once

    @abstractmethod
    def run(self, images: Pixels, *, alone: bool = True) -> Floats:
        """N x 1 x H x W logits that belong to the caller. `alone`: no other work is waiting."""


class DeviceEngine(ABC):
    """Runs on `device`'s compute stream. The runtime owns every buffer, copy and graph."""

    description: str  # as a HostEngine's, with the driver
    device: Device
    capturable = True

    @abstractmethod
    def bind(self, batch: int, images: int, logits: int) -> Callable[[], None]:
        """A function that enqueues one batch, from and to these device addresses."""

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """A function that replays, as one CUDA graph, what a function from `bind` enqueues."""
        return self.device.capture(enqueue)

    def warmed_up(self) -> None:  # noqa: B027
        """Called once every batch size has run."""


Engine = HostEngine | DeviceEngine


@dataclass(frozen=True)
class Placement:
    """Where to run: which GPU (None: the first, if the backend can use one), how many threads."""

    device: int | None = None
    threads: int | None = None
    throughput: bool = False  # frames will be queued, so a lone one need not be quick


@dataclass(frozen=True, kw_only=True)
class Backend:
    """What a target can do. Its module declares one, and no other code tests a target's name.

    `gpu` is always the card that --gpu names, or None for this machine.
    """

    name: str
    # What to install before it can be used, if anything.
    missing: Callable[[], str | None]
    # Add its files to the bundle's folder, for `gpu`; return facts for the manifest.
    build: Callable[[Bundle, str | None], dict[str, Any]]
    load: Callable[[Bundle, Placement], Engine]
    # Why what it builds for `gpu` cannot run on a GPU here, if so. None: it never uses a GPU.
    gpu_obstacle: Callable[[str | None], str | None] | None
    needs_gpu: bool = True  # to run
    builds_without_gpu: bool = True
    # Raises for a `gpu` that it cannot build for. None: it builds for this machine alone.
    check_card: Callable[[str | None], object] | None = None
    precisions: tuple[Precision, ...] = ("fp32", "fp16", "int8")
    conventions: Literal["tensorrt", "openvino"] = "tensorrt"  # how it likes its graph
    source: str = ONNX  # the file that it is built from
    rounds_on_cpu: bool = True  # False: on a CPU it computes FP16 in FP32, which hides overflow
    triton: tuple[str, str] = ("onnxruntime", ONNX)  # Triton's backend, and the file it serves

    @property
    def can_use_gpu(self) -> bool:
        return self.gpu_obstacle is not None

    def why_not_on_gpu(self, gpu: str | None = None) -> str | None:
        if self.gpu_obstacle is None:
            return "it is for CPUs"
        try:
            return self.missing() or self.gpu_obstacle(gpu)
        except (ImportError, OSError) as error:
            return f"its library does not load: {first_line(error)}"

    def runs_on_gpu(self, gpu: str | None = None) -> bool:
        """Whether it would run on a GPU of this machine."""
        return self.why_not_on_gpu(gpu) is None

    def runs_here(self, gpu: str | None = None) -> bool:
        return self.runs_on_gpu(gpu) if self.needs_gpu else not self.missing()

    def rounds_here(self, precision: Precision, gpu: str | None = None) -> bool:
        """Whether it runs here and rounds as it will in use, so that it can be its own check."""
        exact = self.rounds_on_cpu or precision == "fp32"
        return self.runs_on_gpu(gpu) or (self.runs_here(gpu) and exact)

    def check_buildable(self, precision: Precision, gpu: str | None = None) -> None:
        if problem := self.missing():
            raise BackendUnavailableError(f"the target {self.name} cannot be used: {problem}")
        if self.check_card:
            self.check_card(gpu)
        elif gpu is not None:
            raise InputError(
                f"--gpu is for --target tensorrt-rtx; {self.name} builds for this machine"
            )
        if self.gpu_obstacle and not self.builds_without_gpu and (why := self.gpu_obstacle(gpu)):
            raise BackendUnavailableError(
                f"the target {self.name} builds on the GPU it is for, and {why} "
                "(--target tensorrt-rtx --gpu rtx3090 needs none)"
            )
        if precision not in self.precisions:
            raise InputError(
                f"the target {self.name} has no {precision.upper()}; "
                "use --fp16, or --target tensorrt"
            )
