"""The targets by name: which can be had on this machine, and the one entry to each."""

from collections.abc import Iterator
from contextlib import contextmanager

from mfnet.bundle import Bundle
from mfnet.engines import cuda, onnxruntime, openvino, pytorch, tensorrt, tensorrt_rtx
from mfnet.engines.base import Backend, Engine, Placement
from mfnet.errors import BackendUnavailableError, EngineError, InputError, MfnetError, first_line

BACKENDS: dict[str, Backend] = {
    "tensorrt": tensorrt,
    "tensorrt-rtx": tensorrt_rtx,
    "torch": pytorch,
    "onnxruntime": onnxruntime,
    "cpu": openvino,
}


def backend(target: str) -> Backend:
    if target not in BACKENDS:
        raise InputError(f"the target {target!r} is unknown; accepted: auto, {', '.join(BACKENDS)}")
    if problem := BACKENDS[target].missing():
        raise BackendUnavailableError(f"the target {target} cannot be used: {problem}")
    return BACKENDS[target]


def runs_here(target: str, gpu: str | None = None) -> bool:
    if BACKENDS[target].missing():
        return False
    if target in ("cpu", "onnxruntime"):
        return True
    if not cuda.gpu_count():
        return False
    if target == "tensorrt-rtx":
        here = cuda.compute_capability()
        return here in tensorrt_rtx.CAPABILITIES and here == tensorrt_rtx.capability(gpu)
    if target == "torch":
        import torch

        return torch.cuda.is_available()
    return True


def check_buildable(target: str, precision: str, gpu: str | None) -> None:
    backend(target)
    if target == "tensorrt-rtx":
        tensorrt_rtx.capability(gpu)
    elif gpu is not None:
        raise InputError(f"--gpu is for --target tensorrt-rtx; {target} builds for this machine")
    if target == "tensorrt" and not cuda.gpu_count():
        raise BackendUnavailableError(
            "TensorRT builds on the GPU it is for, and there is none here; "
            "--target tensorrt-rtx --gpu rtx3090 needs none"
        )
    if target == "torch" and precision == "int8":
        raise InputError("PyTorch has no INT8 convs on CUDA; use --fp16, or --target tensorrt")


def automatic(precision: str) -> list[str]:
    """The best target that runs here; with no GPU, also TensorRT-RTX if it is installed."""
    on_gpu = ["tensorrt", "tensorrt-rtx"] + (["torch"] if precision != "int8" else [])
    if not onnxruntime.missing() and onnxruntime.has_cuda():
        on_gpu.append("onnxruntime")
    best = next(filter(runs_here, [*on_gpu, "cpu", "onnxruntime"]), "cpu")
    spare = not cuda.gpu_count() and not tensorrt_rtx.missing()
    return [best, "tensorrt-rtx"] if spare else [best]


@contextmanager
def as_engine_error(action: str) -> Iterator[None]:
    """Each library has its own exception types; callers get ours."""
    try:
        yield
    except (MfnetError, OSError):
        raise
    except Exception as error:
        raise EngineError(f"cannot {action}: {first_line(error)}") from error


def build(bundle: Bundle, gpu: str | None) -> None:
    with as_engine_error(f"build for {bundle.manifest.target}"):
        bundle.manifest.engine = backend(bundle.manifest.target).build(bundle, gpu)


def load(bundle: Bundle, placement: Placement) -> Engine:
    with as_engine_error(f"load {bundle.folder}"):
        return backend(bundle.manifest.target).load(bundle, placement)
