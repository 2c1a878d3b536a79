"""How many kernels TensorRT-RTX's builder lists for a bundle, and for a plain export."""

import tempfile
from pathlib import Path
from typing import Any

from mfnet.benchmarks.eager import eager_model
from mfnet.benchmarks.peers import Peers
from mfnet.bundle import ONNX, Bundle
from mfnet.engines import plans, tensorrt_rtx
from mfnet.engines.base import Placement
from mfnet.export.data import distinct_images, fitting_samples


def kernel_counts(folder: Path, calibration: Path) -> dict[str, Any]:
    """The plain INT8 model is ONNX Runtime's symmetric Q/DQ of the plain FP32 export."""
    bundle = Bundle.open(folder)
    manifest = bundle.manifest
    with tempfile.TemporaryDirectory() as scratch:
        peers = Peers(
            eager_model(bundle, None, None),
            manifest,
            Placement(),
            Path(scratch),
            lambda: fitting_samples(distinct_images(calibration), manifest.size, 4),
        )
        plain = (
            peers.quantised(signed=True)
            if manifest.precision == "int8"
            else peers.plain(manifest.precision)
        )
        shapes, capability = plans.profile_shapes(bundle), manifest.engine["capability"]
        _, kernels = tensorrt_rtx.plan_from_onnx(plain.folder / ONNX, shapes, capability)
    return {
        "gmacs": manifest.gmacs,
        "kernels": manifest.engine["kernels"],
        "plain_kernels": len(kernels),
    }
