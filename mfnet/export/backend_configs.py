"""What each kind of backend wants of a graph, as data. The passes know no more of backends."""

from dataclasses import dataclass

from mfnet.bundle import Precision
from mfnet.engines import openvino


@dataclass(frozen=True)
class Costs:
    """Seconds an image, for each unit of work. Only their ratios matter."""

    mac: float
    element: float  # written by one layer and read by the next
    layer: float


@dataclass(frozen=True)
class BackendConfig:
    name: str
    multiple: dict[Precision, int]  # of channels
    costs: Costs  # in 16 bits; measured instead where the target runs here
    channels_last: bool  # it keeps tensors so, and pays for every transpose
    bf16: bool  # its 16-bit type may have only 8 bits of precision
    in_fp32: dict[str, str]  # if it has any, the engine's facts that keep its floats in FP32
    # INT8
    unsigned: bool  # activations are uint8, with a zero point
    weight_limit: int  # the largest mean level of two weights that are multiplied together
    half_around: bool  # what is not INT8 is FP16, not FP32
    min_channels: int  # narrower convs stay in floating point
    grouped: bool  # it has INT8 kernels for depthwise and grouped convs
    repeat_after_moves: bool  # Q/DQ again after a pool, slice or concat of quantised tensors

    def rounds_to_bf16(self, precision: Precision) -> bool:
        return self.bf16 and precision != "fp32"

    def is_half(self, precision: Precision) -> bool:
        """Whether the ONNX's floats are FP16."""
        return precision == "fp16" or (precision == "int8" and self.half_around)


# From the RTX 3090's data sheet: 71 TFLOPS and 936 GB/s. A layer is one or two small kernels, of
# a few microseconds each.
TENSORRT = BackendConfig(
    name="tensorrt",
    multiple={"fp32": 8, "fp16": 8, "int8": 32},
    costs=Costs(mac=2.8e-14, element=4.3e-12, layer=4e-6),
    channels_last=False,
    bf16=False,
    in_fp32={},
    unsigned=False,
    weight_limit=127,
    half_around=True,
    min_channels=16,
    grouped=False,
    repeat_after_moves=True,
)
OPENVINO = BackendConfig(
    name="openvino",
    multiple={"fp32": 8, "fp16": 8, "int8": 8},
    costs=Costs(mac=2.4e-12, element=1.5e-10, layer=1e-5),
    channels_last=True,
    bf16=True,
    in_fp32=openvino.IN_FP32,
    unsigned=True,  # all of them: it miscomputes a conv of concatenated signed tensors
    # Without VNNI, x86 adds pairs of uint8 x int8 products in 16 bits, which two large
    # weights overflow. A bundle may be run on any processor, whichever it was exported on.
    weight_limit=63,
    half_around=False,
    min_channels=1,
    grouped=True,
    repeat_after_moves=False,
)
# By the `conventions` that a backend declares.
CONFIGS = {config.name: config for config in (TENSORRT, OPENVINO)}
