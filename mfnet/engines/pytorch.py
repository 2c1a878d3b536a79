"""The `torch` target: the rewritten network as an exported program, compiled on the GPU."""

from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from mfnet.bundle import PROGRAM, Bundle
from mfnet.engines import cuda
from mfnet.engines.base import Backend, DeviceEngine, Placement
from mfnet.engines.extras import install_line
from mfnet.errors import BackendUnavailableError
from mfnet.media.images import Size


def missing() -> str | None:
    return install_line("torch", "export")


def _gpu_obstacle(gpu: str | None) -> str | None:
    if why := cuda.obstacle():
        return why
    import torch

    return None if torch.cuda.is_available() else f"the installed {_library()} cannot use CUDA"


def _library() -> str:
    import torch

    return f"PyTorch {torch.__version__}"


def build(bundle: Bundle, gpu: str | None) -> dict[str, Any]:
    return {"library": _library()}


class TorchEngine(DeviceEngine):
    """`network` maps a CUDA tensor of bytes to logits.

    PyTorch captures its own graphs, since its allocator must know of a capture. It then keeps the
    memory that a graph writes to away from everything else in the process.
    """

    def __init__(self, network: Callable[[Any], Any], size: Size, device: cuda.Device) -> None:
        import torch

        self._network, self._size, self.device = network, size, device
        self._stream = torch.cuda.ExternalStream(device.compute, device.ordinal)
        self._pool = torch.cuda.graph_pool_handle()  # the graphs never overlap, so they share it
        self._graphs: list[Any] = []
        cudnn = torch.backends.cudnn.version()
        self.description = f"{_library()} and cuDNN {cudnn} on {device.description}"
        device.on_close(self._release)

    def _release(self) -> None:
        import torch

        self._graphs.clear()
        torch.cuda.empty_cache()  # what it cached for our stream is of no use to any other

    def _tensor(self, address: int, shape: tuple[int, ...], kind: str) -> Any:
        import torch

        interface = {"shape": shape, "typestr": kind, "data": (address, False), "version": 2}
        memory = SimpleNamespace(__cuda_array_interface__=interface)
        return torch.as_tensor(memory, device=f"cuda:{self.device.ordinal}")

    def bind(self, batch: int, images: int, logits: int) -> Callable[[], None]:
        import torch

        source = self._tensor(images, (batch, *self._size, 3), "|u1")
        target = self._tensor(logits, (batch, 1, *self._size), "<f4")

        def enqueue() -> None:
            with (
                torch.no_grad(),
                torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False),
                torch.cuda.stream(self._stream),
            ):
                target.copy_(self._network(source))

        return enqueue

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        import torch

        graph, index = torch.cuda.CUDAGraph(), len(self._graphs)
        # torch.cuda.graph would hide a failure's cause, and leave our stream as the current one.
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="relaxed")
            try:
                enqueue()
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        self._graphs.append(graph)

        def replay() -> None:
            with torch.cuda.stream(self._stream):
                self._graphs[index].replay()

        return replay


def load(bundle: Bundle, placement: Placement) -> TorchEngine:
    import torch
    from torch.export.passes import move_to_device_pass

    with cuda.opening(placement.device) as device:
        if why := _gpu_obstacle(None):
            raise BackendUnavailableError(why)
        program = torch.export.load(bundle.file(PROGRAM))
        module = move_to_device_pass(program, f"cuda:{device.ordinal}").module()
        return TorchEngine(torch.compile(module), bundle.manifest.size, device)


BACKEND = Backend(
    name="torch",
    missing=missing,
    build=build,
    load=load,
    gpu_obstacle=_gpu_obstacle,
    precisions=("fp32", "fp16"),  # PyTorch has no INT8 convs on CUDA
    source=PROGRAM,
)
