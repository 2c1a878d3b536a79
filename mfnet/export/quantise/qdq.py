"""INT8 layers. In PyTorch they simulate the rounding; in ONNX they are explicit Q/DQ."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mfnet.export.graph.convs import is_pointwise, weights
from mfnet.export.graph.layers import Conv

_LEAST_SCALE = 1e-4  # FP16's normal numbers end at 6e-5


def _onnx(name: str, inputs: list[Tensor], dtype: torch.dtype, **attributes: int) -> Tensor:
    shape = inputs[0].shape
    return torch.onnx.ops.symbolic(name, inputs, dict(attributes), dtype=dtype, shape=shape)


def _dequantised(levels: Tensor, scales: Tensor, axis: int) -> Tensor:
    if torch.compiler.is_exporting():
        # No zero point: OpenVINO leaves convs in float where the exporter has shared one.
        return _onnx("DequantizeLinear", [levels, scales], scales.dtype, axis=axis)
    return levels * scales.view(-1, *[1] * (levels.ndim - axis - 1))


class Quantise(nn.Module):
    """Rounds a tensor whose values run from `low` to `high`: to all of uint8, or to int8 with
    the larger of the two at level `limit`."""

    scale: Tensor
    zero_point: Tensor

    def __init__(self, low: float, high: float, *, unsigned: bool, limit: int = 127) -> None:
        super().__init__()
        scale = (high - low) / 255 if unsigned else max(-low, high) / limit
        scale = float(torch.tensor(max(scale, _LEAST_SCALE)).half())  # the same in FP16 graphs
        zero = min(255, round(-low / scale)) if unsigned else 0
        self.limits = (-zero, 255 - zero) if unsigned else (-128, 127)
        self.register_buffer("scale", torch.tensor(scale))
        kind = torch.uint8 if unsigned else torch.int8
        self.register_buffer("zero_point", torch.tensor(zero, dtype=kind))

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            grid = [self.scale, self.zero_point]
            levels = _onnx("QuantizeLinear", [x, *grid], self.zero_point.dtype)
            return _onnx("DequantizeLinear", [levels, *grid], x.dtype)
        return (x / self.scale).round_().clamp_(*self.limits).mul_(self.scale)


class QuantisedConv(nn.Module):
    """`conv` with an INT8 kernel and a scale for each output channel. The bias stays float."""

    levels: Tensor
    scales: Tensor
    bias: Tensor

    def __init__(self, conv: Conv, levels: Tensor, scales: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.transposed, self.pointwise = isinstance(conv, nn.ConvTranspose2d), is_pointwise(conv)
        names = ["stride", "padding", "dilation", "groups"] + ["output_padding"] * self.transposed
        self.geometry = {name: getattr(conv, name) for name in names}
        levels = levels.view(weights(conv)[0].shape).to(torch.int8)
        self.register_buffer("levels", levels.transpose(0, int(self.transposed)).contiguous())
        self.register_buffer("scales", scales)
        self.register_buffer("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        kernel = _dequantised(self.levels, self.scales, axis=int(self.transposed))
        convolve = F.conv_transpose2d if self.transposed else F.conv2d
        return convolve(x, kernel, self.bias, **self.geometry)

    def corrected(self, gain: float, shift: float) -> "QuantisedConv":
        """One that gives `gain` x this one's result + `shift`."""
        other = copy.deepcopy(self)
        other.scales, other.bias = gain * self.scales, gain * self.bias + shift
        return other


class QuantisedLinear(nn.Module):
    """A 1x1 QuantisedConv, along the last axis."""

    levels: Tensor
    scales: Tensor
    bias: Tensor

    def __init__(self, conv: QuantisedConv) -> None:
        super().__init__()
        self.register_buffer("levels", conv.levels.flatten(1).T.contiguous())
        self.register_buffer("scales", conv.scales)
        self.register_buffer("bias", conv.bias)

    def forward(self, x: Tensor) -> Tensor:
        return x @ _dequantised(self.levels, self.scales, axis=1) + self.bias
