"""Rounding a kernel to INT8 so that the conv's output, not each weight, changes least."""

import math

import torch
from torch import Tensor, nn

from mfnet.export.graph.convs import by_weight, is_depthwise, weights
from mfnet.export.graph.layers import Conv
from mfnet.export.quantise.qdq import QuantisedConv
from mfnet.export.statistics import Moments

# Compensation takes the cube of a patch's length, so longer patches are rounded to the nearest.
LONGEST_PATCH = 2304
_BLOCK = 96
_DAMPING = 0.02  # of the mean diagonal, for the directions that the samples did not show


def _pairs(conv: Conv, kernel: Tensor) -> Tensor:
    """For each weight, the one that x86 multiplies in the same instruction: that of the
    neighbouring input channel. Where a backend may pair them otherwise, the weight itself."""
    if conv.groups > 1 or conv.in_channels % 4:
        return kernel
    return kernel.unflatten(1, (conv.in_channels // 2, 2, -1)).flip(2).flatten(1)


def _bounds(scaled: Tensor, paired: Tensor, pair_limit: int) -> Tensor:
    """The least and the greatest level of each weight, stacked. A pair shares what it has spare."""
    low, high = (
        ((pair_limit + (sign * scaled).relu() - (sign * paired).relu()) / 2).floor().clamp(0, 127)
        for sign in (-1, 1)
    )
    return torch.stack([-low, high])


def _compensated(kernel: Tensor, second: Tensor, bounds: Tensor) -> Tensor:
    """Round column by column, passing each error on to the columns still to come (GPTQ)."""
    order = second.diag().argsort(descending=True)
    damped = second[order][:, order]
    damped.diagonal().add_(_DAMPING * damped.diag().mean() + 1e-12)
    # The upper Cholesky factor of the inverse, from one factorisation of the reversed matrix.
    factor = torch.linalg.cholesky(damped.flip(0, 1)).flip(0, 1)
    spread = torch.linalg.solve_triangular(factor, torch.eye(len(factor)), upper=True)
    spread /= spread.diag()[:, None].clone()
    columns, (low, high) = kernel.T[order].contiguous(), bounds.mT[:, order]
    for start in range(0, len(columns), _BLOCK):
        stop = min(start + _BLOCK, len(columns))
        errors = torch.empty_like(columns[start:stop])
        for index in range(start, stop):
            column = columns[index] - spread[start:index, index] @ errors[: index - start]
            columns[index] = column.round().clamp_(low[index], high[index])
            errors[index - start] = column - columns[index]
        columns[stop:] -= spread[start:stop, stop:].T @ errors
    return columns[order.argsort()].T.contiguous()


def _sum_kept(kernel: Tensor) -> Tensor:
    """Round each row so that its sum is kept: all a small filter's taps see much the same value."""
    fractions = kernel - kernel.floor()
    place = fractions.argsort(dim=1, descending=True).argsort(dim=1)
    return kernel.floor() + (place < fractions.sum(1, keepdim=True).round())


def patch_reader(conv: Conv) -> nn.Conv2d | None:
    """A conv that reads the same patches, where compensated rounding can use them.

    Each of a transposed conv's output phases is a plain conv, of every stride-th tap.
    """
    if isinstance(conv, nn.ConvTranspose2d):
        tall, wide = (side / step for side, step in zip(conv.kernel_size, conv.stride, strict=True))
        if tall % 1 or wide % 1 or conv.dilation != (1, 1):
            return None
        window, margin = (int(tall), int(wide)), (int(tall // 2), int(wide // 2))
        conv = nn.Conv2d(conv.in_channels, 1, window, padding=margin, device="meta")
    return conv if conv.groups == 1 and conv.weight[0].numel() <= LONGEST_PATCH else None


def _rows(conv: Conv) -> Tensor:
    """The kernel's flat indices, with a row for each output channel, or for each of its phases,
    and a column for each number in a patch."""
    kernel = weights(conv)[0]
    indices = torch.arange(kernel.numel()).view(kernel.shape)
    if isinstance(conv, nn.Conv2d):
        return indices.flatten(1)
    taps = indices.unflatten(3, (-1, conv.stride[1])).unflatten(2, (-1, conv.stride[0]))
    return taps.flip(2, 4).permute(0, 3, 5, 1, 2, 4).flatten(3).flatten(0, 2)


def round_conv(conv: Conv, means: Tensor, patches: Moments | None, limit: int) -> QuantisedConv:
    """`patches` (of its `patch_reader`), or else `means` by channel, describe what the conv reads.
    Two paired weights of one sign add up to at most twice `limit`. The bias takes back what
    rounding adds on average."""
    whole, bias = weights(conv)
    kernel = whole.flatten(1)
    # Scales are FP16 numbers, so that FP16 graphs keep them, and never its subnormal zero.
    least = (kernel.abs() / 127).maximum((kernel + _pairs(conv, kernel)).abs() / (2 * limit))
    scales = least.amax(1).clamp(min=1e-6).mul(1.002).half().float()
    scaled = (kernel / scales[:, None]).contiguous()
    bounds = _bounds(scaled, _pairs(conv, scaled), 2 * limit)
    if patches is not None:
        rows, levels = _rows(conv), torch.empty_like(scaled)
        # The bias takes back the error that the inputs' means cause, but not at a padded border.
        second = patches.covariance if conv.padding == (0, 0) else patches.second
        levels.view(-1)[rows] = _compensated(
            scaled.view(-1)[rows], second, bounds.flatten(1)[:, rows]
        )
        means = patches.mean.view(conv.in_channels, -1).mean(1)
    elif is_depthwise(conv):
        levels = _sum_kept(scaled).clamp(*bounds)
    else:
        levels = scaled.round().clamp(*bounds)
    read = by_weight(conv, means).repeat_interleave(whole[0, 0].numel(), 1)
    if isinstance(conv, nn.ConvTranspose2d):  # each output meets only some of the taps
        read = read / math.prod(conv.stride)
    elif patches is not None:  # padding makes the outer taps see less
        read = patches.mean
    return QuantisedConv(conv, levels, scales, bias + ((scaled - levels) * read).sum(1) * scales)
