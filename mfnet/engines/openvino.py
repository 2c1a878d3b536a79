"""The `cpu` target: OpenVINO."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from mfnet.bundle import BLOB, ONNX, Bundle, Manifest
from mfnet.engines import stored
from mfnet.engines.base import Backend, HostEngine, Placement
from mfnet.engines.extras import install_line
from mfnet.engines.host import thread_count
from mfnet.engines.openvino_cpu import FLOATS, int8_saturates, machine
from mfnet.engines.openvino_cpu import core as core
from mfnet.errors import InputError
from mfnet.media.images import Floats, Pixels, Size
from mfnet.progress import log
from mfnet.timing import in_turns, latencies

Options = dict[str, Any]
Compiler = Callable[[int, Options], Any]  # from a batch size and options to a compiled model
# Snippets, OpenVINO's code generator, speeds up transformers, but takes INT8 residual adds away
# from their convs. So an INT8 model is timed with and without it.
NO_SNIPPETS = {"SNIPPETS_MODE": "DISABLE"}
_QDQ_IN_FLOAT = NO_SNIPPETS | {"LP_TRANSFORMS_MODE": "NO"}
IN_FP32 = {"floats": "f32"}  # among a manifest's facts
_TIMING_SECONDS = 0.3
_MOST_STREAMS = 8
_SAFE_WEIGHT_LIMIT = 64  # 2 x 255 x 64 fits 16 bits


def missing() -> str | None:
    return install_line("openvino", "cpu")


def compiler_for(read: Callable[[], Any]) -> Compiler:
    def compile_model(batch: int, options: Options) -> Any:
        model = read()
        shape = model.input(0).get_partial_shape()
        shape[0] = batch
        model.reshape(shape)
        return core().compile_model(model, "CPU", options)

    return compile_model


def _weights_overflow(manifest: Manifest) -> bool:
    """Bundles that state no limit have weights of the whole 8 bits."""
    if manifest.precision != "int8":
        return False
    limit = (manifest.quantisation or {}).get("weight_limit", 127)
    return limit > _SAFE_WEIGHT_LIMIT and int8_saturates()


def _floats(manifest: Manifest) -> Options:
    """Some networks cannot bear BF16, so one whose parity was checked in FP32 stays in FP32."""
    in_fp32 = manifest.precision == "fp32" or IN_FP32.items() <= manifest.engine.items()
    return {FLOATS: "f32"} if in_fp32 else {}


def _options(manifest: Manifest) -> Options:
    if _weights_overflow(manifest):
        return _QDQ_IN_FLOAT
    if manifest.precision == "int8" and not manifest.engine.get("snippets"):
        return _floats(manifest) | NO_SNIPPETS
    return _floats(manifest)


def build(bundle: Bundle, gpu: str | None) -> dict[str, Any]:
    """Also stores the model as compiled for this machine, which then loads several times faster."""
    compiler = compiler_for(lambda: core().read_model(bundle.folder / ONNX))
    options, facts = _options(bundle.manifest), dict[str, Any](machine())
    if bundle.manifest.precision == "int8" and not _weights_overflow(bundle.manifest):
        options = faster_options(compiler, _floats(bundle.manifest), bundle.manifest.size)
        facts["snippets"] = not NO_SNIPPETS.items() <= options.items()
    compiled = compiler(1, options)
    (bundle.folder / BLOB).write_bytes(compiled.export_model().getbuffer())
    return facts | {"floats": compiled.get_property(FLOATS).get_type_name()}


class _Compiled:
    """A compiled model, with an inference request for each thread that calls it."""

    def __init__(self, compiled: Any) -> None:
        self.compiled, self._local = compiled, threading.local()

    def __call__(self, images: Pixels) -> Any:
        if not hasattr(self._local, "request"):
            self._local.request = self.compiled.create_infer_request()
        return self._local.request.infer(images, share_inputs=True)[0]


class OpenVinoEngine(HostEngine):
    """A lone frame gets every core; a queue of frames gets a core or two each, which is faster.

    Each way takes a compiled model of its own. With `throughput`, only the queue's is loaded.
    """

    def __init__(
        self, compiler: Compiler, options: Options, threads: int | None, *, throughput: bool = False
    ) -> None:
        # Pinning would make two segmenters, or two processes, fight for the same cores.
        self._options = options | {
            "ENABLE_CPU_PINNING": False,
            "INFERENCE_NUM_THREADS": thread_count(threads),
        }
        self._compiler, self._compiling = compiler, threading.Lock()
        cores = thread_count(threads) or psutil.cpu_count(logical=False) or _MOST_STREAMS
        self.streams = min(_MOST_STREAMS, cores)  # until the library says how many it uses
        first = self._compile(1, alone=not throughput)
        self._compiled = {(1, True): first} | ({(1, False): first} if throughput else {})
        get = first.compiled.get_property
        self.streams = min(self.streams, get("INFERENCE_NUM_THREADS"))
        floats = get(FLOATS).get_type_name()
        self.description = "{library} on {cpu} ({instructions})".format_map(machine())
        self.description += f", with {floats} floats"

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


def faster_options(compiler: Compiler, options: Options, size: Size) -> Options:
    """`options` with or without NO_SNIPPETS, whichever takes less processor time on one thread.
    Unlike the wall's time, that holds on a busy machine."""
    image, choices = np.zeros((1, *size, 3), np.uint8), (options | NO_SNIPPETS, options)
    runs = (partial(OpenVinoEngine(compiler, choice, 1).run, image) for choice in choices)
    trials = {n: partial(latencies, run, clock=time.process_time) for n, run in enumerate(runs)}
    samples = in_turns(trials, _TIMING_SECONDS)
    return choices[min(samples, key=lambda n: min(samples[n]))]


def in_plain_floats(onnx: Path) -> Callable[[Pixels], Floats]:
    """Runs batches of any size in FP32, Q/DQ included."""
    compiled = core().compile_model(onnx, "CPU", _QDQ_IN_FLOAT | {FLOATS: "f32"})
    return lambda images: compiled(images)[0]


def _compiler_from_blob(bundle: Bundle) -> Compiler:
    """The blob is for single frames, which is all that the runtime sends; benchmarks send more."""
    blob, onnx = stored.read(bundle, BLOB), stored.HeldFile(bundle, ONNX)
    from_onnx = compiler_for(lambda: core().read_model(onnx.read()))

    def compiler(batch: int, options: Options) -> Any:
        if batch == 1:
            return core().import_model(blob, "CPU", options)
        return from_onnx(batch, options)

    return compiler


def load(bundle: Bundle, placement: Placement) -> OpenVinoEngine:
    if placement.device is not None:
        raise InputError(f"{bundle.folder} is a CPU bundle, so it takes no device")
    manifest, options = bundle.manifest, _options(bundle.manifest)
    start = partial(
        OpenVinoEngine, options=options, threads=placement.threads, throughput=placement.throughput
    )
    # Bundle format 1 does not record the instructions, but OpenVINO refuses a blob for others.
    built_here = all(manifest.engine.get(key, own) == own for key, own in machine().items())
    if built_here and not _weights_overflow(manifest):
        with suppress(RuntimeError):
            return start(_compiler_from_blob(bundle))
    model = core().read_model(stored.read(bundle, ONNX))
    engine = start(compiler_for(model.clone))
    if _weights_overflow(manifest):
        engine.description += ", and INT8 in floating point"
        log.warning(
            "%s runs in floating point, since its INT8 weights overflow on a processor without "
            "VNNI; a new export of the model would be faster here",
            bundle.folder,
        )
    return engine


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
