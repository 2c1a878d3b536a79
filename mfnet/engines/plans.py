"""What TensorRT and TensorRT-RTX share. `trt` is either library's module."""

import functools
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mfnet.bundle import INPUT, OUTPUT, PLAN, Bundle
from mfnet.engines import cuda, stored
from mfnet.engines.base import DeviceEngine
from mfnet.errors import BundleError, EngineError

Shapes = list[tuple[int, ...]]  # a profile: the least, the best-tuned and the largest input
_SINGLE_FRAME_PROFILE = 1


def profile_shapes(bundle: Bundle) -> Shapes:
    size, most = bundle.manifest.size, bundle.manifest.max_batch
    return [(batch, *size, 3) for batch in (1, most, most)]


def profiles(shapes: Shapes) -> list[Shapes]:
    """One for every batch size, then one tuned for a single frame, which is what latency is.

    In this order, a program that never chooses a profile can run any batch.
    """
    return [shapes] if shapes[0] == shapes[2] else [shapes, [shapes[0]] * 3]


@functools.cache
def logger(trt: Any) -> Any:
    """The library keeps using the first logger it is given, so there is one, never freed."""

    class Recorder(trt.ILogger):
        def __init__(self) -> None:
            super().__init__()
            self.errors: deque[str] = deque(maxlen=20)
            self.messages: list[str] | None = None  # a list while someone wants them all

        def log(self, severity: Any, message: str) -> None:
            if self.messages is not None:
                self.messages.append(message)
            # With no GPU, a build that succeeds complains of the driver too.
            if int(severity) <= int(trt.ILogger.ERROR) and "driver version" not in message:
                self.errors.append(" ".join(message.split()))

    return Recorder()


def failure(trt: Any, action: str) -> str:
    """TensorRT returns False or None, and gives the cause only to its logger."""
    errors = logger(trt).errors
    cause = f": {' '.join(errors)[:400]}" if errors else ""
    errors.clear()
    return f"TensorRT could not {action}{cause}"


def require(trt: Any, result: Any, action: str) -> Any:
    if result is None or result is False:
        raise EngineError(failure(trt, action))
    return result


def network_from_onnx(trt: Any, path: Path) -> tuple[Any, Any, Any]:
    """A builder, a network, and the parser, which holds the weights until the build ends."""
    logger(trt).errors.clear()
    builder = trt.Builder(logger(trt))
    # Precision is what the ONNX says, in TensorRT 10 as in 11.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger(trt))
    if not parser.parse(path.read_bytes()):
        cause = parser.get_error(0).desc()[:200]
        raise EngineError(f"TensorRT could not parse {path.name}: {cause}")
    return builder, network, parser


def check_built_for(bundle: Bundle, **here: object) -> None:
    for key, value in here.items():
        if (built := bundle.manifest.engine.get(key)) != value:
            raise BundleError(
                f"the plan in {bundle.folder} was built for {key} {built}, and this machine has "
                f"{value}; {bundle.rebuild_advice()}"
            )


class PlanEngine(DeviceEngine):
    """A context a batch size, since a CUDA graph freezes one. They share one workspace."""

    def __init__(self, trt: Any, bundle: Bundle, device: cuda.Device) -> None:
        self._require = functools.partial(require, trt)
        self._contexts: dict[int, Any] = {}
        self.device, self._size = device, bundle.manifest.size
        self.description = f"{bundle.manifest.engine['library']} on {device.description}"
        self._workspace = device.buffer()
        device.on_close(self._release)  # runs before the workspace is freed
        logger(trt).errors.clear()
        self._runtime = trt.Runtime(logger(trt))
        self._engine = self._runtime.deserialize_cuda_engine(stored.read(bundle, PLAN))
        if self._engine is None:
            raise EngineError(
                f"{failure(trt, f'load the plan on {device.name}')}; "
                f"unless memory ran out, {bundle.rebuild_advice()}"
            )
        self._config = self._require(self._engine.create_runtime_config(), "configure the plan")
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._config.set_execution_context_allocation_strategy(strategy)
        self._workspace.allocate(self._engine.device_memory_size_v2)

    def _release(self) -> None:
        """Each object goes before the one that made it."""
        self._contexts.clear()
        self._config = None
        self._engine = None
        self._runtime = None

    def bind(self, batch: int, images: int, logits: int) -> Callable[[], None]:
        require, stream = self._require, self.device.compute
        context = require(self._engine.create_execution_context(self._config), "make a context")
        self._contexts[batch] = context
        # Plans of bundle format 1 have only the first profile.
        if batch == 1 and self._engine.num_optimization_profiles > _SINGLE_FRAME_PROFILE:
            chosen = context.set_optimization_profile_async(_SINGLE_FRAME_PROFILE, stream)
            require(chosen, "choose the profile for one frame")
        context.set_device_memory(self._workspace.address, self._workspace.size)
        shape = (batch, *self._size, 3)
        require(context.set_input_shape(INPUT, shape), f"give {INPUT} the shape {shape}")
        for name, address in ((INPUT, images), (OUTPUT, logits)):
            require(context.set_tensor_address(name, address), f"bind {name}")
        return lambda: require(self._contexts[batch].execute_async_v3(stream), "enqueue a batch")
