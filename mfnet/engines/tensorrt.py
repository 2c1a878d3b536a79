"""The `tensorrt` target: TensorRT 10.16 or 11, built through Polygraphy on the GPU itself."""

from typing import Any

from mfnet.bundle import INPUT, ONNX, PLAN, Bundle
from mfnet.engines import caches, cuda, nvidia, plans
from mfnet.engines.base import Backend, Placement
from mfnet.engines.extras import install_line
from mfnet.errors import EngineError


def missing() -> str | None:
    return install_line("tensorrt", "tensorrt") or install_line("polygraphy", "tensorrt")


def _library() -> str:
    import tensorrt

    return f"TensorRT {tensorrt.__version__}"


def build(bundle: Bundle, gpu: str | None) -> dict[str, Any]:
    import tensorrt
    from polygraphy.backend import trt as polygraphy
    from polygraphy.exception import PolygraphyException

    facts = {"library": _library(), "gpu": cuda.gpu_name()}
    profiles = [
        polygraphy.Profile().add(INPUT, *shapes)
        for shapes in plans.profiles(plans.profile_shapes(bundle))
    ]
    # Polygraphy's own loader would give TensorRT a second logger.
    builder, network, parser = plans.network_from_onnx(tensorrt, bundle.folder / ONNX)
    # It clears TF32. The optimisation level stays at the default: a higher one times more kernels
    # for every layer of both profiles, and export may build several candidates.
    config = polygraphy.create_config(builder, network, profiles=profiles)
    path = caches.path_for("tensorrt-timing", f"{facts} {nvidia.driver()}")
    timings = config.create_timing_cache(caches.read(path)) or config.create_timing_cache(b"")
    config.set_timing_cache(timings, ignore_mismatch=False)
    try:
        plan = polygraphy.engine_bytes_from_network((builder, network, parser), config)
    except PolygraphyException as error:
        raise EngineError(plans.failure(tensorrt, "build a plan")) from error
    caches.write(path, bytes(timings.serialize()))
    (bundle.folder / PLAN).write_bytes(plan)
    return facts | {"profiles": len(profiles)}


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
