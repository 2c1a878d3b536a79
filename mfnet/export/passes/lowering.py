"""Rewrites that suit one target's kernels, applied last."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

from mfnet.bundle import Precision
from mfnet.export.backend_configs import BackendConfig
from mfnet.export.graph import convs
from mfnet.export.graph.convs import is_dense, weights
from mfnet.export.graph.layers import (
    ChannelNorm,
    Conv,
    FramedBytes,
    FromBytes,
    InverseDeviation,
    Mul,
    Products,
    Resize,
)
from mfnet.export.graph.nodes import Graph, Node, Users
from mfnet.export.passes import tokens
from mfnet.export.passes.padding import pad_channels
from mfnet.export.passes.rewrites import RULES, rewrite, split_over_parts

_BLOCK = 4
# Row n says which of a 3-tap kernel's weights make tap n of the 4-tap transposed kernel.
_DOUBLING_TAPS = torch.tensor([[0.0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]])


def _is_unpadded_conv(node: Node) -> bool:
    conv = node.layer
    return isinstance(conv, nn.Conv2d) and is_dense(conv) and conv.padding == (0, 0)


def norm_without_transposes(node: Node, users: Users) -> bool:
    """The convs after a LayerNorm do its centring and its affine step; a division is left."""
    norm = node.layer
    if not isinstance(norm, ChannelNorm) or not all(map(_is_unpadded_conv, users[node])):
        return False
    for user in users[node]:
        kernel, bias = weights(user.layer)
        scaled = kernel * norm.weight.view(-1, 1, 1)
        centred = scaled - scaled.mean(1, keepdim=True)
        user.layer = convs.like(user.layer, centred, bias + kernel.sum((2, 3)) @ norm.bias)
    source = node.inputs[0]
    node.become(
        Mul(), [source, Node(f"{node.name}.deviation", InverseDeviation(norm.eps), [source])]
    )
    node.name += ".divided"
    return True


def resize_by_products(node: Node, users: Users) -> bool:
    """OpenVINO resizes across channels at a time, so one channel is quicker as two products."""
    if not isinstance(resize := node.layer, Resize) or resize.mode != "bilinear" or users[node]:
        return False
    rows, columns = (
        F.interpolate(torch.eye(old)[None], new, mode="linear", align_corners=resize.corners)[0]
        for old, new in zip(node.inputs[0].shape[1:], resize.size, strict=True)
    )
    node.layer = Products(rows.T, columns)
    return True


def convolve_while_doubling(node: Node, users: Users) -> bool:
    """A 3x3 conv of a nearest-neighbour doubling, as in a U-Net, reads most pixels twice. A
    transposed conv gives the same with four ninths of the arithmetic."""

    def is_doubled(part: Node) -> bool:
        if not isinstance(part.layer, Resize) or part.layer.mode != "nearest":
            return False
        _, height, width = part.inputs[0].shape
        return part.layer.size == (2 * height, 2 * width) and len(users[part]) == 1

    if not is_dense(node.layer) or convs.geometry(node.layer) != convs.THREE_BY_THREE:
        return False
    if not is_doubled(source := node.inputs[0]):
        return split_over_parts(node, users, is_doubled)
    kernel, bias = weights(node.layer)
    template = nn.ConvTranspose2d(1, 1, 4, stride=2, padding=1, device="meta")
    node.become(
        convs.like(template, _DOUBLING_TAPS @ kernel @ _DOUBLING_TAPS.T, bias), source.inputs
    )
    return True


def widen_lone_output(node: Node, users: Users) -> bool:
    """A kernel computes 16 output channels even if one is wanted. So a 3x3 conv to one channel
    gives a block of 4 x 4 pixels at a time, as 16 channels, in a quarter of the time."""
    if not is_dense(node.layer) or convs.geometry(node.layer) != convs.THREE_BY_THREE:
        return False
    channels, height, width = node.shape
    if channels > 1 or height % _BLOCK or width % _BLOCK or node.inputs[0].channels < 8:
        return False
    kernel, bias = weights(node.layer)
    places = itertools.product(range(_BLOCK), repeat=2)
    shifted = [F.pad(kernel, (x, _BLOCK - 1 - x, y, _BLOCK - 1 - y)) for y, x in places]
    template = nn.Conv2d(1, 1, 1, stride=_BLOCK, padding=1, device="meta")
    conv = convs.like(template, torch.cat(shifted), bias.expand(_BLOCK**2))
    shape = _BLOCK**2, height // _BLOCK, width // _BLOCK
    node.become(nn.PixelShuffle(_BLOCK), [Node(f"{node.name}.blocks", conv, node.inputs, shape)])
    return True


def _keep_pixels_whole(graph: Graph, *, as_bytes: bool) -> None:
    """Less a fractional mean, pixels fit neither BF16 nor 256 levels, and masks feel every level.

    So the first conv gets whole numbers, and its bias the difference. Only the colour of its
    padding changes, by under half a level.
    """
    source = graph.source
    stem, *others = graph.users()[source]
    conv, old = stem.layer, source.layer
    if others or not (isinstance(conv, nn.Conv2d) and is_dense(conv)):
        return
    assert isinstance(old, FromBytes)
    whole = old.mean.round()
    source.layer = FramedBytes(whole, *map(int, conv.padding)) if as_bytes else FromBytes(whole)
    (kernel, bias), change = weights(conv), old.mean - (0 if as_bytes else whole)
    stem.layer = conv = convs.like(conv, kernel, bias - (kernel * change).sum((1, 2, 3)))
    if as_bytes:
        conv.padding = (0, 0)


def with_run_time_weights(graph: Graph, config: BackendConfig, precision: Precision) -> Graph:
    """Weights rounded now as a BF16 engine would round them, so that the effect can be seen."""
    graph = graph.copy()
    for node in graph.nodes() if config.rounds_to_bf16(precision) else ():
        if isinstance(node.layer, Conv):
            kernel, bias = weights(node.layer)
            node.layer = convs.like(node.layer, kernel.bfloat16(), bias.bfloat16())
    return graph


def lower(graph: Graph, config: BackendConfig, precision: Precision) -> Graph:
    if config.channels_last:
        graph = rewrite(graph, tokens.RULES)
    own = (norm_without_transposes, resize_by_products, convolve_while_doubling, widen_lone_output)
    graph = rewrite(graph, (*RULES, *own) if config.channels_last else RULES)
    if config.rounds_to_bf16(precision):
        _keep_pixels_whole(graph, as_bytes=precision == "int8")
    return pad_channels(graph, config.multiple[precision])
