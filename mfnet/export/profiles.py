"""What each target wants of a graph, as data. The passes have no other knowledge of backends."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Costs:
    """Seconds an image, for each unit of work. Only their ratios matter."""

    mac: float
    element: float  # written by one layer and read by the next
    layer: float


@dataclass(frozen=True)
class Profile:
    name: str
    multiple: dict[str, int]  # of channels, by precision
    costs: Costs  # in 16 bits; measured instead where the target runs here
    channels_last: bool  # it keeps tensors so, and pays for every transpose
    bf16: bool  # its 16-bit type may have only 8 bits of precision
    # INT8
    unsigned: bool  # activations are uint8, with a zero point
    half_around: bool  # what is not INT8 is FP16, not FP32
    min_channels: int  # narrower convs stay in floating point
    depthwise: bool
    repeat_after_moves: bool  # Q/DQ again after a pool, slice or concat of quantised tensors


# From the RTX 3090's data sheet: 71 TFLOPS, 936 GB/s, and a launch shared by a batch of eight.
TENSORRT = Profile(
    name="tensorrt",
    multiple={"fp32": 8, "fp16": 8, "int8": 32},
    costs=Costs(mac=2.8e-14, element=4.3e-12, layer=5e-7),
    channels_last=False,
    bf16=False,
    unsigned=False,
    half_around=True,
    min_channels=16,
    depthwise=False,
    repeat_after_moves=True,
)
OPENVINO = Profile(
    name="openvino",
    multiple={"fp32": 8, "fp16": 8, "int8": 8},
    costs=Costs(mac=2.4e-12, element=1.5e-10, layer=1e-5),
    channels_last=True,
    bf16=True,
    unsigned=True,  # all of them: it miscomputes a conv of concatenated signed tensors
    half_around=False,
    min_channels=1,
    depthwise=True,
    repeat_after_moves=False,
)
PROFILES = {profile.name: profile for profile in (TENSORRT, OPENVINO)}
