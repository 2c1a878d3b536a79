"""Finding the first layer at which a bundle's ONNX parts from the FP32 network."""

from collections.abc import Mapping

import numpy as np
import onnx

from mfnet.bundle import INPUT, ONNX, Bundle
from mfnet.engines import onnxruntime, targets
from mfnet.media.images import Floats, Pixels
from mfnet.parity.strict_half import with_explicit_rounding

# The relative error that is more than rounding, or slimming, explains.
_LIMITS = {"fp32": 0.001, "fp16": 0.03, "int8": 0.3}


def tensor_name(layer: str) -> str:
    """The name of a layer's output in the ONNX file."""
    return "/" + layer.replace(".", "/")


def _relative_error(found: Floats, expected: Floats, *, rescaled: bool) -> float:
    own, wanted = found.astype(np.float64), expected.astype(np.float64)
    if rescaled and own.ndim == 4:  # equalisation gave each channel a positive factor of its own
        factors = (own * wanted).sum((2, 3)) / np.square(own).sum((2, 3)).clip(1e-30)
        own *= factors.clip(0)[:, :, None, None]
    return float(np.linalg.norm(own - wanted) / max(float(np.linalg.norm(wanted)), 1e-30))


def _onnx_outputs(bundle: Bundle, image: Pixels, names: set[str]) -> Mapping[str, Floats]:
    """Polygraphy runs the ONNX on the CPU, with every layer's result as an output."""
    targets.backend("onnxruntime")
    from polygraphy.backend.onnx import modify_outputs
    from polygraphy.backend.onnxrt import OnnxrtRunner
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.ERROR
    model = onnx.load_from_string(with_explicit_rounding(bundle.file(ONNX)))
    made = {name for node in model.graph.node for name in node.output}
    model = modify_outputs(model, outputs=sorted(made & names))
    session = onnxruntime.session(model.SerializeToString(), "CPUExecutionProvider")
    with OnnxrtRunner(session) as runner:
        return dict(runner.infer({INPUT: image[None].copy()}))


def first_divergence(bundle: Bundle, image: Pixels, layers: Mapping[str, Floats]) -> str:
    """`layers` are the FP32 network's results for `image`, by name and in order."""
    manifest, compared = bundle.manifest, 0
    outputs = _onnx_outputs(bundle, image, set(map(tensor_name, layers)))
    limit = _LIMITS["int8" if manifest.slimming else manifest.precision]
    for name, expected in layers.items():
        found = outputs.get(tensor_name(name))
        if found is not None and found.shape == expected.shape:  # slimming narrows some
            compared += 1
            error = _relative_error(found, expected, rescaled=bool(manifest.quantisation))
            if not error <= limit:
                return f"{name} diverges first (relative error {error:.3g}, limit {limit:g})"
    return f"none of {compared} layers of {ONNX} diverges by more than {limit:g}"
