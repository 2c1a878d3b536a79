"""The small layers that the networks are made of."""

from collections import OrderedDict

import torch.nn.functional as F
from torch import Tensor, nn


def resize_to(x: Tensor, like: Tensor, *, corners: bool = False) -> Tensor:
    return F.interpolate(x, size=like.shape[2:], mode="bilinear", align_corners=corners)


def conv_bn(
    inputs: int,
    outputs: int,
    kernel: int | tuple[int, int] = 3,
    *,
    stride: int = 1,
    dilation: int = 1,
    bias: bool = False,
    act: type[nn.Module] = nn.ReLU,
) -> nn.Sequential:
    tall, wide = (kernel, kernel) if isinstance(kernel, int) else kernel
    padding = (tall // 2 * dilation, wide // 2 * dilation)
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, bias=bias)
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(outputs), act=act()))


def pointwise(inputs: int, outputs: int) -> nn.Sequential:
    return conv_bn(inputs, outputs, 1, bias=True)


def doubling(inputs: int, outputs: int) -> nn.Sequential:
    conv = nn.ConvTranspose2d(inputs, outputs, 2, stride=2, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(outputs), act=nn.ReLU()))
