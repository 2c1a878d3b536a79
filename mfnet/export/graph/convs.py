"""Reading and making convs. A kernel is always out x in x height x width, transposed or not."""

import copy
from typing import TypeGuard

import torch
from torch import Tensor, nn

from mfnet.export.graph.layers import Conv

# As `geometry` gives them.
POINTWISE = (nn.Conv2d, (1, 1), (1, 1), (0, 0), (1, 1))
THREE_BY_THREE = (nn.Conv2d, (3, 3), (1, 1), (1, 1), (1, 1))


def is_dense(layer: nn.Module) -> TypeGuard[Conv]:
    return isinstance(layer, Conv) and layer.groups == 1


def is_depthwise(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
    return (
        isinstance(layer, nn.Conv2d) and 1 < layer.groups == len(layer.weight) == layer.in_channels
    )


def is_pointwise(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
    return is_dense(layer) and geometry(layer) == POINTWISE


def geometry(conv: Conv) -> tuple[object, ...]:
    kind = nn.Conv2d if isinstance(conv, nn.Conv2d) else nn.ConvTranspose2d
    return kind, conv.kernel_size, conv.stride, conv.padding, conv.dilation


def weights(conv: nn.Module) -> tuple[Tensor, Tensor]:
    """The kernel and the bias."""
    assert isinstance(conv, Conv)
    kernel = conv.weight.detach()
    if isinstance(conv, nn.ConvTranspose2d):
        kernel = kernel.transpose(0, 1)
    return kernel, kernel.new_zeros(len(kernel)) if conv.bias is None else conv.bias.detach()


def like(conv: nn.Module, kernel: Tensor, bias: Tensor | None = None) -> Conv:
    """A conv with `conv`'s stride and padding and these weights. Layers are never edited."""
    assert isinstance(conv, Conv)
    new = copy.copy(conv)
    new._parameters = {}
    new.groups = len(kernel) if is_depthwise(conv) else conv.groups
    new.out_channels, new.in_channels = len(kernel), kernel.shape[1] * new.groups
    new.kernel_size = tuple(kernel.shape[2:])
    stored = kernel.transpose(0, 1) if isinstance(conv, nn.ConvTranspose2d) else kernel
    new.weight = nn.Parameter(stored.float().contiguous(), requires_grad=False)
    bias = torch.zeros(len(kernel)) if bias is None else bias
    new.bias = nn.Parameter(bias.float().contiguous(), requires_grad=False)
    return new


def from_matrix(matrix: Tensor, bias: Tensor | None = None) -> Conv:
    """The 1x1 conv that multiplies each pixel by `matrix`."""
    return like(nn.Conv2d(1, 1, 1, device="meta"), matrix[:, :, None, None], bias)


def scale_outputs(conv: nn.Module, factors: Tensor) -> Conv:
    kernel, bias = weights(conv)
    return like(conv, kernel * factors.view(-1, 1, 1, 1), bias * factors)


def by_weight(conv: nn.Module, values: Tensor) -> Tensor:
    """From a value for each input channel to one for each output and each channel it reads."""
    assert isinstance(conv, Conv)
    return values.view(conv.groups, -1).repeat_interleave(conv.out_channels // conv.groups, 0)


def scale_inputs(conv: nn.Module, factors: Tensor) -> Conv:
    kernel, bias = weights(conv)
    return like(conv, kernel * by_weight(conv, factors)[:, :, None, None], bias)


def select_outputs(conv: nn.Module, channels: Tensor | slice) -> Conv:
    kernel, bias = weights(conv)
    return like(conv, kernel[channels], bias[channels])
