"""The `onnxruntime` target: its CUDA provider where that and a GPU exist, else its CPU one."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mfnet.bundle import INPUT, ONNX, OUTPUT, Bundle
from mfnet.engines import cuda, nvidia
from mfnet.engines.base import Backend, DeviceEngine, Engine, HostEngine, Placement
from mfnet.engines.extras import install_line
from mfnet.engines.host import once, processor, thread_count
from mfnet.errors import BackendUnavailableError
from mfnet.media.images import Floats, Pixels, Size
from mfnet.progress import log

_CUDA = "CUDAExecutionProvider"


def missing() -> str | None:
    return install_line("onnxruntime", "onnxruntime-gpu" if nvidia.driver() else "onnxruntime")


def _gpu_obstacle(gpu: str | None) -> str | None:
    if why := cuda.obstacle():
        return why
    import onnxruntime

    if _CUDA in onnxruntime.get_available_providers():
        return None
    return (
        "the installed ONNX Runtime is for CPUs; in the checkout: "
        'pip uninstall onnxruntime onnxruntime-gpu, then pip install ".[onnxruntime-gpu]"'
    )


def has_cuda() -> bool:
    return BACKEND.runs_on_gpu()


@once
def _library() -> str:
    import onnxruntime

    onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(1, np.uint8)).numpy()
    return f"ONNX Runtime {onnxruntime.__version__}"


def build(bundle: Bundle, gpu: str | None) -> dict[str, Any]:
    return {"library": _library()}


def session(
    model: Path | bytes, provider: Any, threads: int | None = None, *, int8_kernels: bool = False
) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = thread_count(threads)
    # Idle workers would spin on the cores that resizing and decoding need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.disable_quant_qdq", "0" if int8_kernels else "1")
    return onnxruntime.InferenceSession(model, options, [provider], enable_fallback=0)


class CpuEngine(HostEngine):
    """Our Q/DQ is computed in floating point. Its weights are for TensorRT, and would overflow the
    INT8 kernels of an x86 processor without VNNI."""

    def __init__(
        self,
        model: Path | bytes,
        max_batch: int,
        threads: int | None = None,
        *,
        int8_kernels: bool = False,
    ) -> None:
        self.description = f"{_library()} on the CPU, {processor()}"
        self._session = session(model, "CPUExecutionProvider", threads, int8_kernels=int8_kernels)
        self.max_batch, self._lock = max_batch, threading.Lock()

    def run(self, images: Pixels, *, alone: bool = True) -> Floats:
        with self._lock:  # one batch already takes every core
            return np.asarray(self._session.run([OUTPUT], {INPUT: images})[0])


class CudaEngine(DeviceEngine):
    capturable = False  # it may allocate, or work out shapes on the host, in any run

    def __init__(self, model: Path, size: Size, device: cuda.Device) -> None:
        import onnxruntime

        self.description = f"{_library()} on {device.description}"
        onnxruntime.preload_dlls()
        stream = str(device.compute)
        options = {"device_id": device.ordinal, "user_compute_stream": stream, "use_tf32": 0}
        self._session = session(model, (_CUDA, options), int8_kernels=True)
        device.on_close(self.__dict__.clear)  # the session must go before its stream
        if self._session.get_providers()[0] != _CUDA:
            raise BackendUnavailableError(
                "ONNX Runtime could not start its CUDA provider; "
                'in the checkout: pip install ".[onnxruntime-gpu]"'
            )
        self._options = onnxruntime.RunOptions()
        self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self.device, self._size = device, size

    def bind(self, batch: int, images: int, logits: int) -> Callable[[], None]:
        binding, gpu, size = self._session.io_binding(), self.device.ordinal, self._size
        binding.bind_input(INPUT, "cuda", gpu, np.uint8, (batch, *size, 3), images)
        binding.bind_output(OUTPUT, "cuda", gpu, np.float32, (batch, 1, *size), logits)
        return lambda: self._session.run_with_iobinding(binding, self._options)


def load(bundle: Bundle, placement: Placement) -> Engine:
    model, manifest = bundle.file(ONNX), bundle.manifest
    if placement.device is None and (why := _gpu_obstacle(None)):
        if nvidia.driver():
            log.warning("%s runs on the CPU, since %s", bundle.folder, why)
        is_peer = manifest.quantisation is None  # ONNX Runtime's own INT8, in a benchmark
        return CpuEngine(model, manifest.max_batch, placement.threads, int8_kernels=is_peer)
    with cuda.opening(placement.device) as device:
        if why := _gpu_obstacle(None):
            raise BackendUnavailableError(why)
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
