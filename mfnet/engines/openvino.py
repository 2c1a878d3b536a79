"""The `cpu` target: OpenVINO."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from mfnet.bundle import BLOB, ONNX, Bundle
from mfnet.engines.base import Backend, HostEngine, Placement, install_line
from mfnet.errors import InputError
from mfnet.media.images import Floats, Pixels

Options = dict[str, Any]
Compiler = Callable[[int, Options], Any]  # from a batch size and options to a compiled model
# OpenVINO's code generator otherwise takes INT8 residual adds away from their convs.
NO_SNIPPETS = {"SNIPPETS_MODE": "DISABLE"}


def missing() -> str | None:
    return install_line("openvino", "cpu")


@cache
def core() -> Any:
    import openvino

    return openvino.Core()


@cache
def _machine() -> dict[str, str]:
    """What a compiled model is tied to."""
    import openvino

    name = core().get_property("CPU", "FULL_DEVICE_NAME").strip()
    features = " ".join(core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"))
    library = f"OpenVINO {openvino.__version__.split('-')[0]}"
    return {"library": library, "cpu": name, "features": features}


def compiler_for(read: Callable[[], Any]) -> Compiler:
    def compile_model(batch: int, options: Options) -> Any:
        model = read()
        shape = model.input(0).get_partial_shape()
        shape[0] = batch
        model.reshape(shape)
        return core().compile_model(model, "CPU", options)

    return compile_model


def _options(precision: str) -> Options:
    if precision == "int8":
        return NO_SNIPPETS
    return {"INFERENCE_PRECISION_HINT": "f32"} if precision == "fp32" else {}


def build(bundle: Bundle, gpu: str | None) -> dict[str, Any]:
    """Also stores the model as compiled for this machine, which then loads several times faster."""
    compiler = compiler_for(lambda: core().read_model(bundle.folder / ONNX))
    compiled = compiler(1, _options(bundle.manifest.precision))
    (bundle.folder / BLOB).write_bytes(compiled.export_model().getbuffer())
    return dict(_machine())


class _Compiled:
    """A compiled model, with an inference request for each thread that calls it."""

    def __init__(self, compiled: Any) -> None:
        self.compiled, self._local = compiled, threading.local()

    def __call__(self, images: Pixels) -> Any:
        if not hasattr(self._local, "request"):
            self._local.request = self.compiled.create_infer_request()
        return self._local.request.infer(images, share_inputs=True)[0]


class OpenVinoEngine(HostEngine):
    """A lone frame gets every core; a queue of frames gets a core or two each, which is faster."""

    def __init__(self, compiler: Compiler, options: Options, threads: int | None) -> None:
        # Pinning would make two segmenters, or two processes, fight for the same cores.
        self._options = options | {
            "ENABLE_CPU_PINNING": False,
            "INFERENCE_NUM_THREADS": threads or 0,
        }
        self._compiler, self._compiling = compiler, threading.Lock()
        self._compiled = {(1, True): self._compile(1, alone=True)}
        get = self._compiled[1, True].compiled.get_property
        self.streams = min(8, get("INFERENCE_NUM_THREADS"))
        floats = get("INFERENCE_PRECISION_HINT").get_type_name()
        self.description = f"OpenVINO on {_machine()['cpu']}, with {floats} floats"

    def _compile(self, batch: int, alone: bool) -> _Compiled:
        streams = {"NUM_STREAMS": 1 if alone else self.streams}
        return _Compiled(self._compiler(batch, self._options | streams))

    def run(self, images: Pixels, *, alone: bool = True) -> Floats:
        key, stand_in = (len(images), alone or self.streams == 1), (len(images), True)
        # The first thread to find a queue compiles for it; the others carry on meanwhile.
        if key not in self._compiled and self._compiling.acquire(stand_in not in self._compiled):
            try:
                if key not in self._compiled:
                    self._compiled[key] = self._compile(*key)
            finally:
                self._compiling.release()
        return np.asarray((self._compiled.get(key) or self._compiled[stand_in])(images))


def load(bundle: Bundle, placement: Placement) -> OpenVinoEngine:
    if placement.device is not None:
        raise InputError(f"{bundle.folder} is a CPU bundle, so it takes no device")
    manifest, path = bundle.manifest, bundle.file(ONNX)
    from_onnx = compiler_for(lambda: core().read_model(path))
    blob = bundle.file(BLOB).read_bytes() if manifest.engine == _machine() else None

    def compiler(batch: int, options: Options) -> Any:
        if blob and batch == 1:
            return core().import_model(blob, "CPU", options)
        return from_onnx(batch, options)

    return OpenVinoEngine(compiler, _options(manifest.precision), placement.threads)


BACKEND = Backend(
    name="cpu",
    missing=missing,
    build=build,
    load=load,
    gpu_obstacle=None,
    needs_gpu=False,
    conventions="openvino",
    triton=("openvino", ONNX),
)
