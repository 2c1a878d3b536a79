"""The `tensorrt-rtx` target, whose plans can be built with no GPU."""

import re
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from mfnet.bundle import INPUT, ONNX, PLAN, Bundle
from mfnet.engines import caches, cuda, plans
from mfnet.engines.base import Backend, Placement
from mfnet.engines.extras import install_line
from mfnet.errors import BackendUnavailableError, InputError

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


def _kernel(line: str) -> Kernel:
    name, kind = re.findall(r"Name: (.*?), LayerType: (\w+)", line)[0]
    inputs = line.partition("Outputs:")[0]
    return Kernel(name, kind, tuple(re.findall(r"Datatype: (\w+)", inputs)))


def _kernels(messages: list[str]) -> list[Kernel]:
    """Of the first profile. The others follow it, with their number in each tensor's name."""
    lines = (line for line in "\n".join(messages).splitlines() if line.startswith("Name:"))
    return [_kernel(line) for line in takewhile(lambda line: "[profile " not in line, lines)]


def plan_from_onnx(
    path: Path, shapes: plans.Shapes, number: int, *, tf32: bool = True
) -> tuple[bytes, list[Kernel]]:
    import tensorrt_rtx as trt

    builder, network, _parser = plans.network_from_onnx(trt, path)
    config = builder.create_builder_config()
    for each in plans.profiles(shapes):
        profile = builder.create_optimization_profile()
        profile.set_shape(INPUT, *each)
        config.add_optimization_profile(profile)
    config.builder_optimization_level = 5  # the highest; it times no kernels, so it is no slower
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # so that it can be captured
    if not tf32:
        config.clear_flag(trt.BuilderFlag.TF32)
    config.num_compute_capabilities = 1
    target = getattr(trt.ComputeCapability, f"SM{number}")
    plans.require(trt, config.set_compute_capability(target, 0), f"target sm_{number}")
    messages: list[str] = []
    plans.logger(trt).messages = messages
    try:
        plan = builder.build_serialized_network(network, config)
    finally:
        plans.logger(trt).messages = None
    return bytes(plans.require(trt, plan, "build a plan")), _kernels(messages)


def _library() -> str:
    import tensorrt_rtx

    return f"TensorRT-RTX {tensorrt_rtx.__version__}"


def build(bundle: Bundle, gpu: str | None) -> dict[str, Any]:
    number, shapes = capability(gpu), plans.profile_shapes(bundle)
    tf32 = bundle.manifest.precision != "fp32"  # it has only FP16's ten bits of precision
    plan, kernels = plan_from_onnx(bundle.folder / ONNX, shapes, number, tf32=tf32)
    (bundle.folder / PLAN).write_bytes(plan)
    types = [kernel.input_types[0] for kernel in kernels if kernel.is_conv]
    return {
        "library": _library(),
        "capability": number,
        "profiles": len(plans.profiles(shapes)),
        "kernels": len(kernels),
        "convs": {name: types.count(name) for name in sorted(set(types))},
    }


class RtxEngine(plans.PlanEngine):
    """It compiles the plan's kernels on the GPU at every start, unless its cache holds them."""

    def __init__(self, trt: Any, bundle: Bundle, device: cuda.Device) -> None:
        super().__init__(trt, bundle, device)
        # A graph would freeze the slow generic kernels that the lazy default starts with.
        eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        self._config.dynamic_shapes_kernel_specialization_strategy = eager
        key = self.description + bundle.manifest.files[PLAN]
        self._cache_path = caches.path_for("tensorrt-rtx-kernels", key)
        self._cache = self._require(self._config.create_runtime_cache(), "make a runtime cache")
        if content := caches.read(self._cache_path):
            self._cache.deserialize(content)  # it stays empty if that is for another system
        self._require(self._config.set_runtime_cache(self._cache), "use a runtime cache")

    def warmed_up(self) -> None:
        if (content := self._cache.serialize()) is not None:
            caches.write(self._cache_path, bytes(content))

    def _release(self) -> None:
        self._contexts.clear()
        self._config = None
        self._cache = None
        super()._release()


def load(bundle: Bundle, placement: Placement) -> RtxEngine:
    import tensorrt_rtx as trt

    plans.check_built_for(bundle, library=_library())
    with cuda.opening(placement.device) as device:
        plans.check_built_for(bundle, capability=cuda.compute_capability(device.ordinal))
        return RtxEngine(trt, bundle, device)


BACKEND = Backend(
    name="tensorrt-rtx",
    missing=missing,
    build=build,
    load=load,
    gpu_obstacle=_gpu_obstacle,
    check_card=capability,
)
