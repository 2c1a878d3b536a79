"""The `tensorrt-rtx` target, whose plans can be built with no GPU."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mfnet.bundle import INPUT, ONNX, PLAN, Bundle
from mfnet.engines import cuda, plans
from mfnet.engines.base import Backend, Placement, install_line
from mfnet.errors import BackendUnavailableError, EngineError, InputError

CAPABILITIES = (75, 80, 86, 89, 120, 121)
_GENERATIONS = {"20": 75, "30": 86, "40": 89, "50": 120}


@dataclass(frozen=True)
class Kernel:
    """An entry of the builder's layer list."""

    name: str
    kind: str
    input_types: tuple[str, ...]

    @property
    def is_conv(self) -> bool:
        return self.kind == "correlation"


def missing() -> str | None:
    return install_line("tensorrt_rtx", "tensorrt-rtx")


def capability(gpu: str | None) -> int:
    """For 'rtx3090' or 'sm86', 86. With no name: this machine's GPU, else an RTX 3090."""
    if gpu is None:
        found = cuda.compute_capability() if cuda.gpu_count() else 86
        if found not in CAPABILITIES:
            raise BackendUnavailableError(
                f"TensorRT-RTX does not run on {cuda.gpu_name()}; name the card it is for with "
                "--gpu, or use --target tensorrt"
            )
        return found
    name = re.sub(r"[-_ ]", "", gpu.lower())
    if card := re.fullmatch(r"rtx([2-5]0)[5-9]0(ti|super|tisuper)?", name):
        return _GENERATIONS[card[1]]
    if name in (names := [f"sm{number}" for number in CAPABILITIES]):
        return int(name[2:])
    raise InputError(f"--gpu {gpu} is unknown; give a card like rtx3090, or {', '.join(names)}")


def _gpu_obstacle(gpu: str | None) -> str | None:
    if why := cuda.obstacle():
        return why
    if (here := cuda.compute_capability()) not in CAPABILITIES:
        return f"TensorRT-RTX does not run on {cuda.gpu_name()}"
    return None if here == capability(gpu) else f"{cuda.gpu_name()} is not like {gpu}"


@functools.cache
def _logger() -> Any:
    """TensorRT keeps the first logger it is given for the life of the process."""
    import tensorrt_rtx as trt

    class Recorder(trt.ILogger):
        def __init__(self) -> None:
            super().__init__()
            self.lines: list[str] = []
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            self.lines += [line for line in message.splitlines() if line.startswith("Name:")]
            if int(severity) <= int(trt.ILogger.ERROR) and "driver version" not in message:
                self.errors.append(message)

    return Recorder()


def _kernel(line: str) -> Kernel:
    name, kind = re.findall(r"Name: (.*?), LayerType: (\w+)", line)[0]
    inputs = line.partition("Outputs:")[0]
    return Kernel(name, kind, tuple(re.findall(r"Datatype: (\w+)", inputs)))


def plan_from_onnx(
    path: Path, shapes: list[tuple[int, ...]], number: int
) -> tuple[bytes, list[Kernel]]:
    import tensorrt_rtx as trt

    logger = _logger()
    logger.lines, logger.errors = [], []
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(path.read_bytes()):
        raise EngineError(
            f"TensorRT-RTX cannot parse {path.name}: {parser.get_error(0).desc()[:200]}"
        )
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    profile.set_shape(INPUT, *shapes)
    config.add_optimization_profile(profile)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # so that it can be captured
    config.num_compute_capabilities = 1
    target = getattr(trt.ComputeCapability, f"SM{number}")
    plans.require(config.set_compute_capability(target, 0), f"target sm_{number}")
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise EngineError(f"TensorRT-RTX cannot build a plan: {' '.join(logger.errors)[:200]}")
    return bytes(plan), [_kernel(line) for line in logger.lines]


def _library() -> str:
    import tensorrt_rtx

    return f"TensorRT-RTX {tensorrt_rtx.__version__}"


def build(bundle: Bundle, gpu: str | None) -> dict[str, Any]:
    number = capability(gpu)
    plan, kernels = plan_from_onnx(bundle.folder / ONNX, plans.profile_shapes(bundle), number)
    (bundle.folder / PLAN).write_bytes(plan)
    types = [kernel.input_types[0] for kernel in kernels if kernel.is_conv]
    return {
        "library": _library(),
        "capability": number,
        "kernels": len(kernels),
        "convs": {name: types.count(name) for name in sorted(set(types))},
    }


def load(bundle: Bundle, placement: Placement) -> plans.PlanEngine:
    import tensorrt_rtx as trt

    plans.check_built_for(bundle, library=_library())
    with cuda.opening(placement.device) as device:
        plans.check_built_for(bundle, capability=cuda.compute_capability(device.ordinal))
        engine = plans.PlanEngine(trt, bundle, device)
        # A graph would freeze the slow generic kernels that the lazy default starts with.
        eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        engine.config.dynamic_shapes_kernel_specialization_strategy = eager
        return engine


BACKEND = Backend(
    name="tensorrt-rtx",
    missing=missing,
    build=build,
    load=load,
    gpu_obstacle=_gpu_obstacle,
    check_card=capability,
)
