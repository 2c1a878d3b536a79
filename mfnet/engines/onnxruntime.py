"""The `onnxruntime` target: its CUDA provider where that and a GPU exist, else its CPU one."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mfnet.bundle import INPUT, ONNX, OUTPUT, Bundle
from mfnet.engines import cuda
from mfnet.engines.base import Backend, DeviceEngine, Engine, HostEngine, Placement, install_line
from mfnet.errors import BackendUnavailableError
from mfnet.media.images import Floats, Pixels, Size

_CUDA = "CUDAExecutionProvider"


def missing() -> str | None:
    return install_line("onnxruntime", "onnxruntime-gpu" if cuda.gpu_count() else "onnxruntime")


def _gpu_obstacle(gpu: str | None) -> str | None:
    import onnxruntime

    if _CUDA not in onnxruntime.get_available_providers():
        return "the ONNX Runtime that is installed is for CPUs"
    return cuda.obstacle()


def has_cuda() -> bool:
    return BACKEND.runs_on_gpu()


def build(bundle: Bundle, gpu: str | None) -> dict[str, Any]:
    import onnxruntime

    return {"library": f"ONNX Runtime {onnxruntime.__version__}"}


def session(model: Path | bytes, provider: Any, threads: int | None = None) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = threads or 0
    # Idle workers would spin on the cores that resizing and decoding need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, [provider], enable_fallback=0)


class CpuEngine(HostEngine):
    description = "ONNX Runtime on the CPU"

    def __init__(self, model: Path | bytes, max_batch: int, threads: int | None = None) -> None:
        self._session = session(model, "CPUExecutionProvider", threads)
        self.max_batch, self._lock = max_batch, threading.Lock()

    def run(self, images: Pixels, *, alone: bool = True) -> Floats:
        with self._lock:  # one batch already takes every core
            return np.asarray(self._session.run([OUTPUT], {INPUT: images})[0])


class CudaEngine(DeviceEngine):
    capturable = False  # it may allocate, or work out shapes on the host, in any run

    def __init__(self, model: Path, size: Size, device: cuda.Device) -> None:
        import onnxruntime

        onnxruntime.preload_dlls()
        stream = str(device.compute)
        options = {"device_id": device.ordinal, "user_compute_stream": stream, "use_tf32": 0}
        self._session = session(model, (_CUDA, options))
        device.on_close(self.__dict__.clear)  # the session must go before its stream
        if self._session.get_providers()[0] != _CUDA:
            raise BackendUnavailableError(
                "ONNX Runtime could not start its CUDA provider; "
                'in the checkout: pip install ".[onnxruntime-gpu]"'
            )
        self._options = onnxruntime.RunOptions()
        self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self.device, self._size = device, size
        self.description = f"ONNX Runtime on {device.name}"

    def bind(self, batch: int, images: int, logits: int) -> Callable[[], None]:
        binding, gpu, size = self._session.io_binding(), self.device.ordinal, self._size
        binding.bind_input(INPUT, "cuda", gpu, np.uint8, (batch, *size, 3), images)
        binding.bind_output(OUTPUT, "cuda", gpu, np.float32, (batch, 1, *size), logits)
        return lambda: self._session.run_with_iobinding(binding, self._options)


def load(bundle: Bundle, placement: Placement) -> Engine:
    model, manifest = bundle.file(ONNX), bundle.manifest
    if placement.device is None and not has_cuda():
        return CpuEngine(model, manifest.max_batch, placement.threads)
    with cuda.opening(placement.device) as device:
        return CudaEngine(model, manifest.size, device)


BACKEND = Backend(
    name="onnxruntime",
    missing=missing,
    build=build,
    load=load,
    gpu_obstacle=_gpu_obstacle,
    needs_gpu=False,
    rounds_on_cpu=False,
)
