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


def _compensated(kernel: Tensor, second: Tensor, limit: int) -> Tensor:
    """Round column by column, passing each error on to the columns still to come (GPTQ)."""
    order = second.diag().argsort(descending=True)
    second = second[order][:, order]
    second.diagonal().add_(0.02 * second.diag().mean() + 1e-12)
    # The upper Cholesky factor of the inverse, from one factorisation of the reversed matrix.
    factor = torch.linalg.cholesky(second.flip(0, 1)).flip(0, 1)
    spread = torch.linalg.solve_triangular(factor, torch.eye(len(factor)), upper=True)
    spread /= spread.diag()[:, None].clone()
    columns = kernel.T[order].contiguous()
    for start in range(0, len(columns), _BLOCK):
        stop = min(start + _BLOCK, len(columns))
        errors = torch.empty_like(columns[start:stop])
        for index in range(start, stop):
            column = columns[index] - spread[start:index, index] @ errors[: index - start]
            columns[index] = column.round().clamp_(-limit, limit)
            errors[index - start] = column - columns[index]
        columns[stop:] -= spread[start:stop, stop:].T @ errors
    return columns[order.argsort()].T.contiguous()


def _sum_kept(kernel: Tensor) -> Tensor:
    """Round each row so that its sum is kept: all a small filter's taps see much the same value."""
    fractions = kernel - kernel.floor()
    place = fractions.argsort(dim=1, descending=True).argsort(dim=1)
    return kernel.floor() + (place < fractions.sum(1, keepdim=True).round())


def round_conv(conv: Conv, means: Tensor, patches: Moments | None, limit: int) -> QuantisedConv:
    """`means` (by channel) and `patches` describe what the conv reads; `limit` is the largest
    level. The bias takes back what rounding adds on average."""
    whole, bias = weights(conv)
    kernel = whole.flatten(1)
    # Scales are FP16 numbers, so that FP16 graphs keep them, and never its subnormal zero.
    scales = (kernel.abs().amax(1) / limit).clamp(min=1e-6).mul(1.002).half().float()
    scaled = kernel / scales[:, None]
    if patches is not None:
        levels, read = _compensated(scaled, patches.second, limit), patches.mean
    elif is_depthwise(conv):
        levels, read = _sum_kept(scaled).clamp(-limit, limit), means[:, None]
    else:
        levels = scaled.round().clamp(-limit, limit)
        read = by_weight(conv, means).repeat_interleave(whole[0, 0].numel(), 1)
        if isinstance(conv, nn.ConvTranspose2d):  # each output meets only some of the taps
            read = read / math.prod(conv.stride)
    return QuantisedConv(conv, levels, scales, bias + ((scaled - levels) * read).sum(1) * scales)
