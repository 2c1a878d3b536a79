"""The targets by name: which can be had on this machine, and the one entry to each."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mfnet.bundle import Bundle, Precision
from mfnet.engines import cuda, onnxruntime, openvino, pytorch, tensorrt, tensorrt_rtx
from mfnet.engines.base import Backend, Engine, Placement
from mfnet.errors import BackendUnavailableError, EngineError, InputError, MfnetError, first_line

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
    extras = [found.name for found in for_cards if cuda.obstacle() and not found.missing()]
    return Choice(on_gpu + on_cpu or [others[0].name], next(iter(extras), None))


@contextmanager
def as_engine_error(action: str) -> Iterator[None]:
    """Each library has its own exception types; callers get ours."""
    try:
        yield
    except Exception as error:
        # An OSError with no number is a shared library that did not load, not a file's trouble.
        if isinstance(error, MfnetError) or (isinstance(error, OSError) and error.errno):
            raise
        raise EngineError(f"cannot {action}: {first_line(error)}") from error


def build(bundle: Bundle, gpu: str | None) -> None:
    with as_engine_error(f"build for {bundle.manifest.target}"):
        bundle.manifest.engine = backend(bundle.manifest.target).build(bundle, gpu)


def load(bundle: Bundle, placement: Placement) -> Engine:
    with as_engine_error(f"load {bundle.folder}"):
        return backend(bundle.manifest.target).load(bundle, placement)
