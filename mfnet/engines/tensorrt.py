"""The `tensorrt` target: TensorRT 10.16 or 11, built through Polygraphy on the GPU itself."""

from typing import Any

from mfnet.bundle import INPUT, ONNX, PLAN, Bundle
from mfnet.engines import cuda, plans
from mfnet.engines.base import Backend, Placement, install_line


def missing() -> str | None:
    return install_line("tensorrt", "tensorrt") or install_line("polygraphy", "tensorrt")


def _library() -> str:
    import tensorrt

    return f"TensorRT {tensorrt.__version__}"


def build(bundle: Bundle, gpu: str | None) -> dict[str, Any]:
    from platformdirs import user_cache_path
    from polygraphy.backend import trt as polygraphy

    facts = {"library": _library(), "gpu": cuda.gpu_name()}
    cache = (
        user_cache_path("mfnet-deploy", ensure_exists=True) / f"{' '.join(facts.values())}.cache"
    )
    # Strongly typed: precision is what the ONNX says, in TensorRT 10 as in 11.
    network = polygraphy.NetworkFromOnnxPath(str(bundle.folder / ONNX), strongly_typed=True)
    config = polygraphy.CreateConfig(
        profiles=[polygraphy.Profile().add(INPUT, *plans.profile_shapes(bundle))],
        load_timing_cache=str(cache) if cache.exists() else None,
    )
    plan = polygraphy.engine_bytes_from_network(network, config, save_timing_cache=str(cache))
    (bundle.folder / PLAN).write_bytes(plan)
    return facts


def load(bundle: Bundle, placement: Placement) -> plans.PlanEngine:
    import tensorrt

    plans.check_built_for(bundle, library=_library())
    with cuda.opening(placement.device) as device:
        plans.check_built_for(bundle, gpu=device.name)
        return plans.PlanEngine(tensorrt, bundle, device)


BACKEND = Backend(
    name="tensorrt",
    missing=missing,
    build=build,
    load=load,
    gpu_obstacle=lambda gpu: cuda.obstacle(),
    builds_without_gpu=False,
    triton=("tensorrt", PLAN),
)
