"""OpenVINO on this processor: starting it, and finding out how it really computes here."""

import os
from functools import cache
from typing import Any

import numpy as np

from mfnet.engines.host import once

FLOATS = "INFERENCE_PRECISION_HINT"
_PROBE_OPTIONS = {FLOATS: "f32", "INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}


@once
def _start() -> tuple[Any, str]:
    import openvino

    core = openvino.Core()
    given = openvino.op.Parameter(openvino.Type.u8, openvino.Shape([1]))
    empty = core.compile_model(openvino.Model([given.output(0)], [given]), "CPU", _PROBE_OPTIONS)
    empty.create_infer_request().infer(np.zeros(1, np.uint8), share_inputs=True)
    instructions = empty.get_property("RUNTIME_REQUIREMENTS").rpartition("isa=")[2]
    # Held to fewer instructions than the processor has, it would still choose BF16, and give NaN.
    capped = any(map(os.environ.get, ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")))
    if capped and "bfloat16" not in instructions:
        core.set_property("CPU", {FLOATS: "f32"})
    return core, instructions.replace("Intel ", "").removesuffix(" support")


def core() -> Any:
    return _start()[0]


@cache
def machine() -> dict[str, str]:
    """What a compiled model, and its rounding, are tied to."""
    import openvino

    return {
        "library": f"OpenVINO {openvino.__version__.split('-')[0]}",
        "cpu": core().get_property("CPU", "FULL_DEVICE_NAME").strip(),
        "features": " ".join(core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")),
        "instructions": _start()[1],
    }


@cache
def int8_saturates() -> bool:
    """Without VNNI, x86 adds pairs of 8-bit products in 16 bits, and 2 x 255 x 127 overflows."""
    import openvino
    from openvino import opset13 as ops

    ones = np.ones((32, 32, 1, 1), np.float32)
    given = ops.parameter([1, 32, 8, 8], np.float32)
    low, high = ops.constant(np.float32(0)), ops.constant(np.float32(255))
    levels = ops.convert(ops.constant((127 * ones).astype(np.int8)), np.float32)
    conv = ops.convolution(
        ops.fake_quantize(given, low, high, low, high, 256),
        ops.multiply(levels, ops.constant(np.float32(1 / 127))),
        *([1, 1], [0, 0], [0, 0], [1, 1]),
    )
    probe = core().compile_model(openvino.Model([conv], [given]), "CPU", _PROBE_OPTIONS)
    return not np.allclose(probe(np.full((1, 32, 8, 8), 255, np.float32))[0], 32 * 255, rtol=0.01)
