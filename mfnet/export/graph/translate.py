"""Which of our layers an ATen operator on NCHW images is.

Each function takes the operator's arguments by name, with nodes for its computed inputs. It
returns None unless the layer is exactly that call, and the operator is then kept as it is.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mfnet.export.graph import convs, layers
from mfnet.export.graph.nodes import Node

Arguments = dict[str, Any]
Shape = tuple[int, ...]
Translator = Callable[[Arguments, Shape], nn.Module | None]  # given the result's shape too


def _pair(sides: list[int]) -> tuple[int, int]:
    return sides[0], sides[-1]


def _axes(dims: int | list[int] | None) -> set[int]:
    return {dim % 4 for dim in ([dims] if isinstance(dims, int) else dims or [])}


def _conv(a: Arguments, shape: Shape) -> nn.Module | None:
    kernel, padding, dilation = a["weight"], a["padding"], _pair(a["dilation"])
    if isinstance(padding, str):
        reach = [(side - 1) * gap for side, gap in zip(kernel.shape[2:], dilation, strict=True)]
        if padding == "same" and (reach[0] % 2 or reach[1] % 2):  # more on one side
            return None
        padding = [side // 2 if padding == "same" else 0 for side in reach]
    geometry: Any = {"stride": _pair(a["stride"]), "padding": _pair(padding), "dilation": dilation}
    if a.get("transposed", "output_padding" in a):
        if a["groups"] > 1:
            return None
        geometry["output_padding"] = _pair(a["output_padding"])
        template = nn.ConvTranspose2d(1, 1, 1, device="meta", **geometry)
        return convs.like(template, kernel.transpose(0, 1), a["bias"])
    inputs = kernel.shape[1] * a["groups"]
    plain = nn.Conv2d(inputs, len(kernel), 1, groups=a["groups"], device="meta", **geometry)
    return convs.like(plain, kernel, a["bias"])


def _batch_norm(a: Arguments, shape: Shape) -> nn.Module:
    """As a depthwise 1x1 conv, which the rewrites fold like any other."""
    factor = (a["running_var"] + a["eps"]).rsqrt() * (1 if a["weight"] is None else a["weight"])
    offset = (0 if a["bias"] is None else a["bias"]) - a["running_mean"] * factor
    template = nn.Conv2d(2, 2, 1, groups=2, device="meta")
    return convs.like(template, factor.view(-1, 1, 1, 1), offset)


def _prelu(a: Arguments, shape: Shape) -> nn.Module:
    layer = nn.PReLU(a["weight"].numel())
    layer.weight = nn.Parameter(a["weight"].flatten(), requires_grad=False)
    return layer


def _per_channel(constant: Tensor | float, shape: Shape) -> Tensor | None:
    """`constant` as one number a channel, if it is no more than that."""
    values = torch.as_tensor(constant, dtype=torch.float32)
    if values.ndim > 4 or torch.broadcast_shapes(values.shape, (1, 1, 1, 1))[2:] != (1, 1):
        return None
    return values.flatten().expand(shape[0]) if values.numel() in (1, shape[0]) else None


def _constant_operand(a: Arguments, shape: Shape) -> Tensor | None:
    node, other = a["self"], a["other"]
    if not isinstance(node, Node):
        node, other = other, node
    return _per_channel(other, shape) if node.shape == shape else None


def _add(a: Arguments, shape: Shape) -> nn.Module | None:
    if a.get("alpha", 1) != 1:
        return None
    if isinstance(a["self"], Node) and isinstance(a["other"], Node):
        return layers.Add()
    if isinstance(a["other"], int | float):
        return layers.Shift(a["other"])
    terms = _constant_operand(a, shape)
    return None if terms is None else layers.Offset(terms)


def _mul(a: Arguments, shape: Shape) -> nn.Module | None:
    if isinstance(a["self"], Node) and isinstance(a["other"], Node):
        return None if a["self"] is a["other"] else layers.Mul()  # a square needs FP32
    factors = _constant_operand(a, shape)
    return None if factors is None else layers.Scale(factors)


def _concat(a: Arguments, shape: Shape) -> nn.Module | None:
    computed = all(isinstance(part, Node) for part in a["tensors"])
    return layers.Concat() if computed and _axes(a["dim"]) == {1} else None


def _slice(a: Arguments, shape: Shape) -> nn.Module | None:
    if _axes(a["dim"]) != {1} or a["step"] != 1:
        return None
    start, stop, _ = slice(a["start"], a["end"]).indices(a["self"].channels)
    return layers.Slice(start, stop) if start < stop else None


def _resize(a: Arguments, shape: Shape) -> nn.Module | None:
    before, corners = a["input"].shape[1:], a.get("align_corners")
    scales = a["scale_factors"]
    # A factor that gives a fractional size samples at other places than the rounded size does.
    if scales and not corners and (before[0] * scales[0], before[1] * scales[1]) != shape[1:]:
        return None
    if before == shape[1:]:
        return nn.Identity()
    return layers.Resize(shape[1:], "nearest" if corners is None else "bilinear", corners)


def _window(a: Arguments) -> tuple[tuple[int, int], ...]:
    return _pair(a["kernel_size"]), _pair(a["stride"] or a["kernel_size"]), _pair(a["padding"])


def _max_pool(a: Arguments, shape: Shape) -> nn.Module:
    kernel, stride, padding = _window(a)
    return nn.MaxPool2d(kernel, stride, padding, _pair(a["dilation"]), ceil_mode=a["ceil_mode"])


def _average_pool(a: Arguments, shape: Shape) -> nn.Module:
    kernel, stride, padding = _window(a)
    rest = a["ceil_mode"], a["count_include_pad"], a["divisor_override"]
    return nn.AvgPool2d(kernel, stride, padding, *rest)


def _max(a: Arguments, shape: Shape) -> nn.Module | None:
    axes = _axes(a.get("dim"))
    return layers.ChannelMax() if axes == {1} else layers.GlobalMax() if axes == {2, 3} else None


TRANSLATORS: dict[str, Translator] = {
    "conv2d": _conv,
    "conv_transpose2d": _conv,
    "convolution": _conv,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "add": _add,
    "mul": _mul,
    "cat": _concat,
    "slice": _slice,
    "upsample_bilinear2d": _resize,
    "upsample_nearest2d": _resize,
    "max_pool2d": _max_pool,
    "max_pool2d_with_indices": _max_pool,
    "avg_pool2d": _average_pool,
    "amax": _max,
    "max": _max,
    "mean": lambda a, _: layers.GlobalMean() if _axes(a.get("dim")) == {2, 3} else None,
    "adaptive_avg_pool2d": lambda _, shape: layers.GlobalMean() if shape[1:] == (1, 1) else None,
    "adaptive_max_pool2d": lambda _, shape: layers.GlobalMax() if shape[1:] == (1, 1) else None,
    "prelu": _prelu,
    "relu": lambda *_: nn.ReLU(),
    "relu6": lambda *_: nn.ReLU6(),
    "leaky_relu": lambda a, _: nn.LeakyReLU(a["negative_slope"]),
    "hardtanh": lambda a, _: nn.Hardtanh(a["min_val"], a["max_val"]),
    "gelu": lambda a, _: nn.GELU(a["approximate"]),
    "silu": lambda *_: nn.SiLU(),
    "hardswish": lambda *_: nn.Hardswish(),
    "sigmoid": lambda *_: nn.Sigmoid(),
    "hardsigmoid": lambda *_: nn.Hardsigmoid(),
}
# These take computed tensors anywhere among their arguments; the others only as the first.
MANY_INPUTS = ("add", "mul", "cat")
