"""The `torch` target: the rewritten network as an exported program, compiled on the GPU."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from mfnet.bundle import PROGRAM, Bundle
from mfnet.engines import cuda
from mfnet.engines.base import Backend, DeviceEngine, Placement, install_line
from mfnet.media.images import Size


def missing() -> str | None:
    return install_line("torch", "export")


def _gpu_obstacle(gpu: str | None) -> str | None:
    if why := cuda.obstacle():
        return why
    import torch

    return None if torch.cuda.is_available() else f"{_library()} cannot use CUDA"


def _library() -> str:
    import torch

    return f"PyTorch {torch.__version__}"


def build(bundle: Bundle, gpu: str | None) -> dict[str, Any]:
    return {"library": _library()}


class TorchEngine(DeviceEngine):
    """`network` maps a CUDA tensor of bytes to logits.

    Its intermediate tensors come from a private pool, so nothing else in the process is handed
    memory that a captured graph still writes to.
    """

    def __init__(self, network: Callable[[Any], Any], size: Size, device: cuda.Device) -> None:
        import torch

        self._network, self._size, self.device = network, size, device
        self._stream = torch.cuda.ExternalStream(device.compute, device.ordinal)
        with torch.cuda.device(device.ordinal):
            self._pool = torch.cuda.MemPool()
        self.description = f"{_library()} on {device.name}"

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
                torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
                torch.cuda.stream(self._stream),
                torch.cuda.use_mem_pool(self._pool, self.device.ordinal),
            ):
                target.copy_(self._network(source))

        return enqueue


def load(bundle: Bundle, placement: Placement) -> TorchEngine:
    import torch
    from torch.export.passes import move_to_device_pass

    with cuda.opening(placement.device) as device:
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
