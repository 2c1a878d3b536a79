"""INT8 layers. In PyTorch they simulate the rounding; in ONNX they are explicit Q/DQ."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mfnet.export.convs import weights
from mfnet.export.layers import Conv


def _onnx(name: str, inputs: list[Tensor], dtype: torch.dtype, **attributes: int) -> Tensor:
    shape = inputs[0].shape
    return torch.onnx.ops.symbolic(name, inputs, dict(attributes), dtype=dtype, shape=shape)


class Quantise(nn.Module):
    """Rounds a tensor to 256 levels that span `low` to `high`."""

    step: Tensor
    zero: Tensor

    def __init__(self, low: float, high: float, *, unsigned: bool) -> None:
        super().__init__()
        step = (high - low) / 255 if unsigned else max(-low, high) / 127
        step = float(torch.tensor(max(step, 1e-4)).half())  # the same number in FP16 graphs
        zero = min(255, round(-low / step)) if unsigned else 0
        self.limits = (-zero, 255 - zero) if unsigned else (-128, 127)
        self.register_buffer("step", torch.tensor(step))
        self.register_buffer(
            "zero", torch.tensor(zero, dtype=torch.uint8 if unsigned else torch.int8)
        )

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            levels = _onnx("QuantizeLinear", [x, self.step, self.zero], self.zero.dtype)
            return _onnx("DequantizeLinear", [levels, self.step, self.zero], x.dtype)
        return (x / self.step).round_().clamp_(*self.limits).mul_(self.step)


class QuantisedConv(nn.Module):
    """`conv` with an INT8 kernel and a step for each output channel. The bias stays float."""

    levels: Tensor
    steps: Tensor
    bias: Tensor

    def __init__(self, conv: Conv, levels: Tensor, steps: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.transposed = isinstance(conv, nn.ConvTranspose2d)
        names = ("stride", "padding", "dilation", "groups")
        self.geometry = {name: getattr(conv, name) for name in names}
        levels = levels.view(weights(conv)[0].shape).to(torch.int8)
        self.register_buffer("levels", levels.transpose(0, int(self.transposed)).contiguous())
        self.register_buffer("steps", steps)
        self.register_buffer("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        axis = int(self.transposed)
        if torch.compiler.is_exporting():
            # No zero point: OpenVINO leaves convs in float where the exporter has shared one.
            kernel = _onnx("DequantizeLinear", [self.levels, self.steps], x.dtype, axis=axis)
        else:
            kernel = self.levels * self.steps.view(-1, 1, 1, 1).transpose(0, axis)
        convolve = F.conv_transpose2d if self.transposed else F.conv2d
        return convolve(x, kernel, self.bias, **self.geometry)
