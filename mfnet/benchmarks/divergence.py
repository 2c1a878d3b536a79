"""Finding the first layer at which a bundle's ONNX parts from the checkpoint."""

import numpy as np
import onnx
import torch
from torch import Tensor

from mfnet.bundle import INPUT, ONNX, Bundle
from mfnet.engines import onnxruntime, targets
from mfnet.export.graph import Node, apply
from mfnet.export.onnx_file import tensor_name
from mfnet.export.rewrites import rewrite
from mfnet.export.strict_half import with_explicit_rounding
from mfnet.export.tracing import trace
from mfnet.media.images import Pixels, resize_like_authors
from mfnet.models.blocks import Network

# The relative error that is more than rounding, or slimming, explains.
_LIMITS = {"fp32": 0.001, "fp16": 0.03, "int8": 0.3}


def _relative_error(found: Tensor, expected: Tensor, *, rescaled: bool) -> float:
    found, expected = found[0].flatten(1).double(), expected[0].flatten(1).double()
    if rescaled:  # equalisation gave each channel a positive factor of its own
        factors = (found * expected).sum(1) / found.square().sum(1).clamp(min=1e-30)
        found = found * factors.clamp(min=0)[:, None]
    return float((found - expected).norm() / expected.norm().clamp(min=1e-30))


@torch.no_grad()
def first_divergence(bundle: Bundle, model: Network, rgb: Pixels) -> str:
    """Polygraphy runs the ONNX on the CPU, with every layer's result as an output."""
    targets.backend("onnxruntime")
    from polygraphy.backend.onnx import modify_outputs
    from polygraphy.backend.onnxrt import OnnxrtRunner
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.ERROR
    manifest, errors = bundle.manifest, {}
    graph, image = (
        rewrite(trace(model, manifest.size)),
        resize_like_authors(rgb, manifest.size)[None].copy(),
    )
    proto = onnx.load_from_string(with_explicit_rounding(bundle.file(ONNX)))
    made = {name for node in proto.graph.node for name in node.output}
    proto = modify_outputs(proto, outputs=sorted(made & set(map(tensor_name, graph.nodes()))))
    with OnnxrtRunner(
        onnxruntime.session(proto.SerializeToString(), "CPUExecutionProvider")
    ) as runner:
        outputs = runner.infer({INPUT: image})

    def step(node: Node, inputs: list[Tensor]) -> Tensor:
        expected, found = apply(node, inputs), outputs.pop(tensor_name(node), None)
        if found is not None and found.shape == expected.shape:  # slimming narrows some
            errors[node.name] = _relative_error(
                torch.tensor(found), expected, rescaled=bool(manifest.quantisation)
            )
        return expected

    graph(torch.from_numpy(image), step)
    limit = _LIMITS["int8" if manifest.slimming else manifest.precision]
    for name, error in errors.items():
        if not np.isfinite(error) or error > limit:
            return f"{name} diverges first (relative error {error:.3g}, limit {limit:g})"
    return f"none of {len(errors)} layers of {ONNX} diverges by more than {limit:g}"
