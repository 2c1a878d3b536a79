"""Running a plan: the little that TensorRT and TensorRT-RTX do for themselves."""

from collections.abc import Callable
from typing import Any

from mfnet.bundle import INPUT, OUTPUT, PLAN, Bundle
from mfnet.engines import cuda
from mfnet.engines.base import DeviceEngine
from mfnet.errors import BundleError, EngineError


def profile_shapes(bundle: Bundle) -> list[tuple[int, ...]]:
    """The least, the best-tuned and the largest input."""
    size, most = bundle.manifest.size, bundle.manifest.max_batch
    return [(batch, *size, 3) for batch in (1, most, most)]


def check_built_for(bundle: Bundle, **here: object) -> None:
    for key, value in here.items():
        if (built := bundle.manifest.engine.get(key)) != value:
            raise BundleError(
                f"the plan in {bundle.folder} was built for {key} {built}, and this machine has "
                f"{value}; {bundle.rebuild_advice()}"
            )


def require(result: Any, action: str) -> Any:
    """TensorRT reports failure by returning False or None."""
    if result is None or result is False:
        raise EngineError(f"TensorRT could not {action}")
    return result


class PlanEngine(DeviceEngine):
    """A context a batch size, since a CUDA graph freezes one. They share one workspace."""

    def __init__(self, trt: Any, bundle: Bundle, device: cuda.Device) -> None:
        self._workspace = device.buffer()
        self._logger = trt.Logger(trt.Logger.ERROR)
        self._runtime = trt.Runtime(self._logger)
        self._engine = self._runtime.deserialize_cuda_engine(bundle.file(PLAN).read_bytes())
        if self._engine is None:
            raise BundleError(f"the plan does not load on {device.name}; {bundle.rebuild_advice()}")
        self.config = self._engine.create_runtime_config()
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self.config.set_execution_context_allocation_strategy(strategy)
        self._workspace.reserve(self._engine.device_memory_size_v2)
        self._contexts: dict[int, Any] = {}
        self.device, self._size = device, bundle.manifest.size
        self.description = f"{bundle.manifest.engine['library']} on {device.name}"
        device.on_close(self._release)

    def _release(self) -> None:
        self._contexts.clear()
        self.config = self._engine = None

    def bind(self, batch: int, images: int, logits: int) -> Callable[[], None]:
        context = require(self._engine.create_execution_context(self.config), "make a context")
        self._contexts[batch] = context
        context.set_device_memory(self._workspace.address, self._workspace.size)
        shape = (batch, *self._size, 3)
        require(context.set_input_shape(INPUT, shape), f"give {INPUT} the shape {shape}")
        for name, address in ((INPUT, images), (OUTPUT, logits)):
            require(context.set_tensor_address(name, address), f"bind {name}")
        stream = self.device.compute
        return lambda: require(self._contexts[batch].execute_async_v3(stream), "enqueue a batch")
