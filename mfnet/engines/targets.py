"""The targets by name: which can be had on this machine, and the one entry to each."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mfnet.bundle import Bundle, Precision
from mfnet.engines import cuda, nvidia, onnxruntime, openvino, pytorch, tensorrt, tensorrt_rtx
from mfnet.engines.base import Backend, Engine, Placement
from mfnet.errors import BackendUnavailableError, EngineError, InputError, MfnetError
from mfnet.progress import log

# In the order that `auto` tries them.
BACKENDS = {
    module.BACKEND.name: module.BACKEND
    for module in (tensorrt, tensorrt_rtx, pytorch, onnxruntime, openvino)
}


def declared(target: str) -> Backend:
    """What a target can do, whether or not it is installed."""
    if target not in BACKENDS:
        raise InputError(f"the target {target!r} is unknown; accepted: auto, {', '.join(BACKENDS)}")
    return BACKENDS[target]


def backend(target: str) -> Backend:
    """The same, for a target that is about to be used."""
    if problem := declared(target).missing():
        raise BackendUnavailableError(f"the target {target} cannot be used: {problem}")
    return BACKENDS[target]


@dataclass(frozen=True)
class Choice:
    candidates: list[str]  # best first, never empty; the first that builds and starts is the one
    extra: str | None = None  # for a second bundle, to be taken to an RTX 3090


def automatic(precision: Precision, gpu: str | None = None) -> Choice:
    """What `auto` means here: the targets that run on the GPU, then those that run on the CPU."""
    able = [found for found in BACKENDS.values() if precision in found.precisions]
    for_cards = [found for found in able if found.check_card]
    if gpu is not None:
        return Choice([found.name for found in for_cards])
    on_gpu = [found.name for found in able if found.runs_on_gpu()]
    others = [found for found in able if not found.needs_gpu and found.name not in on_gpu]
    others.sort(key=lambda found: found.can_use_gpu)  # one made for CPUs alone is fastest there
    on_cpu = [found.name for found in others if found.runs_here()]
    if nvidia.driver():
        _explain(able[: able.index(BACKENDS[on_gpu[0]])] if on_gpu else able, bool(on_gpu))
    # ONNX Runtime stands in for the parity check of a plan that cannot run here.
    wants_extra = cuda.obstacle() and BACKENDS[onnxruntime.BACKEND.name].runs_here()
    extras = [found.name for found in for_cards if wants_extra and not found.missing()]
    return Choice(on_gpu + on_cpu or [others[0].name], next(iter(extras), None))


def _explain(passed_over: list[Backend], uses_gpu: bool) -> None:
    """On a machine with an NVIDIA driver, say why the better targets were not taken."""
    if why := cuda.obstacle():
        log.warning("the GPU is not used, since %s", why)
        return
    level = logging.INFO if uses_gpu else logging.WARNING
    for found in passed_over:
        if found.can_use_gpu:
            log.log(level, "%s cannot use the GPU: %s", found.name, found.why_not_on_gpu())


def cause_of(error: BaseException) -> str:
    """The start of a library's error, on one line. OpenVINO's begin with its own call stack."""
    lines = (line for line in str(error).splitlines() if not line.startswith("Exception from "))
    return " ".join(" ".join(lines).split())[:400] or type(error).__name__


@contextmanager
def as_engine_error(action: str) -> Iterator[None]:
    """Each library has its own exception types; callers get ours."""
    try:
        yield
    except Exception as error:
        # An OSError with no number is a shared library that did not load, not a file's trouble.
        if isinstance(error, MfnetError) or (isinstance(error, OSError) and error.errno):
            raise
        raise EngineError(f"cannot {action}: {cause_of(error)}") from error


def build(bundle: Bundle, gpu: str | None) -> None:
    with as_engine_error(f"build for {bundle.manifest.target}"):
        bundle.manifest.engine = backend(bundle.manifest.target).build(bundle, gpu)


def load(bundle: Bundle, placement: Placement) -> Engine:
    with as_engine_error(f"load {bundle.folder}"):
        return backend(bundle.manifest.target).load(bundle, placement)
